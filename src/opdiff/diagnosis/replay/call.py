"""One compiled operator's inputs and attributes, as the replay functions see them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.graph import Op
from opdiff.core.layouts import Shape
from opdiff.core.view import View

LARGEST_READ = 1 << 27  # elements


class Declined(Exception):
    """Something that the replay needs is unknown."""


class Knob(NamedTuple):
    """A way in which a device might compute something else. No `choices`: any positive number."""

    cause: str
    name: str
    stated: Any
    choices: tuple[Any, ...] = ()


class Call(NamedTuple):
    op: Op
    slot: int
    shape: Shape  # of the result
    inputs: Sequence[View]
    turned: Mapping[str, Any]  # knobs, by name

    def attr(self, *names: str) -> Any:
        for name in names:
            if name in self.turned:
                return self.turned[name]
            if name in self.op.attrs:
                return self.op.attrs[name]
        raise Declined

    def parameter(self, name: str, slot: int) -> Any:
        """What the D form of an operator has as an attribute, and the other as an input."""
        return self.read(slot).tolist() if slot < len(self.inputs) else self.attr(name)

    def read(self, slot: int, box: Box | None = None) -> Array:
        view = self.inputs[slot]
        box = boxes.whole(view.shape) if box is None else box
        outside = any(x.start < 0 or x.stop > n for x, n in zip(box, view.shape, strict=True))
        if outside or math.prod(boxes.extents(box)) > LARGEST_READ:
            raise Declined
        return boxes.read(view, box)

    def broadcast(self, slot: int, box: Box) -> Array:
        """The part of an input that broadcasts to `box` of the result."""
        return self.read(slot, broadcast_box(self.inputs[slot].shape, box))

    def spanning(self, box: Box, axes: Sequence[int]) -> tuple[Box, Box]:
        """`box` with all of the first input along `axes`, and the way back to `box`."""
        shape = self.inputs[0].shape
        spanned = {axis % len(shape) for axis in axes}
        wide = tuple(slice(0, shape[i]) if i in spanned else x for i, x in enumerate(box))
        return wide, tuple(x if i in spanned else slice(None) for i, x in enumerate(box))


def broadcast_box(shape: Shape, box: Box) -> Box:
    parts = (slice(0, 1),) * (len(shape) - len(box)) + box[max(len(box) - len(shape), 0) :]
    return tuple(slice(0, 1) if n == 1 else part for n, part in zip(shape, parts, strict=True))
