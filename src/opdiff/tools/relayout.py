"""From one layout to another, by way of the logical tensor."""

import math
from typing import NamedTuple

import numpy as np

from opdiff.compat import plugins
from opdiff.compat.plugins import Plugin
from opdiff.core import layouts
from opdiff.core.errors import LayoutError
from opdiff.core.layouts import PLAIN, TILED, UNTILED, Recipe, Shape, show
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.pairing.shapes import stored_view


class Relayout(NamedTuple):
    source: View
    target: Recipe  # of the same logical shape
    layout: str

    @property
    def shape(self) -> Shape:
        return self.target.stored_shape or (1,)  # as the vendor's tool saves a scalar

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.source.tensor.dtype.decoded).itemsize


def as_stored(tensor: Tensor) -> Relayout:
    return Relayout(stored_view(tensor), layouts.plain(tensor.shape), tensor.layout)


def plan(tensor: Tensor, layout: str, shape: Shape | None, plugin: Plugin | None) -> Relayout:
    """`shape` is the one wanted in `layout` or, between two tiled layouts, the logical one."""
    if tensor.layout == layout:
        return as_stored(tensor)
    if plugin:
        return _by_plugin(tensor, layout, shape, plugin)
    for name in (tensor.layout, layout):
        if not (name in PLAIN or name in TILED or name in UNTILED):
            raise LayoutError(
                Message("convert.needs_plugin", name=name, layout=tensor.layout, target=layout)
            )
    is_tiled = tensor.layout in TILED
    source = View(tensor, _untiling(tensor, layout, shape) if is_tiled else _named_axes(tensor))
    logical, letters = source.shape, source.recipe.letters
    if layout in TILED:
        target = _tiling(source, layout, None if is_tiled else shape)
    elif layout in PLAIN and letters:
        target = _transposition(logical, letters, layout)
    else:  # axes without a meaning have no other order
        target = layouts.plain(logical)
        layout = layout if is_tiled or layout in UNTILED else tensor.layout
    if shape and not (is_tiled and layout in TILED) and target.stored_shape != shape:
        if layouts.squeezed(target.stored_shape) != layouts.squeezed(shape):
            raise LayoutError(
                Message(
                    "convert.other_shape",
                    found=show(target.stored_shape),
                    layout=layout,
                    wanted=show(shape),
                )
            )
        target = target._replace(stored_shape=shape)
    return Relayout(source, target, layout)


def _named_axes(tensor: Tensor) -> Recipe:
    is_named = tensor.layout in PLAIN and len(tensor.layout) == len(tensor.shape)
    return layouts.plain(tensor.shape, tensor.layout if is_named else "", tensor.fortran)


def _untiling(tensor: Tensor, layout: str, shape: Shape | None) -> Recipe:
    """Inputs never say their original axis order, but only the right one fits the stored shape."""
    orders: list[str | None] = [tensor.origin_layout or layout, layout, None]
    if shape and layout in PLAIN:
        orders = [layout]
    logical = shape or tensor.origin_shape
    if logical is None:
        logical, orders = _padded(tensor), [None]
    for order in orders:
        try:
            return layouts.fit(tensor.layout, tensor.shape, order, logical, tensor.groups)
        except LayoutError as error:
            failure = error
    raise failure


def _padded(tensor: Tensor) -> Shape:
    """The logical shape with its padding, where the stored shape alone gives it."""
    tiled, stored = TILED[tensor.layout], tensor.shape
    axes = tiled.pattern.split()
    if tiled.fold or len(stored) < len(axes):
        raise LayoutError(Message("convert.no_origin"))
    extents: dict[str, int] = {}
    for axis, extent in zip(axes, stored[-len(axes) :], strict=True):
        extents[axis[0]] = extents.get(axis[0], 1) * extent
    order = tiled.origins[0] if tiled.origins else "MK"
    return (*stored[: -len(axes)], *(extents[letter] for letter in order))


def _transposition(shape: Shape, letters: str, layout: str) -> Recipe:
    if not set(letters) <= set(layout):
        raise LayoutError(Message("convert.other_axes", letters=letters, layout=layout))
    dims = layouts.plain(shape).dims
    ordered = tuple(dims[letters.index(letter)] for letter in layout if letter in letters)
    return Recipe(shape, tuple(dim.extent for dim in ordered), ordered, letters)


def _tiling(source: View, layout: str, stored_shape: Shape | None) -> Recipe:
    tensor, letters = source.tensor, source.recipe.letters
    # An origin of lower rank has some of the axes of a plain layout.
    order = next((p for p in (letters, *TILED[layout].origins) if p in PLAIN), None)
    if letters and letters not in PLAIN and tensor.origin_layout in PLAIN:
        order = tensor.origin_layout
    if stored_shape:
        return layouts.fit(layout, stored_shape, order, source.shape, tensor.groups)
    return layouts.design(layout, order, source.shape, tensor.dtype, tensor.groups)


def _by_plugin(tensor: Tensor, layout: str, shape: Shape | None, plugin: Plugin) -> Relayout:
    is_plain = layout in PLAIN or layout in UNTILED
    wanted = shape or tensor.origin_shape or ()
    if layout in PLAIN and wanted and not shape:  # the original may have another axis order
        if tensor.layout in TILED or tensor.layout in PLAIN:
            wanted = plan(tensor, layout, None, None).shape
        elif tensor.origin_layout in PLAIN and len(tensor.origin_layout) == len(wanted):
            wanted = _transposition(wanted, tensor.origin_layout, layout).stored_shape
    array = plugins.convert(plugin, tensor, wanted, crop=is_plain)
    return as_stored(Tensor.of(array, tensor.path))._replace(layout=layout)
