"""Layouts, as one table, and the recipes that fit them to shapes.

A layout pads, splits and permutes the logical axes. A `Recipe` is computed from shapes alone,
then packs arrays, unpacks them, or tells the kernels where each element lies.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opdiff.core.dtypes import Array, DType
from opdiff.core.errors import LayoutError
from opdiff.core.folds import Fold, GroupDiagonal, PixelQuads
from opdiff.core.messages import Message

Shape = tuple[int, ...]
Copier = Callable[[Array], Array]  # may put a transposed array in C order, faster than NumPy does

# Plain layouts name their axes. The values say which axes an origin of lower rank has.
PLAIN = {
    "NCHW": ("", "C", "CH", "CHW"),
    "NHWC": ("", "C", "HW", "HWC"),
    "HWCN": ("", "C", "CN", "WCN"),
    "CHWN": ("", "C"),
    "NCDHW": ("", "C", "HW", "DHW", "CDHW"),
    "NDHWC": ("", "C", "WC", "HWC", "DHWC"),
    "DHWCN": ("", "C", "CN", "WCN", "HWCN"),
    "DHWNC": ("", "C"),
}


class Tiled(NamedTuple):
    # X1 and X0 are the block number and the place within the block of axis X. Brackets merge
    # axes in the stored shape. Patterns of M and K tile the last two axes, whatever they mean.
    pattern: str
    origins: tuple[str, ...] = ()  # the likely axis orders of an origin that names none
    c0: int | None = None  # a fixed block size
    fold: Callable[[str, Shape, int, int], Fold | None] | None = None


_IMAGES, _VOLUMES = ("NCHW", "NHWC"), ("NCDHW", "NDHWC")
_FILTERS = ("NCHW", "HWCN", "NHWC")
_NZ = "K1 M1 M0 K0"
TILED = {
    "NC1HWC0": Tiled("N C1 H W C0", _IMAGES),
    "NC1HWC0_C04": Tiled("N C1 H W C0", _IMAGES, c0=4),
    "NDC1HWC0": Tiled("N D C1 H W C0", _VOLUMES),
    "FRACTAL_Z": Tiled("(G C1 H W) N1 N0 C0", _FILTERS, fold=GroupDiagonal.of),
    "FRACTAL_Z_3D": Tiled("(G D C1 H W) N1 N0 C0", ("NCDHW", "DHWCN"), fold=GroupDiagonal.of),
    "FRACTAL_Z_C04": Tiled("C1 N1 N0 C0", _FILTERS, fold=PixelQuads.of),
    "FRACTAL_NZ": Tiled(_NZ),
    **{f"FRACTAL_NZ_C0_{c0}": Tiled(_NZ, c0=c0) for c0 in (2, 4, 8, 16, 32)},
}

# Stored in logical order, with no axis meaning that we use.
UNTILED = frozenset({"ND", "NC", "CN", "NCL", "MD", "RESERVED", "ALL", "NULL"})
ROW_BLOCK = 16


class Dim(NamedTuple):
    """One axis of the stored array: index `i` of logical `axis` lies at `i // step % extent`."""

    axis: int  # -1 for an axis that the logical tensor lacks; only its index 0 holds data
    step: int
    extent: int


class Recipe(NamedTuple):
    """How a tensor of logical `shape` lies in an array of `stored_shape`."""

    shape: Shape
    stored_shape: Shape
    dims: tuple[Dim, ...]  # outermost first; they tile `fold.folded_shape` if there is a fold
    letters: str = ""  # the meaning of each logical axis, where known
    fold: Fold | None = None

    def unpack(self, stored: Array, copy: Copier = np.asarray) -> Array:
        """The logical tensor, without padding."""
        shape, order, padded = self._tiling()
        split = stored.reshape([dim.extent for dim in self.dims])
        split = split[(*(0 if dim.axis < 0 else slice(None) for dim in self.dims), ...)]
        corner: tuple[Any, ...] = (*map(slice, shape), ...)
        array = copy(split.transpose(order)).reshape(padded)[corner]
        return self.fold.undo(array) if self.fold else array

    def pack(self, logical: Array) -> Array:
        """The stored array, padded with zeros."""
        shape, order, padded = self._tiling()
        array = self.fold.apply(logical) if self.fold else logical.reshape(shape)
        if padded != shape:
            array = np.pad(array, [(0, p - s) for p, s in zip(padded, shape, strict=True)])
        stored = np.zeros([dim.extent for dim in self.dims], array.dtype)
        used = stored[(*(0 if dim.axis < 0 else slice(None) for dim in self.dims), ...)]
        target = used.transpose(order)
        target[...] = array.reshape(target.shape)
        return stored.reshape(self.stored_shape)

    @property
    def is_plain(self) -> bool:
        """Whether the stored elements are the logical ones, in order."""
        axes = [dim.axis for dim in self.dims if dim.extent != 1]
        unpadded = math.prod(self.shape) == math.prod(self.stored_shape)
        return unpadded and not self.fold and axes == sorted(axes)

    def _tiling(self) -> tuple[Shape, list[int], Shape]:
        shape = self.fold.folded_shape if self.fold else self.shape
        return shape, *_order_and_padded(self.dims, len(shape))


@lru_cache(maxsize=1024)
def _order_and_padded(dims: tuple[Dim, ...], rank: int) -> tuple[list[int], Shape]:
    used = [dim for dim in dims if dim.axis >= 0]
    order = sorted(range(len(used)), key=lambda i: (used[i].axis, -used[i].step))
    return order, tuple(math.prod(d.extent for d in used if d.axis == a) for a in range(rank))


@lru_cache(maxsize=4096)
def plain(shape: Shape, letters: str = "", fortran: bool = False) -> Recipe:
    """The recipe of an array that is stored as it is."""
    dims = tuple(Dim(axis, 1, extent) for axis, extent in enumerate(shape))
    if fortran:
        return Recipe(shape, shape[::-1], dims[::-1], letters)
    return Recipe(shape, shape, dims, letters)


@lru_cache(maxsize=4096)
def fit(
    layout: str, stored_shape: Shape, origin_layout: str | None, shape: Shape, groups: int = 1
) -> Recipe:
    """The recipe by which `stored_shape` in `layout` holds the logical `shape`.

    Block sizes come from the stored shape. Raises LayoutError if no reading of the axes fits.
    """
    if layout in TILED:
        if len(stored_shape) >= 4 and all(stored_shape[-2:]):
            blocks = (stored_shape[-2], stored_shape[-1])
            for recipe in _tilings(layout, origin_layout, shape, groups, blocks):
                if _same_storage(recipe, stored_shape):
                    return recipe._replace(stored_shape=stored_shape)
    elif layout in PLAIN or layout in UNTILED:
        if _transposes(layout, origin_layout, shape) and len(stored_shape) == len(shape):
            recipe = _tile(" ".join(layout), str(origin_layout), shape, (1, 1))
            if recipe.stored_shape == stored_shape:
                return recipe
        if squeezed(stored_shape) == squeezed(shape):
            named = layout in PLAIN and len(layout) == len(shape) and stored_shape == shape
            return plain(shape, layout if named else "")._replace(stored_shape=stored_shape)
    else:
        raise LayoutError(Message("core.unknown_layout", layout=layout))
    origin = f"{origin_layout} " if origin_layout else ""
    raise LayoutError(
        Message(
            "core.layout_misfit",
            layout=layout,
            stored=show(stored_shape),
            origin=origin,
            shape=show(shape),
        )
    )


def design(
    layout: str, origin_layout: str | None, shape: Shape, dtype: DType, groups: int = 1
) -> Recipe:
    """The recipe that stores the logical `shape` in `layout`, with default block sizes."""
    if layout in TILED:
        c0 = TILED[layout].c0 or max(16, 256 // dtype.bits)
        for recipe in _tilings(layout, origin_layout, shape, groups, (ROW_BLOCK, c0)):
            return recipe
        raise LayoutError(
            Message(
                "core.no_such_form", origin=origin_layout or "ND", shape=show(shape), layout=layout
            )
        )
    if _transposes(layout, origin_layout, shape):
        return _tile(" ".join(layout), str(origin_layout), shape, (1, 1))
    return fit(layout, shape, None, shape)


def squeezed(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def show(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"


def _transposes(layout: str, origin_layout: str | None, shape: Shape) -> bool:
    if layout not in PLAIN or origin_layout not in PLAIN or layout == origin_layout:
        return False
    return len(shape) == len(layout) and set(layout) == set(origin_layout)


def _same_storage(recipe: Recipe, stored_shape: Shape) -> bool:
    # Some writers leave a filter's leading axes unmerged, or add axes of size 1.
    forms = (recipe.stored_shape, tuple(dim.extent for dim in recipe.dims))
    if len(recipe.stored_shape) == len(stored_shape):
        return recipe.stored_shape == stored_shape
    return any(squeezed(form) == squeezed(stored_shape) for form in forms)


def _tilings(
    layout: str, origin_layout: str | None, shape: Shape, groups: int, blocks: tuple[int, int]
) -> Iterator[Recipe]:
    """Every way to read the logical axes, the likeliest first."""
    tiled = TILED[layout]
    if not tiled.origins:
        batch = "".join(chr(ord("a") + i) for i in range(len(shape) - 2))
        for letters in {0: [""], 1: ["K", "M"]}.get(len(shape), [batch + "MK"]):
            pattern = f"{' '.join(batch)} {tiled.pattern}"
            yield _tile(pattern, letters, shape, blocks)._replace(letters="")
        return
    for letters in _axis_readings(tiled, origin_layout, len(shape)):
        try:
            fold = tiled.fold(letters, shape, groups, blocks[1]) if tiled.fold else None
        except LayoutError:
            continue
        if fold:
            recipe = _tile(tiled.pattern, fold.folded_letters, fold.folded_shape, blocks)
            yield recipe._replace(shape=shape, letters=letters, fold=fold)
        else:
            yield _tile(tiled.pattern, letters, shape, blocks)


def _axis_readings(tiled: Tiled, origin_layout: str | None, rank: int) -> Iterator[str]:
    origins = tiled.origins
    if origin_layout in PLAIN and len(origin_layout) == len(origins[0]):
        origins = (origin_layout,)
    elif rank == 2 and "N0" in tiled.pattern:
        yield "CN"  # a matrix with no axis names
    for origin in origins:
        if rank < len(PLAIN[origin]):
            yield PLAIN[origin][rank]
    # An operator can override the default, and only the stored shape shows that it did.
    for origin in origins:
        yield from map("".join, itertools.combinations(origin, rank))


@lru_cache(maxsize=4096)
def _tile(pattern: str, letters: str, shape: Shape, blocks: tuple[int, int]) -> Recipe:
    """`blocks` are the sizes of the second last and last stored axes, where those are blocks."""
    last = pattern.split()[-1][0]
    dims, stored = [], []
    for group in re.findall(r"\([^)]*\)|\S+", pattern):
        merged = 1
        for letter, *part in group.strip("()").split():
            axis = letters.find(letter)
            extent = shape[axis] if axis >= 0 else 1
            block = blocks[letter == last]
            if part == ["1"]:
                dims.append(Dim(axis, block, -(-extent // block)))
            else:
                dims.append(Dim(axis, 1, block if part else extent))
            merged *= dims[-1].extent
        stored.append(merged)
    return Recipe(shape, tuple(stored), tuple(dims), letters)
