"""The tensors of two calls that answer each other, in one shape."""

from __future__ import annotations

from functools import lru_cache

from opdiff.core import layouts
from opdiff.core.layouts import Recipe, Shape, show, squeezed
from opdiff.core.messages import Message
from opdiff.core.run import Slots
from opdiff.core.summaries import no_values
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.core.view import View
from opdiff.metrics.summarised import summary_of
from opdiff.pairing.calls.records import tensors


def matched(ours: Slots, theirs: Slots) -> dict[int, Tensor | Unreadable]:
    """The reference's tensor for each of our slots: in the same place, or the next of its size."""
    if ours.keys() == theirs.keys() and all(_may_be(x, theirs[k]) for k, x in ours.items()):
        return dict(theirs)
    found: dict[int, Tensor | Unreadable] = {}
    free = dict(theirs)
    is_in_place = len(ours) != len(theirs)  # a gradient that one side lacks leaves a gap
    for slot, tensor in ours.items() if is_in_place else ():
        if slot in free and _may_be(tensor, free[slot]):
            found[slot] = free.pop(slot)
    for slot, tensor in ours.items():
        place = next((k for k, x in free.items() if _may_be(tensor, x)), None)
        if slot not in found and place is not None:
            found[slot] = free.pop(place)
    return found


def is_ambiguous(ours: Slots, theirs: Slots) -> bool:
    """Whether one side has more tensors of some size, so that size cannot say which is which."""
    if len(ours) == len(theirs):
        return False
    own, other = ([(x.size, x.dtype.kind) for _, x in tensors(side)] for side in (ours, theirs))
    return any(0 < other.count(form) != own.count(form) for form in set(own))


def _may_be(one: Tensor | Unreadable, other: Tensor | Unreadable) -> bool:
    if isinstance(one, Unreadable) or isinstance(other, Unreadable):
        return True
    is_alike = (one.dtype.kind == "float") == (other.dtype.kind == "float")
    return is_alike and (one.shape == other.shape or one.size == other.size)


def view_of(tensor: Tensor) -> View:
    return View(tensor, tensor.recipe() if tensor.fortran else layouts.plain(tensor.shape))


def views(ours: Tensor, theirs: Tensor) -> tuple[View, View, str | None]:
    """Two tensors of one size, and the guess that gave them one shape."""
    view, other = view_of(ours), view_of(theirs)
    if ours.shape == theirs.shape:
        return view, other, None
    if squeezed(ours.shape) == squeezed(theirs.shape):
        return view, other.reshaped(ours.shape), None
    shapes = show(ours.shape), show(theirs.shape)
    if turned := _turned(theirs.shape, ours.shape):
        return view, View(theirs, turned), _guess(True, *shapes)
    if ours.has_values and theirs.has_values and sorted(ours.shape) == sorted(theirs.shape):
        # The order of the elements is unknown, and statistics do not depend on it.
        other = view_of(theirs._replace(fetch=no_values, summary=summary_of(other)))
    return view, other.reshaped(ours.shape), _guess(False, *shapes)


@lru_cache(maxsize=256)
def _guess(is_turned: bool, ours: str, theirs: str) -> str:
    if is_turned:
        return Message("calls.axes", ours=ours, theirs=theirs)
    return Message("calls.reshaped", ours=ours, theirs=theirs)


@lru_cache(maxsize=256)
def _turned(stored: Shape, shape: Shape) -> Recipe | None:
    """`stored` with two neighbouring axes exchanged, as [S,B,H] for [B,S,H]."""
    for axis in range(len(stored) - 1):
        if (*stored[:axis], stored[axis + 1], stored[axis], *stored[axis + 2 :]) == shape:
            moved = {axis: axis + 1, axis + 1: axis}
            dims = (layouts.Dim(moved.get(k, k), 1, n) for k, n in enumerate(stored))
            return Recipe(shape, stored, tuple(dims))
    return None
