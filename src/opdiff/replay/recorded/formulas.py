"""A recorded tensor as a function of other recorded tensors, which either run can feed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.replay.protocol import Declined
from opdiff.replay.recorded.layers import INPUT, Layer, Linear
from opdiff.replay.rounding import EXACT, Rounding

_ALL = slice(None)


class Key(NamedTuple):
    op: str
    slot: int = 0
    direction: Literal["inputs", "outputs"] = "outputs"

    def tensor(self, run: Run) -> Tensor | None:
        record = run.find(self.op)
        found = getattr(record, self.direction).get(self.slot) if record else None
        return found if isinstance(found, Tensor) else None


class Reader(NamedTuple):
    run: Run
    traits: Trait = Trait.NONE
    rounding: Rounding = EXACT

    def __call__(self, key: Key, cuts: Sequence[slice] = (), shape: Shape | None = None) -> Array:
        """`cuts` are of the first axes, once the tensor has that `shape`."""
        view = self.view(key)
        view = view if shape is None else view.reshaped(shape)
        box = tuple(
            slice(*cut.indices(n)[:2])
            for cut, n in zip((*cuts, *[_ALL] * len(view.shape)), view.shape, strict=False)
        )
        return self.rounding(boxes.read(view, box), self.traits)

    def view(self, key: Key) -> View:
        if (tensor := key.tensor(self.run)) is None:
            raise Declined(Message("declined.input"))
        return View(tensor, tensor.recipe())


class Formula(NamedTuple):
    compute: Callable[[Reader, Box], Array]
    traits: Trait


class LayerCall(NamedTuple):
    """One call of a known layer."""

    layer: Layer
    x: Key
    weights: Mapping[str, Key]
    gradient: Key  # of its result

    def formula(self, of: str | None = None) -> Formula:
        """Its result or, with `of`, the gradient of its input or of a weight."""

        def compute(read: Reader, box: Box) -> Array:
            if isinstance(self.layer, Linear):
                return self._product(read, box, of, self.layer.is_transposed)
            is_cut = self.layer.is_itemwise and of in (None, INPUT) and len(box) > 1
            items = box[:is_cut]
            x, weights = read(self.x, items), {k: read(x) for k, x in self.weights.items()}
            if of is None:
                return self.layer.forward(x, weights)[(_ALL,) * is_cut + box[is_cut:]]
            whole = self.layer.backward(of, read(self.gradient, items), x, weights)
            return whole[(_ALL,) * is_cut + box[is_cut:]]

        return Formula(compute, self.layer.traits(of is not None))

    def _product(self, read: Reader, box: Box, of: str | None, is_transposed: bool) -> Array:
        """Only the rows and columns that the box needs, as these weights can be very large."""
        order, leading = -1 if is_transposed else 1, (_ALL,) * (len(read.view(self.x).shape) - 1)
        weight = self.weights["weight"]
        if of is None:
            weights = {"weight": read(weight, (box[-1], _ALL)[::order])}
            if "bias" in self.weights:
                weights["bias"] = read(self.weights["bias"], box[-1:])
            return self.layer.forward(read(self.x, box[:-1]), weights)
        if of == INPUT:
            weights = {"weight": read(weight, (_ALL, box[-1])[::order])}
            return self.layer.backward(of, read(self.gradient, box[:-1]), np.empty(0), weights)
        results, sources = (*box, slice(0, 1)) if of == "bias" else box[::order]
        gradient, x = read(self.gradient, (*leading, results)), read(self.x, (*leading, sources))
        return self.layer.backward(of, gradient, x, {})


def combined(keys: Sequence[Key], shape: Shape, join: Callable[[Array, Array], Array]) -> Formula:
    return Formula(lambda read, box: reduce(join, (read(x, box, shape) for x in keys)), Trait.NONE)


def summed(parts: Sequence[Formula]) -> Formula:
    return Formula(
        lambda read, box: reduce(np.add, (part.compute(read, box) for part in parts)),
        reduce(Trait.__or__, (part.traits for part in parts)),
    )


def updates(
    weight: Key, gradient: Key, state: Mapping[str, Key], settings: Mapping[str, Any]
) -> Iterator[Formula]:
    """A weight after Adam, AdamW or SGD, from the optimiser's state after that step."""
    rate, decay = settings.get("lr", 0.0), settings.get("weight_decay", 0)

    def adam(decay: float) -> Formula:
        def compute(read: Reader, box: Box) -> Array:
            first, second = (1 - beta ** settings["step"] for beta in settings["betas"])
            spread = np.sqrt(read(state["exp_avg_sq"], box)) / math.sqrt(second) + settings["eps"]
            change = read(state["exp_avg"], box) / first / spread
            return read(weight, box) * (1 - rate * decay) - rate * change

        return Formula(compute, Trait.NONE)

    def descent(read: Reader, box: Box) -> Array:
        before = read(weight, box)
        change = read(gradient, box) + decay * before
        if "momentum_buffer" in state:
            speed = read(state["momentum_buffer"], box)
            change = change + settings["momentum"] * speed if settings["nesterov"] else speed
        return before - rate * change

    if "exp_avg_sq" in state:
        is_decoupled = settings.get("decoupled_weight_decay") or settings["optimizer"] == "AdamW"
        yield adam(decay if is_decoupled else 0.0)
    else:
        yield Formula(descent, Trait.NONE)
