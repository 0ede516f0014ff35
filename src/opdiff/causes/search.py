"""Trying every hypothesis, and keeping the one that leaves the least error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opdiff.causes import formulas, nonfinite, rearranged, regions, semantics, values
from opdiff.causes.probe import Guess, Hypothesis, Probe
from opdiff.core import thresholds
from opdiff.core.messages import Message
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.metrics.measure import measure_arrays

# The more specific come first. A later one wins only if it leaves clearly less error.
# A new cause is a function here and a row in `remedies.CAUSES`.
HYPOTHESES: tuple[Hypothesis, ...] = (
    rearranged.other_dtype,
    values.overflow,
    values.underflow,
    rearranged.channel_order,
    rearranged.transposed,
    rearranged.unconverted,
    rearranged.row_stride,
    values.clipping,
    values.one_sided,
    values.affine,
    semantics.other_meaning,
    formulas.overflowing_exp,
    formulas.one_pass_variance,
    semantics.other_sampling,
    nonfinite.first_nan,
    regions.region,
    values.coarse_step,
    values.affine_per_channel,
)


class Explanation(NamedTuple):
    cause: str
    evidence: str
    left: float = 0.0
    node: str | None = None


def explain(probe: Probe, hypotheses: Sequence[Hypothesis] = HYPOTHESES) -> Explanation | None:
    best: Explanation | None = None
    before = Levels.of(measure_arrays(probe.actual, probe.expected))
    for hypothesis in hypotheses:
        earlier = best
        for guess in hypothesis(probe):
            found = _tested(guess, probe, before)
            # Restoring a region also removes its rounding, so it must win twice over.
            needed = thresholds.BETTER ** (2 if guess.cause in regions.CAUSES else 1)
            if found and (best is None or found.left < needed * best.left):
                best = found
        if best and best is not earlier and hypothesis is semantics.other_meaning:
            break  # a replay leaves the weights' rounding, which a fit of many numbers can absorb
        if best and best.left <= probe.view.tensor.dtype.roundoff / 2:
            break  # storing the result costs this much, so nothing can do better
    return best


def _tested(guess: Guess, probe: Probe, before: Levels) -> Explanation | None:
    left = guess.left
    if guess.predicted is not None:
        predicted = np.asarray(guess.predicted, probe.actual.dtype)
        # Noise is relative to the whole, so what rightly overflowed still counts in its size.
        hit = np.isinf(predicted) & (predicted == probe.actual)
        sides = (np.where(hit, probe.expected, x) for x in (probe.actual, predicted))
        after = Levels.of(measure_arrays(*sides))
        if after.over(probe.noise) > min(1, thresholds.BETTER**2 * before.over(probe.noise)):
            return None
        left = after.error
    evidence = Message("evidence.leaves", undoing=guess.undoing, error=left)
    return Explanation(guess.cause, evidence, left, guess.node)
