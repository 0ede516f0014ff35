"""Trying every hypothesis, and keeping the one that leaves the least error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opdiff.core.messages import Message
from opdiff.diagnosis.causes import rearranged, regions, semantics, values
from opdiff.diagnosis.causes.probe import Guess, Hypothesis, Probe
from opdiff.diagnosis.levels import Levels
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
    values.affine,
    semantics.other_meaning,
    semantics.larger_epsilon,
    values.first_nan,
    regions.region,
    values.coarse_step,
    values.affine_per_channel,
)
_CLEARLY_LESS = 0.75
_FAR_LESS = 0.5  # for a region, as restoring it also removes its rounding


class Explanation(NamedTuple):
    cause: str
    evidence: str
    left: float


def explain(probe: Probe, hypotheses: Sequence[Hypothesis] = HYPOTHESES) -> Explanation | None:
    best = None
    before = Levels.of(measure_arrays(probe.actual, probe.expected))
    for hypothesis in hypotheses:
        for guess in hypothesis(probe):
            found = _tested(guess, probe, before)
            needed = _FAR_LESS if guess.cause in regions.CAUSES else _CLEARLY_LESS
            if found and (best is None or found.left < needed * best.left):
                best = found
        if best and best.left <= probe.view.tensor.dtype.roundoff / 2:
            break  # storing the result costs this much, so nothing can do better
    return best


def _tested(guess: Guess, probe: Probe, before: Levels) -> Explanation | None:
    stats = measure_arrays(probe.actual, np.asarray(guess.predicted, probe.actual.dtype))
    after = Levels.of(stats)
    if after.over(probe.noise) > 1 or after.over(probe.noise) > before.over(probe.noise) / 2:
        return None
    evidence = Message("evidence.leaves", undoing=guess.undoing, error=after.error)
    return Explanation(guess.cause, evidence, after.error)
