"""The error of every element of a tensor, in logical order and in pieces of bounded size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from opdiff.core import cancel
from opdiff.core.boxes import extents, origin, slabs
from opdiff.core.dtypes import Array
from opdiff.core.elements import Elements, Range
from opdiff.core.layouts import Shape
from opdiff.core.view import View

PIECE = 1 << 18


def walk(actual: View, reference: View) -> Iterator[Elements]:
    """The two views have one shape."""
    shape, first = actual.shape, 0
    if 0 in shape:
        return
    boxes = [(origin(box), extents(box)) for box in slabs(shape, PIECE)]
    for ours, theirs in zip(_read(actual, boxes), _read(reference, boxes), strict=True):
        cancel.check()
        index = np.arange(first, first + ours.size)
        yield Elements(index, ours, theirs, *_errors(ours, theirs))
        first += ours.size


class Extremes:
    """The range of one kind of error, and the elements with the most of it."""

    def __init__(self, kind: str, count: int) -> None:
        self._kind, self._count = kind, count
        self.worst: Elements | None = None  # largest first, then the larger index
        self.range: Range | None = None

    def add(self, piece: Elements) -> None:
        errors = getattr(piece, self._kind)
        low, high = np.fmin.reduce(errors).item(), np.fmax.reduce(errors).item()
        if not math.isnan(low):
            known = self.range or (low, high)
            self.range = Range(min(low, known[0]), max(high, known[1]))
        found = piece.take(self._largest(piece))
        if self.worst:
            found = Elements(*map(np.concatenate, zip(self.worst, found, strict=True)))
        order = np.lexsort((found.position, self._keys(found)))
        self.worst = found.take(order[::-1][: self._count])

    def _keys(self, elements: Elements) -> Array:
        return np.fmax(getattr(elements, self._kind), 0)  # an undefined error ranks as none

    def _largest(self, piece: Elements) -> Array:
        keys, count = self._keys(piece), min(self._count, piece.position.size)
        is_full = self.worst and self.worst.position.size == self._count
        places = np.flatnonzero(
            keys >= (self._keys(self.worst)[-1] if is_full and self.worst else 0)
        )
        if places.size <= count:
            return places
        keys = keys[places]
        least = np.partition(keys, -count)[-count]
        return np.concatenate([places[keys > least], places[keys == least][-count:]])


def _read(view: View, boxes: list[tuple[Shape, Shape]]) -> Iterator[Array]:
    if not (view.tensor.fetch or view.recipe.fold):
        return (view.read(*box).ravel() for box in boxes)
    # These are computed whole at every read.
    ends = itertools.accumulate(math.prod(sizes) for _, sizes in boxes[:-1])
    return iter(np.split(view.read().ravel(), list(ends)))


def _errors(actual: Array, reference: Array) -> tuple[Array, Array]:
    """Absolute and relative. A NaN or inf is no error if both sides hold it, and else infinite."""
    common = np.result_type(actual, reference)
    with np.errstate(all="ignore"):
        if common.kind in "biu":  # exactly, and without wrapping round
            pair = np.maximum(actual, reference), np.minimum(actual, reference)
            absolute = pair[0].astype(np.uint64) - pair[1].astype(np.uint64)
            size = np.abs(reference.astype(np.float64))
        else:
            common = np.promote_types(common, np.float32)
            actual, reference = (side.astype(common, copy=False) for side in (actual, reference))
            absolute, size = np.abs(actual - reference), np.abs(reference)
        relative = absolute / size
        relative[size == 0] = np.nan
        if (odd := np.flatnonzero(~np.isfinite(absolute))).size:
            ours, theirs = actual[odd], reference[odd]
            same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            absolute[odd] = relative[odd] = np.where(same, 0, np.inf)
    return absolute, relative
