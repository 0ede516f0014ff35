"""What a question is given, and what it gives back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.boxes import Box
from opdiff.core.dtypes import FLOAT16, Array, DType
from opdiff.core.layouts import Recipe, Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.view import View, covering_dims
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.replay.own_error import OwnError
from opdiff.replay.program import outside_values
from opdiff.replay.protocol import Dumped
from opdiff.replay.runners.compiled.call import broadcast_box

# These bound the cost of the search, in elements. They decide nothing.
PROBED = 1 << 21  # on which causes are tested
LARGEST_WHOLE = 1 << 24  # of a tensor that is read whole
_SAMPLE = 1 << 15  # that a few parameters are fitted to
_MOST_OPERANDS = 8
BLOCKS = (16, 32, 64, 128)  # the sizes in which kernels cut an axis
VECTORS = (4, 8, *BLOCKS)  # and the elements that they handle at once
RARE = math.erfc(thresholds.CHANCE / math.sqrt(2))  # CHANCE, as a probability


class Guess(NamedTuple):
    cause: str
    undoing: str  # completes "... leaves 0.02% error"
    predicted: Array | None  # what the device would hold if the guess were right
    left: float = 0.0  # in its place: the error that remains, in a replay that was accepted
    node: str | None = None  # of the model, where changing that one alone explains the result
    is_final: bool = True  # False if a misread operand might explain the numbers that were fitted


@dataclass
class Probe:
    """One box of a wrong tensor, beside what it should hold."""

    view: View
    box: Box
    actual: Array
    expected: Array  # the replay's result, or else the reference
    noise: Levels  # what may be left once the cause is undone
    own: OwnError | None = None  # where a replay shows it to be wrong
    inputs: Sequence[Dumped] = ()  # the operator's, with its weights
    traits: Trait = Trait.NONE  # of the operator, and of the gap before it
    is_model_input: bool = False
    inner: Mapping[str, View] = field(default_factory=dict)  # the reference's, inside a fusion
    earlier: Callable[[Shape], Mapping[str, View]] = lambda _: {}  # the run's tensors of a shape
    # Beside a model's replay: that of the compiled operator, which can work on a small part.
    compiled: Callable[[], OwnError | None] = lambda: None
    nan_maker: str | None = None  # the operator that made the NaN or inf in its inputs

    @property
    def is_whole(self) -> bool:
        return self.box == boxes.whole(self.view.shape)

    @property
    def is_float(self) -> bool:
        return self.view.tensor.dtype.kind == "float"

    @property
    def cause_of_other_weights(self) -> str:
        """Where it computes as if with other weights. Those that were dumped are not to blame."""
        return "variant" if self.own and any(x.is_constant for x in self.inputs) else "constant"

    @property
    def narrow_type(self) -> DType:
        """A float32 result can have passed through float16 on its way."""
        dtype = self.view.tensor.dtype
        return dtype if self.is_float and dtype.bits < 32 else FLOAT16

    @property
    def channel_axes(self) -> list[int]:
        """The axes that may count channels. Where the layout does not say, the operator may."""
        letters, last = self.view.recipe.letters, self.actual.ndim - 1
        if "C" in letters:
            return [letters.index("C")]
        if self.traits & Trait.SLIDES and last > 1:
            return [1]
        return [1, last] if last > 1 and not self.traits & Trait.NORMALISES else [last]

    @cached_property
    def size(self) -> float:
        """The expected values' rms."""
        values = self.sample[1].astype(np.float64)
        return float(np.sqrt(np.mean(values * values))) if values.size else 0.0

    @cached_property
    def local_error(self) -> Array:
        """Each element's error over its own size plus the tensor's."""
        return self.distance(self.actual, self.expected)

    def distance(self, ours: Array, theirs: Array) -> Array:
        return np.asarray(np.abs(ours - theirs) / (np.abs(theirs) + np.float32(self.size or 1)))

    @cached_property
    def wrong(self) -> Array:
        """The elements that are further off than noise takes any."""
        return self.further_than(self.noise.peak)

    @cached_property
    def has_other_values(self) -> bool:
        """Whether a real share of it is so far off as values from another place would be."""
        errors = sampled(self.local_error)[sampled(self.wrong)]
        is_common = thresholds.TELLING * errors.size > sampled(self.wrong).size
        return is_common and bool(np.median(errors) * thresholds.CLEARLY > thresholds.GROSS)

    def further_than(self, limit: float) -> Array:
        is_same = (self.actual == self.expected) | (np.isnan(self.actual) & np.isnan(self.expected))
        return np.asarray(~(self.local_error <= limit) & ~is_same)

    @cached_property
    def sample(self) -> tuple[Array, Array]:
        """Finite pairs from all over the box: enough to fit a few parameters."""
        actual, expected = sampled(self.actual), sampled(self.expected)
        finite = np.isfinite(actual) & np.isfinite(expected)
        return actual[finite], expected[finite]

    @cached_property
    def operands(self) -> dict[str, View]:
        """What the replay reads, weights too, or else the operator's dumped inputs."""
        if self.own and (program := self.own.replay.found()).nodes:
            given = program.inputs()
            named = [(x, given[x].actual) for x in outside_values(program.nodes) if x in given]
        else:
            named = [
                (Message("variant.operand", slot=n), x.actual) for n, x in enumerate(self.inputs)
            ]
        return {k: x for k, x in named[:_MOST_OPERANDS] if x.tensor.dtype.kind != "complex"}

    @cached_property
    def spread(self) -> dict[str, Array]:
        """The operands that have a value for each element, or for each channel, in this box."""
        found, shape = {}, self.view.shape
        for name, view in self.operands.items() if shape else ():
            ends = zip(view.shape[::-1], shape[::-1], strict=False)
            if len(shape) > 2 and view.shape == shape[1:2] and 1 in self.channel_axes[-1:]:
                values = boxes.read(view, self.box[1:2]).reshape(-1, *[1] * (len(shape) - 2))
            elif 0 < len(view.shape) <= len(shape) and all(n in (1, m) for n, m in ends):
                values = boxes.read(view, broadcast_box(view.shape, self.box))
            else:
                continue
            found[name] = np.broadcast_to(values.astype(self.actual.dtype), self.actual.shape)
        return found

    def part(self, cut: Callable[[Shape, Sequence[int]], Box]) -> Probe:
        """The probe of a smaller box, which `cut` makes around the worst element."""
        worst = np.unravel_index(self.local_error.argmax(), self.actual.shape)
        inner = cut(self.actual.shape, list(map(int, worst)))
        if boxes.extents(inner) == self.actual.shape:
            return self
        starts = boxes.origin(self.box)
        box = tuple(slice(n + x.start, n + x.stop) for n, x in zip(starts, inner, strict=True))
        return replace(self, box=box, actual=self.actual[inner], expected=self.expected[inner])

    def is_near(self, ours: Array, theirs: Array) -> bool:
        """A cheap first test of a guess, on a few values."""
        left = np.linalg.norm((ours - theirs).astype(np.float64))
        return bool(left <= self.allowed(theirs) < math.inf)

    def allowed(self, values: Array) -> float:
        """The norm of the error that noise may leave in these values."""
        return self.noise.error * float(np.linalg.norm(values.astype(np.float64)))

    def within(self, margin: Array | float) -> Array:
        """The expected values, each moved towards the device's by at most `margin`."""
        # Unlike `clip`, these let no NaN through, which the guess would then seem to explain.
        return np.asarray(
            self.expected + np.fmin(np.fmax(self.actual - self.expected, -margin), margin)
        )

    def setting_aside(self, where: Array) -> Array:
        """The prediction that the device is right, except there."""
        return np.where(where, self.actual, self.expected)

    def first(self, marked: Array) -> Array:
        """The first marked element's index in the whole tensor."""
        return np.add(np.unravel_index(marked.argmax(), marked.shape), boxes.origin(self.box))

    def aligned(self, view: View | None) -> Array | None:
        """The same box of another tensor, if it has this one's shape."""
        if view is None or view.shape != self.view.shape or view.tensor.dtype.kind == "complex":
            return None
        return (
            boxes.read(view, self.box if view.shape else ())
            .astype(self.actual.dtype)
            .reshape(self.actual.shape)
        )


Question = Callable[[Probe], Iterator[Guess]]


def sampled(values: Array) -> Array:
    return np.asarray(values.flat[:: values.size // _SAMPLE | 1])


def with_kept_axes(shape: Shape, source: Shape) -> Shape | None:
    """A result's shape in the rank of its source, with a 1 for each axis that was reduced."""
    if len(shape) == len(source):
        return shape
    rest = [extent for extent in shape if extent > 1]
    kept = tuple(rest.pop(0) if rest[:1] == [extent] else 1 for extent in source)
    return None if rest else kept


def some(values: Array) -> str:
    return ", ".join(f"{x:.4g}" for x in values[:4]) + ", ..." * (len(values) > 4)


def tiling(recipe: Recipe, shape: Shape) -> Recipe | None:
    """How a box of this shape is stored, unless that is in logical order."""
    if recipe.is_plain or recipe.fold:
        return None
    dims = covering_dims(recipe.dims, shape)
    return Recipe(shape, tuple(dim.extent for dim in dims), dims)
