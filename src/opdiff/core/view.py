"""A tensor seen in one logical shape, of which any box can be read without the rest."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from opdiff.core import layouts
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Copier, Dim, Recipe, Shape
from opdiff.core.tensor import Elementwise, Stream, Tensor

_READ_COST = 1 << 13  # bytes that take as long to copy as one more read takes


class Region(NamedTuple):
    """The stored elements that cover a box: equal runs, which join into a smaller array."""

    first: int
    runs: tuple[int, ...]  # where each starts, counted in elements from `first`
    run_length: int
    dims: tuple[Dim, ...]  # of the joined array
    within: tuple[Dim, ...]  # of the stored array

    @property
    def size(self) -> int:
        return len(self.runs) * self.run_length


def strides(dims: tuple[Dim, ...]) -> list[int]:
    return [math.prod(dim.extent for dim in dims[i + 1 :]) for i in range(len(dims))]


def block(dims: tuple[Dim, ...], axis: int) -> int:
    """Boxes must start at a multiple of this along `axis`."""
    return max((dim.step for dim in dims if dim.axis == axis), default=1)


@lru_cache(maxsize=1024)
def _blocks(dims: tuple[Dim, ...], rank: int) -> Shape:
    return tuple(block(dims, axis) for axis in range(rank))


def covering_dims(dims: tuple[Dim, ...], extents: Shape) -> tuple[Dim, ...]:
    """Blocks are read whole, padding included, which keeps the runs long."""
    return tuple(
        dim
        if dim.axis < 0 or dim.step < block(dims, dim.axis)
        else Dim(dim.axis, dim.step, -(-extents[dim.axis] // dim.step))
        for dim in dims
    )


def last_cut(dims: tuple[Dim, ...], covering: tuple[Dim, ...]) -> int:
    """The stored axis at which runs break."""
    return max((i for i, dim in enumerate(dims) if covering[i] != dim), default=0)


def region(dims: tuple[Dim, ...], starts: Shape, extents: Shape) -> Region:
    steps, at_origin = _region_at_origin(dims, extents)
    first = sum(starts[axis] // step * stride for axis, step, stride in steps)
    return Region(first, *at_origin[1:])


@lru_cache(maxsize=1024)
def _region_at_origin(
    dims: tuple[Dim, ...], extents: Shape
) -> tuple[list[tuple[int, int, int]], Region]:
    covering, full = covering_dims(dims, extents), strides(dims)
    cut = last_cut(dims, covering)
    runs = _offsets([dim.extent for dim in covering[:cut]], full)
    steps = [
        (dim.axis, dim.step, stride)
        for dim, stride in zip(dims, full, strict=True)
        if dim.axis >= 0 and dim.step == block(dims, dim.axis)
    ]
    length = math.prod(dim.extent for dim in covering[cut:])
    return steps, Region(0, runs, length, covering, dims)


@lru_cache(maxsize=1024)
def _spans(
    dims: tuple[Dim, ...], covering: tuple[Dim, ...], width: int
) -> tuple[Region, list[int]]:
    """The cheapest reads that hold `covering`, gaps included, and its strides in their bytes."""
    full, extents = strides(dims), [dim.extent for dim in covering]

    def span(cut: int) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(extents[cut:], full[cut:], strict=True))

    def cost(cut: int) -> int:
        return math.prod(extents[:cut]) * (_READ_COST + span(cut) * width)

    cut = min(range(len(dims) + 1), key=cost)
    outer = [span(cut) * math.prod(extents[d + 1 : cut]) for d in range(cut)]
    runs = _offsets(extents[:cut], full)
    return Region(0, runs, span(cut), covering, dims), [x * width for x in (*outer, *full[cut:])]


def _offsets(extents: list[int], steps: list[int]) -> tuple[int, ...]:
    found = [0]
    for extent, step in zip(extents, steps, strict=False):
        found = [x for start in found for x in range(start, start + extent * step, step)]
    return tuple(found)


class View(NamedTuple):
    tensor: Tensor
    recipe: Recipe

    @staticmethod
    def of(array: Array) -> View:
        return View(Tensor.of(array), layouts.plain(array.shape))

    @property
    def shape(self) -> Shape:
        return self.recipe.shape

    def reshaped(self, shape: Shape) -> View:
        """The same elements in the same logical order, under another shape."""
        recipe = self.recipe
        if shape == recipe.shape:
            return self
        if recipe.is_plain:
            return View(self.tensor, layouts.plain(shape))
        if recipe.fold or layouts.squeezed(shape) != layouts.squeezed(recipe.shape):
            return self.unpacked().reshaped(shape)
        old, new = ([i for i, n in enumerate(s) if n != 1] for s in (recipe.shape, shape))
        moved = dict(zip(old, new, strict=True))
        dims = tuple(dim._replace(axis=moved.get(dim.axis, -1)) for dim in recipe.dims)
        return View(self.tensor, Recipe(shape, recipe.stored_shape, dims))

    def unpacked(self) -> View:
        """A plain view, which unpacks the whole tensor into memory when it is opened."""
        return self._computed(self.shape, partial(_logical_bytes, self, None))

    def head(self, count: int) -> View:
        """The first `count` elements in logical order, flat."""
        if self.recipe.is_plain:
            return View(self.tensor, layouts.plain((count,)))
        return self._computed((count,), partial(_logical_bytes, self, count))

    def read(
        self, starts: Shape | None = None, extents: Shape | None = None, copy: Copier = np.asarray
    ) -> Array:
        """The values in a box, by default all of them."""
        recipe = self.recipe
        starts, extents = starts or (0,) * len(recipe.shape), extents or recipe.shape
        if not math.prod(extents):
            return copy(np.empty(extents, self.tensor.dtype.decoded))
        if isinstance(fetch := self.tensor.fetch, Elementwise):
            return copy(fetch.converted(View(fetch.stored, recipe).read(starts, extents)))
        if recipe.dims == layouts.plain(recipe.shape).dims and not recipe.fold:  # nothing to unpack
            with self.tensor.open() as stream:
                values = self.values(stream, region(recipe.dims, starts, extents))
            return copy(values.reshape(extents))
        aligned, wider = (0,) * len(starts), recipe.shape
        if recipe.fold or extents == recipe.shape:
            part = Region(0, (0,), math.prod(recipe.stored_shape), recipe.dims, recipe.dims)
        else:
            blocks = _blocks(recipe.dims, len(starts))
            aligned = tuple(s - s % n for s, n in zip(starts, blocks, strict=True))
            wider = tuple(s - a + n for s, a, n in zip(starts, aligned, extents, strict=True))
            part = region(recipe.dims, aligned, wider)
        with self.tensor.open() as stream:
            values = self.values(stream, part)
        array = recipe._replace(shape=wider, dims=part.dims).unpack(values, copy)
        box = [slice(s - a, s - a + n) for s, a, n in zip(starts, aligned, extents, strict=True)]
        return array[tuple(box)] if box else array

    def read_bytes(self, stream: Stream, part: Region, buffer: memoryview) -> None:
        """Join a region's runs in `buffer`. For dtypes of whole bytes."""
        tensor = self.tensor
        width = tensor.dtype.bits // 8
        length, at = part.run_length * width, 0
        for run in part.runs:
            tensor.read_into(stream, (part.first + run) * width, buffer[at : at + length])
            at += length

    def values(self, stream: Stream, part: Region) -> Array:
        """A region's runs, joined and decoded."""
        tensor, dtype = self.tensor, self.tensor.dtype
        if dtype.bits >= 8:
            return dtype.decode(self._joined(stream, part), part.size, tensor.big_endian)
        runs = (tensor.elements(stream, part.first + x, part.run_length) for x in part.runs)
        return np.concatenate(list(runs))

    def _joined(self, stream: Stream, part: Region) -> Array:
        """A region's bytes. Runs that lie close together are read as one, and cut out after."""
        width = self.tensor.dtype.bits // 8
        wider, steps = part, None
        if len(part.runs) > 1:
            spans, steps = _spans(part.within, part.dims, width)
            wider = Region(part.first, *spans[1:])
        raw = np.empty(wider.size * width, np.uint8)
        self.read_bytes(stream, wider, raw.data)
        if wider.size == part.size:
            return raw
        shape = [dim.extent for dim in part.dims]
        return np.ndarray(shape, f"V{width}", raw, 0, steps).copy().reshape(-1).view(np.uint8)

    def _computed(self, shape: Shape, fetch: partial[bytes]) -> View:
        source = self.tensor
        tensor = Tensor(source.path, 0, source.dtype, shape, address=source.address, fetch=fetch)
        return View(tensor, layouts.plain(shape))


def _logical_bytes(view: View, count: int | None) -> bytes:
    extents = list(view.shape)
    if count is not None:
        for axis, extent in enumerate(extents):
            extents[axis] = min(extent, -(-count // math.prod(extents[axis + 1 :])))
    return view.tensor.dtype.encode(view.read(None, tuple(extents)).ravel()[:count]).tobytes()
