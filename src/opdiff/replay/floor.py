"""The one rule for blame: own error against a measured floor.

Each element has a floor of its own, so that large values drown nothing. The error is counted in
those floors: as a whole, as a bias, in the worst slice and in the worst element.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.optypes import Trait
from opdiff.core.thresholds import MAGNIFIED, by_chance
from opdiff.metrics.measure import MASK_LEVEL
from opdiff.replay.rounding import SOFTMAX, Rounding, nearest, typical_rounding

# More draws are spent only while the operator still looks wrong, until each element has enough
# of them to tell. They measure the floor better, and move no limit.
FEW_DRAWS, _MOST_DRAWS = 4, 16
_PLAINLY_WRONG = 4 * thresholds.FLOORS  # which no further draw would explain
_LEAST_FLOOR = 1e-15  # so that an exact result's floor can be divided by
_NEAR_INT32_LIMIT = 1 << 30
_DECIDES = Trait.CHOOSES | Trait.CONVERTS
_Whole = tuple[float, float, float, float]
_POOLED = 1 << 14  # elements, from all over, that give the figures of the whole


class Arithmetic(NamedTuple):
    """What is known of how the device computed one result."""

    step: float  # the largest relative error of one rounding
    size: float | None = None  # the whole result's rms, where a part is replayed
    largest: float = math.inf  # of the result's dtype
    flushed: float = 0.0  # values below this may become zero
    least: float = 0.0  # an absolute floor, such as half of a quantisation step
    is_biased: bool = False  # the kernel may err one way by a rounding
    holds_mask: bool = False  # hugely negative values mean only "not this one"
    # Its inputs are already wrong, which can drive a sound operator out of its range.
    has_wrong_inputs: bool = False
    has_wild_inputs: bool = False  # NaN or inf, which sound kernels treat in many ways
    has_leaning_peers: bool = False  # the other operators of its type err to one side
    unseen: float = 0.0  # each element's relative floor, for rounding that no draw reaches
    depth: int = 1  # matrix products in a row, where a gap is replayed


class Weight(NamedTuple):
    """Own error beside its floor, in one part of a result."""

    floors: float  # by the test that shows it most; above FLOORS, the operator is wrong
    overall: float  # the same, by the tests of the whole alone
    error: float  # sums of squares, so that parts add up
    floor: float
    size: float
    judged: int  # elements that could be judged
    worst: tuple[int, ...]
    has_tie: bool = False
    leaning: tuple[float, float] = (0.0, 0.0)  # the error's offset and gain, in floors
    loose: int = 0  # elements that ties let hold a wide range of values

    @property
    def is_wrong(self) -> bool:
        return self.floors > thresholds.FLOORS


def weigh(
    actual: Array,
    expected: Array,
    again: Callable[[Rounding], Array | None],
    traits: Trait,
    arithmetic: Arithmetic,
) -> Weight:
    """Measures the error of `actual` in floors, drawing rounding errors while it looks wrong.

    `again` computes `expected` with one draw, or gives None if it cannot.
    """
    scales = _Scales(actual, expected, traits, arithmetic)
    weight, is_paired = scales.weight(), bool(traits & _DECIDES)
    if traits & Trait.MOVES and not is_paired:
        return weight
    drawn = 0
    for wanted in (1, FEW_DRAWS, _MOST_DRAWS):
        is_plain = drawn > 1 and weight.floors > _PLAINLY_WRONG
        if not weight.is_wrong or (is_plain and scales.tied is None):
            break
        for draw in range(drawn, wanted):
            numbers = (2 * draw, 2 * draw + 1) if is_paired else (draw,)
            results = [again(Rounding(arithmetic.step, n, is_paired)) for n in numbers]
            scales.add([x for x in results if x is not None])
        drawn, weight = wanted, scales.weight()
    return weight


class _Scales:
    """Each element's error and floor, as the draws so far show them.

    Values are kept in units of the result's size, up to 1, so that their squares fit.
    """

    def __init__(self, actual: Array, expected: Array, traits: Trait, known: Arithmetic) -> None:
        self.is_float, self.step = expected.dtype.kind == "f", known.step
        self.typical = typical_rounding(known.step)
        wide = np.promote_types(expected.dtype, np.float32)
        if expected.dtype.kind == "i" and expected.itemsize >= 4:
            actual = np.where(_is_undefined(expected, known), expected, actual)
        actual, expected = (np.atleast_1d(x).astype(wide, copy=False) for x in (actual, expected))
        if known.flushed:
            # Leaving out ReLU's zeros makes the mask sparse, and the choice several times faster.
            is_lost = (actual == 0) & (expected != 0) & (np.abs(expected) < known.flushed)
            actual = np.where(is_lost, expected, actual) if is_lost.any() else actual
        self.exact, self.actual = expected, actual
        self.dropped, self.broken = _set_aside(actual, expected, traits, known)
        if self.dropped is not None:
            actual, expected = (np.where(self.dropped, 0, x) for x in (actual, expected))
        size = known.size or math.sqrt(_dot(expected, expected) / expected.size)
        self.size, self.unit = size, min(size, 1.0) or 1.0
        self.error, self.expected = (actual - expected) / self.unit, expected / self.unit
        # No device computes such a function with fewer digits than float16 has.
        is_near_one = bool(traits & Trait.NEAR_ONE)
        near_one = typical_rounding(min(known.step, FLOAT16.roundoff)) * is_near_one
        relative = max(self.typical, known.unseen)
        absolute = max(relative * (size > 0), near_one / self.unit) * self.is_float
        self.least = max(absolute, known.least / self.unit, _LEAST_FLOOR)
        self.stored = np.square(self.expected * (relative * self.is_float))
        self.is_biased = known.is_biased or bool(traits & Trait.APPROXIMATED)
        stride = actual.size // _POOLED + 1
        while math.gcd(stride, actual.size) > 1:  # or it would meet only some columns
            stride += 1
        self.stride, self.depth = stride, known.depth
        is_pooled = known.has_leaning_peers
        self.one_sided = thresholds.POOLED_FLOORS if is_pooled else thresholds.ONE_SIDED_FLOORS
        self.squares: Array | float = 0.0
        self.draws = 0
        self.biases: list[list[float]] = []
        self.is_softmax = traits & (SOFTMAX | _DECIDES) == SOFTMAX
        self.tied: Array | None = None
        self.low = self.high = self.exact
        self.floor = self._floor()

    def add(self, results: list[Array]) -> None:
        """Takes in one draw, or two opposite ones. Where those are no mirror images, it chose."""
        results = [np.atleast_1d(x).astype(self.exact.dtype, copy=False) for x in results]
        moves = [(x - self.exact) / (MAGNIFIED * self.unit) for x in results]
        if not moves:
            return
        noise, is_lost = moves[0], ~np.isfinite(moves[0])
        if len(moves) == 2:
            larger = np.maximum(*map(np.abs, moves))
            jumped = np.abs(noise + moves[1]) > thresholds.TIE_ASYMMETRY * larger
            self._tie(jumped, results)
            is_lost |= jumped
        elif self.is_softmax:  # of huge scores, it as good as chooses, in the whole row
            largest = np.abs(self.expected).max()
            jumped = MAGNIFIED * np.abs(noise) > thresholds.SOFTMAX_JUMP * largest
            if jumped.any():
                ends = [end(results[0], -1, keepdims=True) for end in (np.min, np.max)]
                self._tie(jumped.any(-1, keepdims=True), ends)
        noise[is_lost if self.dropped is None else is_lost | self.dropped] = 0
        self.squares, self.draws = self.squares + noise * noise, self.draws + 1
        self.floor = self._floor()
        self.biases.append(self._leaning(noise, self.floor))

    def _tie(self, jumped: Array, results: list[Array]) -> None:
        """Lets the `jumped` elements hold anything that the draws gave, and anything between."""
        self.tied = jumped if self.tied is None else self.tied | jumped
        for result in results:
            self.low, self.high = np.fmin(self.low, result), np.fmax(self.high, result)

    def weight(self) -> Weight:
        error, floor, has_tie, loose = self.error, self.floor, False, 0
        if self.tied is not None:
            beyond = (self.actual - self.actual.clip(self.low, self.high)) / self.unit
            error = np.where(self.tied & (error != 0), beyond, error)
            is_excused = np.abs(self.error - error) > thresholds.FLOORS * floor
            has_tie = not self.is_softmax and bool(is_excused.any())
            loose = int((self.high - self.low > thresholds.LOOSE_RANGE * self.size).sum())
        wholes = list(self._wholes(error, floor))
        overall = max(rms / by_chance(count) for count, rms, *_ in wholes)
        ratios = error / floor
        local, worst = _local(np.square(ratios, out=ratios), self.depth)
        bias = self._bias(wholes, [])
        if bias > thresholds.FLOORS:
            # Equal values are all stored with the same error, and a function may err one way.
            stored = np.nan_to_num(nearest(self.exact, self.step) - self.exact) / self.unit
            leanings = [
                stored * (self.expected != 0),
                self.expected * (self.typical * self.is_biased),
            ]
            bias = self._bias(wholes, [self._leaning(x * self.is_float, floor) for x in leanings])
        floors = max(overall, local, bias)
        sums = [_dot(x, x) * self.unit**2 for x in (error, floor, self.expected)]
        if self.broken is not None and self.broken.any():
            floors = overall = sums[0] = math.inf
            worst = _place(self.broken)
        count = error.size - (0 if self.dropped is None else np.count_nonzero(self.dropped))
        weight = Weight(floors, overall, sums[0], sums[1], sums[2], int(count), worst, has_tie)
        return weight._replace(leaning=wholes[0][2:], loose=loose)

    def _some(self, values: Array) -> Array:
        return values.reshape(-1)[:: self.stride]

    def _floor(self) -> Array:
        least, variance = self.least, self.stored
        if self.draws:
            noise = np.asarray(self.squares / self.draws)
            # A few draws can be small by chance. Where terms cancel, the others show the usual.
            some, stored = self._some(noise), self._some(variance)
            if (usual := some[some > MAGNIFIED**2 * stored]).size:
                usual.partition(usual.size // 2)
                median = math.sqrt(usual[usual.size // 2])
                least = max(least, thresholds.LEAST_NOISE_SHARE * median)
            variance = variance + noise
        floor = np.sqrt(variance)
        return np.maximum(floor, least, out=floor)

    def _wholes(self, error: Array, floor: Array) -> Iterator[_Whole]:
        """Count, rms, offset and gain, in floors: with elements alike, then by their size."""
        error, floor, expected = map(self._some, (error, floor, self.expected))
        # Where both sides are zero, as after ReLU, there is nothing to judge.
        telling = ((expected != 0) | (error != 0)).astype(error.dtype)
        z, sign = error / floor, np.sign(expected)
        for weights in (telling, np.square(floor / floor.max()) * telling):
            total, weighted = float(weights.sum()) or 1.0, weights * z
            count = total**2 / (_dot(weights, weights) or 1)
            offset, gain = float(weighted.sum()) / total, _dot(weighted, sign) / total
            yield count, math.sqrt(_dot(weighted, z) / total), offset, gain

    def _leaning(self, error: Array, floor: Array) -> list[float]:
        return [x for _, _, *biases in self._wholes(error, floor) for x in biases]

    def _bias(self, wholes: list[_Whole], allowed: list[list[float]]) -> float:
        """The largest offset or gain, scaled so that it is wrong above FLOORS.

        A rounded constant errs one way everywhere, so what the draws show of that is allowed.
        """
        drawn = np.mean(np.square(self.biases), 0) if self.biases else np.zeros(4)
        floors = iter((drawn + np.square(allowed).sum(0)).tolist())
        least = self.one_sided / thresholds.FLOORS
        return max(
            abs(bias) / math.hypot(least, _chance_bias(count), math.sqrt(next(floors)))
            for count, _, *biases in wholes
            for bias in biases
        )


def _chance_bias(count: float) -> float:
    return thresholds.CHANCE_BIAS / math.sqrt(max(count, 1))


def _set_aside(
    actual: Array, expected: Array, traits: Trait, known: Arithmetic
) -> tuple[Array | None, Array | None]:
    """The places that hold no number to compare, and those of them that are wrong."""
    extremes = [float(f(x)) for x in (actual, expected) for f in (np.min, np.max)]
    is_masked = known.holds_mask and not extremes[2] > MASK_LEVEL
    if not is_masked and all(abs(x) < known.largest for x in extremes):
        return None, None
    is_odd = ~(np.isfinite(actual) & np.isfinite(expected))
    # Rounding can carry a value at the very end of the range to inf.
    at_end = np.isinf(actual) & (
        np.abs(expected / known.largest * np.sign(actual) - 1) < known.step
    )
    fine = (actual == expected) | (np.isnan(actual) & np.isnan(expected)) | at_end
    excused = (actual <= MASK_LEVEL) & (expected <= MASK_LEVEL) & is_masked
    is_wild = known.has_wild_inputs
    if known.has_wrong_inputs:
        # Where some sums leave the range, others leave it part way, if added in another order.
        overflows = ~excused & (np.abs(expected) >= known.largest)
        is_wild |= bool(traits & (Trait.MATRIX | Trait.SUMS) and overflows.any())
        excused |= ~(np.abs(expected) < known.largest)
    if is_wild:
        excused |= ~(np.abs(actual) < known.largest)
    return is_odd | excused, is_odd & ~fine & ~excused


def _is_undefined(integers: Array, known: Arithmetic) -> Array:
    """Where a conversion left the integers' range, so that any value may stand there.

    NumPy gives the least integer for inf. Devices have 32 bits.
    """
    is_huge = np.abs(integers.astype(np.float64)) > _NEAR_INT32_LIMIT
    return is_huge if known.has_wrong_inputs else integers == np.iinfo(integers.dtype).min


def _local(squares: Array, depth: int) -> tuple[float, tuple[int, ...]]:
    """The worst of all slices and elements, and where the worst element is."""
    worst = _place(squares)
    peak = math.sqrt(squares[worst])
    # In each layer, the device's rounding may open a ReLU that no draw opened.
    found = peak / by_chance(1) / depth
    squares[worst] /= depth**2
    for axis, extent in enumerate(squares.shape if peak > thresholds.FLOORS else ()):
        if 1 < extent < squares.size:
            others = tuple(other for other in range(squares.ndim) if other != axis)
            count = squares.size / extent
            found = max(found, math.sqrt(squares.sum(others).max() / count) / by_chance(count))
    return found, worst


def _place(values: Array) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(values.argmax(), values.shape))


def _dot(ours: Array, theirs: Array) -> float:
    total = float(np.vdot(ours, theirs))
    if math.isfinite(total):
        return total
    return float(np.nan_to_num(np.vdot(ours.astype(np.float64), theirs), nan=math.inf))
