"""What a hypothesis is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Recipe, Shape
from opdiff.core.messages import Message
from opdiff.core.view import View, covering_dims
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.replay.own_error import OwnError

# These bound the cost of the search, in elements. They decide nothing.
PROBED = 1 << 21  # on which causes are tested
LARGEST_WHOLE = 1 << 24  # of a tensor that is read whole
_SAMPLE = 1 << 15  # that a few parameters are fitted to
_BLOCKS = (16, 32, 64, 128)  # the sizes in which kernels cut an axis


class Guess(NamedTuple):
    cause: str
    undoing: str  # completes "... leaves 0.02% error"
    predicted: Array | None  # what the device would hold if the guess were right
    left: float = 0.0  # in its place: the error that remains, in a replay that was accepted
    node: str | None = None  # of the model, where changing that one alone explains the result


@dataclass
class Probe:
    """One box of a wrong tensor, beside what it should hold."""

    view: View
    box: Box
    actual: Array
    expected: Array  # the replay's result, or else the reference
    noise: Levels  # what may be left once the cause is undone
    own: OwnError | None = None  # where a replay shows it to be wrong
    sources: tuple[View, ...] = ()  # the operator's inputs
    is_model_input: bool = False
    normalises: bool = False
    # Beside a model's replay: that of the compiled operator, which can work on a small part.
    compiled: Callable[[], OwnError | None] = lambda: None
    op_type: str = ""
    nan_maker: str | None = None  # the operator that made the NaN or inf in its inputs

    @property
    def is_whole(self) -> bool:
        return self.box == boxes.whole(self.view.shape)

    @cached_property
    def size(self) -> float:
        """The expected values' rms."""
        values = self.sample[1].astype(np.float64)
        return float(np.sqrt(np.mean(values * values))) if values.size else 0.0

    @cached_property
    def local_error(self) -> Array:
        """Each element's error over its own size plus the tensor's."""
        error = np.abs(self.actual - self.expected)
        error /= np.abs(self.expected) + np.float32(self.size or 1)
        return error

    @cached_property
    def sample(self) -> tuple[Array, Array]:
        """Finite pairs from all over the box: enough to fit a few parameters."""
        stride = self.actual.size // _SAMPLE | 1
        actual, expected = (x.reshape(-1)[::stride] for x in (self.actual, self.expected))
        finite = np.isfinite(actual) & np.isfinite(expected)
        return actual[finite], expected[finite]

    def fits_sample(self, predicted: Array) -> bool:
        """A cheap first test of a prediction for `sample`."""
        left = np.linalg.norm((self.sample[0] - predicted).astype(np.float64))
        return bool(left <= self.noise.error * np.linalg.norm(predicted.astype(np.float64)))


Hypothesis = Callable[[Probe], Iterator[Guess]]


def partial_block(probe: Probe, marked: Array, is_filled: bool = False) -> str:
    """Says so if all marks lie in the last block of an axis, which a kernel must pad."""
    for axis, extent in enumerate(marked.shape if probe.is_whole else ()):
        along = np.moveaxis(marked, axis, 0).reshape(extent, -1)
        first = int(along.any(1).argmax())
        is_last = first and any(first == extent // size * size for size in _BLOCKS)
        if is_last and (along[first:].all() or not is_filled):
            return Message("evidence.last_block", first=first, extent=extent, axis=axis)
    return ""


def tiling(recipe: Recipe, shape: Shape) -> Recipe | None:
    """How a box of this shape is stored, unless that is in logical order."""
    if recipe.is_plain or recipe.fold:
        return None
    dims = covering_dims(recipe.dims, shape)
    return Recipe(shape, tuple(dim.extent for dim in dims), dims)
