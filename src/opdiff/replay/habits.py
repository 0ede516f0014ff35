"""How a device holds a model's constants, as data that can be applied to a replay."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from opdiff.core.dtypes import FLOAT16, Array, DType
from opdiff.core.optypes import Trait, traits
from opdiff.core.thresholds import MAGNIFIED
from opdiff.replay.program import Node, Program
from opdiff.replay.protocol import Backend, Replay, Site
from opdiff.replay.rounding import Rounding, nearest
from opdiff.replay.runners.compiled.runner import Kernels
from opdiff.replay.runners.nodes import Nodes

_LARGEST_CODE = 127
_DIVISION_ERROR = 2.0**-22  # of a weight by its scale, in float32
# The axis of a weight that counts the channels of the result, where that is not the last one.
_CHANNEL_AXES = {"Conv": 0, "Convolution": 0, "InnerProduct": 0, "ConvTranspose": 1}


class Habit(NamedTuple):
    constants: DType | None = None  # the float type in which constants are stored
    weights: Literal["tensor", "channel"] | None = None  # what has a scale, if they are int8

    def held(self, values: Array, reader: Node, rounding: Rounding) -> Array:
        """A constant as the device holds it."""
        if getattr(values, "dtype", np.dtype(int)).kind != "f" or not values.size:
            return values
        if self.weights and values.ndim > 1 and traits(reader.type) & Trait.MATRIX:
            axis = _channel_axis(reader, values) if self.weights == "channel" else None
            return _in_int8(values, axis, rounding)
        return _in_floats(values, self.constants) if self.constants else values

    def applied_to(self, replay: Replay) -> Replay:
        """The replay with this habit, or the same one if the habit cannot change it."""
        program = replay.found()
        if isinstance(program.runner, Nodes):
            return program._replace(runner=replace(program.runner, held=self.held))
        if isinstance(program.runner, Kernels) and self.constants:
            rounded = {  # weights that it has at all are the device's own
                name: _in_floats(x.actual.read(), self.constants)
                for name, x in program.feeds.items()
                if x.is_constant and x.actual.tensor.dtype.kind == "float"
            }
            return program.fed(rounded)
        return replay


class WithHabit(NamedTuple):
    """A back end whose replays have a habit."""

    inner: Backend
    habit: Habit

    def replays(self, site: Site) -> Iterator[Program]:
        return (self.habit.applied_to(x).found() for x in self.inner.replays(site))


def _in_floats(values: Array, dtype: DType) -> Array:
    """The nearest values of `dtype`. One that is too large stays, so that its overflow shows."""
    rounded = values.astype(np.float16) if dtype is FLOAT16 else nearest(values, dtype.roundoff)
    return np.where(np.isfinite(rounded), rounded, values).astype(values.dtype)


def _channel_axis(reader: Node, weights: Array) -> int:
    is_transposed = reader.attrs.get("transB") or reader.attrs.get("transpose_b")
    return 0 if is_transposed else _CHANNEL_AXES.get(reader.type, weights.ndim - 1)


def _in_int8(weights: Array, axis: int | None, rounding: Rounding) -> Array:
    """Rounded to even steps, with the largest as code 127."""
    others = tuple(x for x in range(weights.ndim) if x != axis)
    step = np.abs(weights).max(others, keepdims=True) / _LARGEST_CODE
    steps = weights / np.where(step > 0, step, 1)
    codes = np.rint(steps)
    if rounding.step:  # a weight that lies half way between two codes may have got the other
        moved = (np.rint(steps * (1 + x)) - codes for x in (-_DIVISION_ERROR, _DIVISION_ERROR))
        codes = codes + MAGNIFIED * sum(moved)
    return np.asarray(codes * step, weights.dtype)
