"""A tensor's error, in the four ways in which faults show."""

from __future__ import annotations

from operator import truediv
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.compact import make
from opdiff.core.stats import Stats
from opdiff.diagnosis.tolerance.one_tensor import slice_error
from opdiff.metrics.slots import FAINT

UNBOUNDED = 1e30  # stands for NaN, inf or a zero reference; unlike inf, it can be divided by itself
NEGLIGIBLE = 1e-30


class Levels(NamedTuple):
    error: float
    bias: float
    peak: float
    slice: float

    @staticmethod
    def of(stats: Stats, faint: float = 0.0) -> Levels:
        """The levels of a measured tensor. A slice's error below `faint` does not count."""
        if not stats.differing:
            return NO_ERROR
        reference, error = stats.reference, stats.relative_error
        size = reference.rms
        if stats.nonfinite_mismatches or error is None or not size:
            return Levels(UNBOUNDED, UNBOUNDED, UNBOUNDED, UNBOUNDED)
        offset = abs(stats.actual.mean - reference.mean) / size
        bias = max(abs((stats.gain or 0.0) - 1), offset)
        part = slice_error(stats.worst_dense_slice, max(faint, FAINT * min(size, 1)))
        whole = make(Levels, (min(error, UNBOUNDED), bias, stats.peak_error, part))
        return whole.joined(Levels.of(stats.unmasked)) if stats.unmasked else whole

    def joined(self, other: Levels) -> Levels:
        return make(Levels, map(max, self, other))

    def times(self, factor: float) -> Levels:
        return make(Levels, [factor * level + NEGLIGIBLE for level in self])

    def over(self, other: Levels) -> float:
        """The largest ratio of a level to the same level of `other`, which must not be 0."""
        return float(max(map(truediv, self, other)))


NO_ERROR = Levels(0.0, 0.0, 0.0, 0.0)


def own_allowance(floor: float) -> Levels:
    """What rounding alone may leave in a tensor, from its relative `floor`."""
    error = thresholds.FLOORS * floor
    peak = thresholds.by_chance(1) * error
    part = max(thresholds.PART * peak, thresholds.GROSS / thresholds.PART)
    return Levels(error, thresholds.NOISE_BIAS * error, peak, part)


def capped(error: float) -> float:
    """An error as sentences and sums take it. Past this, its size says nothing more."""
    return min(error, 1e3)


def bounded(error: float | None) -> float | None:
    """An error as results show it."""
    return None if error is None or not error < UNBOUNDED else float(error)
