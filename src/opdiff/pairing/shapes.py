"""Seeing two tensors in one logical shape, without forcing a fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter

from opdiff.core import layouts
from opdiff.core.compact import make
from opdiff.core.errors import LayoutError
from opdiff.core.graph import TensorInfo
from opdiff.core.layouts import Shape, show, squeezed
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.pairing.plan import Unpaired

_OTHER_ORDER = {"NCHW": "NHWC", "NHWC": "NCHW"}

# Tensors that are equal in these lie alike in their files.
storage = attrgetter("dtype", "shape", "layout", "origin_shape", "groups", "fortran")


def logical_view(tensor: Tensor, *stated: TensorInfo) -> View | None:
    """The tensor in the first origin shape that fits: its header's, then those of `stated`.

    None for a tiled tensor that none fits, whose padding cannot be told from its data.
    """
    if tensor.fortran:
        return View(tensor, tensor.recipe())
    order, shape = _order(tensor, stated), tensor.origin_shape
    if shape is not None and (view := _fitted(tensor, order, shape)):
        return view
    for info in stated:
        if info.origin_shape is not None and (view := _fitted(tensor, order, info.origin_shape)):
            return view
    if tensor.layout in layouts.PLAIN or tensor.layout in layouts.UNTILED:
        return View(tensor, tensor._replace(origin_shape=None).recipe())
    return None


def stored_view(tensor: Tensor) -> View:
    return make(View, (tensor, layouts.plain(tensor.shape, "", tensor.fortran)))


def align(
    tensor: Tensor, stated: Sequence[TensorInfo], reference: Tensor, produced: Shape | None = None
) -> tuple[View, View, str]:
    """Both sides in one shape, and a remark if that took an assumption.

    `produced` is the shape that `tensor`'s producer gave it, if it is a consumer's copy: the
    compiler drops a Reshape between the two.
    """
    view = logical_view(tensor, *stated)
    other = _reference_view(reference, view)
    if view and other and view.recipe.shape == other.recipe.shape and _same_order(view, other):
        return view, other, ""
    same_storage = tensor.shape == reference.shape and reference.layout in (tensor.layout, "ND")
    if view and same_storage and reference.origin_shape is None and not reference.fortran:
        return view, View(reference, view.recipe), ""
    if not view and same_storage and (not other or other.shape == tensor.shape):
        return stored_view(tensor), stored_view(reference), Message("pairing.as_stored")
    remark = ""
    if view and not other:
        other = _borrowing(reference, (), view, view.recipe.letters or None)
    elif other and not view:
        view = _borrowing(tensor, stated, other, _order(tensor, stated))
        remark = Message("pairing.borrowed_shape")
    if not view or not other:
        raise _misfit(reference if view else tensor, view or other)
    return _reconciled(view, other, produced, remark)


def _reference_view(reference: Tensor, view: View | None) -> View | None:
    if reference.origin_shape is None and reference.layout == "ND":
        return stored_view(reference)
    if view and reference.origin_layout is None and reference.origin_shape == view.shape:
        # An input's header gives no axis order, and a guess could differ from the known one.
        alike = _fitted(reference, view.recipe.letters or None, view.shape)
        return alike or logical_view(reference)
    return logical_view(reference)


def _borrowing(
    tensor: Tensor, stated: Sequence[TensorInfo], other: View, order: str | None
) -> View | None:
    """A tiled tensor in the other side's shape, unless that would call its values padding."""
    shapes = (tensor.origin_shape, *(info.origin_shape for info in stated))
    known = next((shape for shape in shapes if shape and shape != (-2,)), None)  # -2: any rank
    if known and not _could_be(known, other.shape):
        return None
    return _fitted(tensor, order, other.shape)


def _reconciled(
    view: View, other: View, produced: Shape | None, remark: str
) -> tuple[View, View, str]:
    same_order = _same_order(view, other)
    if squeezed(view.shape) == squeezed(other.shape) and same_order:
        return view, other.reshaped(view.shape), remark
    if math.prod(view.shape) == math.prod(other.shape):
        if same_order and produced is not None and _could_be(produced, other.shape):
            return view, other.reshaped(view.shape), remark
        order = other.recipe.letters or _OTHER_ORDER.get(view.recipe.letters)
        turned = _fitted(view.tensor, order, other.shape) if order else None
        if turned and turned.recipe.letters == order:
            return turned, other, Message("pairing.reference_order", order=order)
    raise Unpaired(
        "shape_mismatch",
        Message("pairing.shapes_differ", shape=show(view.shape), reference=show(other.shape)),
    )


def _order(tensor: Tensor, stated: Sequence[TensorInfo]) -> str | None:
    if tensor.origin_layout:
        return tensor.origin_layout
    for info in stated:
        if info.origin_layout:
            return info.origin_layout
    return None


def _same_order(view: View, other: View) -> bool:
    ours, theirs = view.recipe.letters, other.recipe.letters
    return not theirs or ours == theirs or sorted(ours) != sorted(theirs)


def _could_be(stated: Shape, shape: Shape) -> bool:
    """Negative extents are dynamic."""
    if len(stated) == len(shape) and all(
        a < 0 or a == b for a, b in zip(stated, shape, strict=True)
    ):
        return True
    return squeezed(stated) == squeezed(shape)


def _fitted(tensor: Tensor, order: str | None, shape: Shape) -> View | None:
    if shape and min(shape) < 0:
        return None
    try:
        return View(tensor, layouts.fit(tensor.layout, tensor.shape, order, shape, tensor.groups))
    except LayoutError:
        return None


def _misfit(tensor: Tensor, other: View | None) -> Unpaired:
    if tensor.layout not in layouts.TILED:
        reason = Message("pairing.unknown_layout", layout=tensor.layout)
        return Unpaired("unsupported", reason)
    wanted = Message(
        "pairing.other_shape", shape=show(other.shape) if other else Message("pairing.any_shape")
    )
    return Unpaired(
        "shape_mismatch",
        Message("pairing.misfit", layout=tensor.layout, shape=show(tensor.shape), wanted=wanted),
    )
