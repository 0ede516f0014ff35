"""One compiled operator's inputs and attributes, as the replay functions see them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.graph import Op
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import traits
from opdiff.core.view import View
from opdiff.replay import reading
from opdiff.replay.checks import (
    axis_of,
    require,
)
from opdiff.replay.protocol import Declined, Dumped
from opdiff.replay.rounding import EXACT, Rounding
from opdiff.replay.runners.compiled.attributes import checked, misfit

_IMAGES = ("NCHW", "NHWC")


class Inputs:
    """An operator's inputs. Asking for one that was not dumped declines the replay."""

    def __init__(self, views: Sequence[View | None], constant: Sequence[bool]) -> None:
        self.views, self.constant = views, constant

    @staticmethod
    def of(feeds: Sequence[Dumped | None]) -> Inputs:
        return Inputs([x and x.actual for x in feeds], [bool(x and x.is_constant) for x in feeds])

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, slot: int) -> View:
        if not self.has(slot):
            raise Declined(Message("declined.input"))
        return cast(View, self.views[slot])

    def __iter__(self) -> Iterator[View]:
        return map(self.__getitem__, range(len(self)))

    def has(self, slot: int) -> bool:
        return 0 <= slot < len(self.views) and self.views[slot] is not None


class Call(NamedTuple):
    op: Op
    slot: int
    shape: Shape  # of the result
    inputs: Inputs
    turned: Mapping[str, Any]  # guessed or varied attributes, by name
    rounding: Rounding = EXACT
    edit: Callable[[int, Array], Array] | None = None  # changes each part that is read, by slot

    def attr(self, *names: str) -> Any:
        for name in names:
            if name in self.turned:
                return self.turned[name]
            if name in self.op.attrs:
                return checked(name, self.op.attrs[name])
        raise misfit(names[0])

    def guessed(self, name: str) -> Any:
        """An attribute that only our guesses set, whatever a graph has under its name."""
        require(name in self.turned)
        return self.turned[name]

    def get(self, name: str, default: Any = None) -> Any:
        is_given = name in self.turned or self.op.attrs.get(name) is not None
        return self.attr(name) if is_given else default

    def image_letters(self) -> str | None:
        """NCHW or NHWC, from the attribute or, where that was dropped, from the tensors."""
        outputs, inputs = self.op.outputs, self.inputs
        for letters in (self.get("data_format"), outputs[0].origin_layout if outputs else None):
            if letters in _IMAGES:
                return cast(str, letters)
        images = zip(inputs.views, inputs.constant, strict=False)
        known = (view.recipe.letters for view, fixed in images if view and not fixed)
        return next((letters for letters in known if letters in _IMAGES), None)

    def channel_axis(self) -> int:
        return (
            len(self.shape) - 1 if self.image_letters() == "NHWC" else min(1, len(self.shape) - 1)
        )

    def per_channel(self, slot: int, box: Box) -> Array:
        """An input with a value for each channel, or one for all, shaped to broadcast to `box`."""
        values, axis = self.read(slot).reshape(-1), self.channel_axis()
        if len(values) == 1:
            return values
        require(box and len(values) == self.shape[axis])
        values = values[box[axis]]
        return values.reshape(-1, *[1] * (len(box) - axis - 1))

    def parameter(self, name: str, slot: int = -1) -> list[int]:
        """Integers that an operator's D form has as an attribute, and the other as an input."""
        values = self.integers(slot) if self.inputs.has(slot) else np.array(self.attr(name), int)
        return cast(list[int], values.ravel().tolist())

    def axis(self, name: str, rank: int, slot: int = -1) -> int:
        """A parameter that is one of `rank` axes, counted from the first."""
        if len(given := self.parameter(name, slot)) != 1 or not -rank <= given[0] < rank:
            raise misfit(name)
        return given[0] % rank

    def numbers(self, slot: int, box: Box) -> Array:
        values = self.read(slot, box)
        require(values.dtype.kind != "b")
        return values

    def integers(self, slot: int) -> Array:
        values = self.read(slot)
        require(values.dtype.kind in "iu")
        return values.astype(np.int64, copy=False)

    def read(self, slot: int, box: Box | None = None) -> Array:
        view = self.inputs[slot]
        box = boxes.whole(view.shape) if box is None else box
        require(len(box) == len(view.shape))
        require(all(0 <= x.start <= x.stop <= n for x, n in zip(box, view.shape, strict=True)))
        values = reading.read(view, box)
        if self.rounding is not EXACT:
            values = self.rounding(values, traits(self.op.type), self.inputs.constant[slot])
        return self.edit(slot, values) if self.edit else values

    def broadcast(self, slot: int, box: Box) -> Array:
        """The part of an input that broadcasts to `box` of the result."""
        return self.read(slot, broadcast_box(self.inputs[slot].shape, box))

    def spanning(self, box: Box, axes: Sequence[int]) -> tuple[Box, Box]:
        """`box` with all of the first input along `axes`, and the way back to `box`."""
        shape = self.inputs[0].shape
        spanned = {axis_of(axis, len(shape)) for axis in axes}
        require(len(shape) == len(box) and len(spanned) == len(axes))
        require(all(box[axis].stop <= shape[axis] for axis in spanned))
        wide = tuple(slice(0, shape[i]) if i in spanned else x for i, x in enumerate(box))
        return wide, tuple(x if i in spanned else slice(None) for i, x in enumerate(box))


Guess = Mapping[str, Any]  # attributes that the graph does not state
Function = Callable[[Call, Box], Array]


def broadcast_box(shape: Shape, box: Box) -> Box:
    parts = (slice(0, 1),) * (len(shape) - len(box)) + box[max(len(box) - len(shape), 0) :]
    return tuple(slice(0, 1) if n == 1 else part for n, part in zip(shape, parts, strict=True))
