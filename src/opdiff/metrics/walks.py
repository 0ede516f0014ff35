"""Planning a walk over two layouts of one shape: which axes to tile, and which slabs to read."""

from __future__ import annotations

import math
import struct
from functools import lru_cache
from typing import NamedTuple

from opdiff.core import view
from opdiff.core.layouts import Dim, Shape
from opdiff.core.view import Region
from opdiff.metrics import slots

SLAB = 1 << 19  # stored elements read at a time
_SHORT_READ = 1 << 14  # elements
_MAX_BINS = 1 << 16
_SHORT_PLANE = 1024  # planes this small are too little work for a tile
_MIN_SLICE = 4  # fewer elements say nothing about a row or a channel
UNBLOCKED = 1 << 60
_SCALAR = (Dim(-1, 1, 1),)

Dims = tuple[Dim, ...]


class Axis(NamedTuple):
    logical: int  # the first logical axis that it covers
    extent: int
    flat_stride: int
    bins: int = 0
    bin_shift: int = 0


class Walk:
    """Axes are in the kernel's order: the leading ones, then a tile's rows and columns."""

    def __init__(self, shape: Shape, actual: Dims, reference: Dims) -> None:
        self.shape = shape
        self.axes, self.dims = _arrange(shape, (actual, reference))
        self.totals_size = slots.PROFILES + 3 * sum(axis.bins for axis in self.axes)
        self._box = self._slab_extents()
        self._grid = [-(-axis.extent // n) for axis, n in zip(self.axes, self._box, strict=True)]
        self.slab_count = math.prod(self._grid)
        # What each side's buffer holds. A slab at an edge leaves gaps in it.
        self.buffered = [view.covering_dims(dims, self._box) for dims in self.dims]
        self.buffer_sizes = [math.prod(dim.extent for dim in dims) for dims in self.buffered]
        self.fields = self._fields()

    def _slab_extents(self) -> Shape:
        """Halve whichever axis keeps the reads longest, until a slab is small enough."""

        def stored(box: Shape) -> int:
            return max(math.prod(d.extent for d in view.covering_dims(x, box)) for x in self.dims)

        def reads_per_element(box: Shape) -> float:
            reads = 0
            for dims in self.dims:
                covering = view.covering_dims(dims, box)
                reads += math.prod(dim.extent for dim in covering[: view.last_cut(dims, covering)])
            return reads / math.prod(box)

        box = whole = tuple(axis.extent for axis in self.axes)
        units = [math.lcm(*(view.block(x, i) for x in self.dims)) for i in range(len(box))]
        while stored(box) > SLAB:
            halves = [
                (*box[:i], -(-box[i] // (2 * unit)) * unit, *box[i + 1 :])
                for i, unit in enumerate(units)
                if box[i] > unit
            ]
            if not halves:
                break
            half = min(halves, key=lambda half: reads_per_element(half) * stored(half))
            is_whole = box == whole  # one slab is read once, for both passes
            if stored(box) <= 2 * SLAB and (is_whole or reads_per_element(half) > 1 / _SHORT_READ):
                break  # leaving the cache costs less than more reads
            box = half
        return box

    def region(self, side: int, slab: int) -> Region:
        starts, extents = [0] * len(self.axes), list(self._box)
        for i in reversed(range(len(starts))):
            slab, cell = divmod(slab, self._grid[i])
            starts[i] = cell * self._box[i]
            extents[i] = min(self._box[i], self.axes[i].extent - starts[i])
        return view.region(self.dims[side], tuple(starts), tuple(extents))

    def _fields(self) -> bytes:
        """The walk as the kernel reads it."""
        fields, profile = [len(self.axes)], slots.PROFILES
        for i, axis in enumerate(self.axes):
            fields += [0, 0, axis.extent, self._box[i], axis.flat_stride]
            fields += [profile, axis.bins, axis.bin_shift]
            fields += [step for dims in self.buffered for step in _steps(dims, i)]
            profile += 3 * axis.bins
        for dims, buffered in zip(self.dims, self.buffered, strict=True):
            count = view.last_cut(dims, buffered) + 1
            fields.append(count)
            strides = view.strides(dims), view.strides(buffered)
            for dim, *both in zip(dims[:count], *strides, strict=False):
                is_cut = dim.axis >= 0 and dim.step == view.block(dims, dim.axis)
                fields += [dim.axis, dim.step, *both] if is_cut else [-1, dim.extent, *both]
        return struct.pack(f"{len(fields)}q", *fields)


plan = lru_cache(maxsize=512)(Walk)


def _steps(dims: Dims, axis: int) -> tuple[int, int, int]:
    """An axis's block size, stride between blocks and stride within one."""
    found = {d.step: s for d, s in zip(dims, view.strides(dims), strict=True) if d.axis == axis}
    block = max(found, default=1)
    return (block, found[block], found[1]) if block > 1 else (UNBLOCKED, 0, found.get(1, 0))


def _arrange(shape: Shape, sides: tuple[Dims, Dims]) -> tuple[tuple[Axis, ...], list[Dims]]:
    axes = [Axis(i, n, math.prod(shape[i + 1 :])) for i, n in enumerate(shape) if n != 1]
    # A tile's rows are best an axis along which some side is contiguous: it transposes fast.
    contiguous = (a for a in axes[:-1] if any(_steps(x, a.logical)[2] == 1 for x in sides))
    rows = next(contiguous, None)
    while len(axes) > 2 and axes[-2] != rows and _adjacent(axes[-2], axes[-1], sides):
        outer, inner = axes[-2:]
        extent = outer.extent * inner.extent
        if not rows and (extent > _SHORT_PLANE or len(shape) < 4):
            break
        axes[-2:] = [Axis(outer.logical, extent, inner.flat_stride)]
        merged = Dim(outer.logical, 1, extent)
        sides = tuple(  # type: ignore[assignment]
            tuple(merged if d.axis == outer.logical else d for d in x if d.axis != inner.logical)
            for x in sides
        )
    if rows:
        axes.remove(rows)
        axes.insert(-1, rows)
    while len(axes) < 2:
        axes.insert(0, Axis(-2, 1, 0))
    order = {axis.logical: i for i, axis in enumerate(axes)}
    dims = [tuple(d._replace(axis=order.get(d.axis, -1)) for d in x) or _SCALAR for x in sides]
    count = math.prod(shape)
    return tuple(_with_bins(axis, count, axis is axes[-1]) for axis in axes), dims


def _adjacent(outer: Axis, inner: Axis, sides: tuple[Dims, Dims]) -> bool:
    steps = [(_steps(dims, outer.logical), _steps(dims, inner.logical)) for dims in sides]
    return all(a[0] == b[0] == UNBLOCKED and a[2] == b[2] * inner.extent for a, b in steps)


def _with_bins(axis: Axis, count: int, is_columns: bool) -> Axis:
    shift = ((axis.extent - 1) // _MAX_BINS).bit_length()
    if axis.extent == 1 or count < _MIN_SLICE * axis.extent or (shift and is_columns):
        return axis
    return axis._replace(bins=((axis.extent - 1) >> shift) + 1, bin_shift=shift)
