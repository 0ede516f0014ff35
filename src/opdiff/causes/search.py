"""Testing the guesses of some questions, and keeping the one that leaves the least error."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from opdiff.causes.probe import Guess, Probe, Question
from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.metrics.measure import measure_arrays
from opdiff.replay.protocol import Declined

REGIONS = ("tail", "range", "channel", "spikes")  # they say where, not why


class Explanation(NamedTuple):
    cause: str
    evidence: str
    left: float = 0.0
    node: str | None = None
    is_fitted: bool = False  # freely, so that it bears out no accusation
    is_final: bool = True


def explain(probe: Probe, questions: Sequence[Question]) -> Explanation | None:
    """The simpler questions come first. A later guess wins only if it leaves clearly less."""
    best: Explanation | None = None
    before = Levels.of(measure_arrays(probe.actual, probe.expected))
    least = probe.view.tensor.dtype.roundoff / 2
    if probe.own and probe.own.floor < probe.noise.error:
        least = max(least, probe.own.floor)
    for question in questions:
        is_replayed = False
        for guess in _guesses(question, probe):
            if best and guess.cause in REGIONS and best.cause not in REGIONS:
                continue  # to restore a part removes its rounding too, but a reason says more
            left = guess.left if guess.predicted is None else _left(guess, probe, before)
            if left is not None and (best is None or left < thresholds.BETTER * best.left):
                evidence = Message("evidence.leaves", undoing=guess.undoing, error=left)
                best = Explanation(guess.cause, evidence, left, guess.node, is_final=guess.is_final)
                is_replayed = guess.predicted is None or guess.cause == "constant"
        # A replay leaves the weights' rounding, which a fit of many numbers can absorb. And nothing
        # can leave clearly less than rounding does.
        if best and (is_replayed or best.left <= least):
            break
    return best


def _guesses(question: Question, probe: Probe) -> Iterator[Guess]:
    """A replay that one question cannot make does not stop the others."""
    with suppress(Declined):
        yield from question(probe)


def _left(guess: Guess, probe: Probe, before: Levels) -> float | None:
    """The error that remains, if that is only noise and the guess has removed the rest."""
    predicted = np.asarray(guess.predicted, probe.actual.dtype)
    # Noise is relative to the whole, so what rightly overflowed still counts in its size.
    hit = np.isinf(predicted) & (predicted == probe.actual)
    after = Levels.of(
        measure_arrays(*(np.where(hit, probe.expected, x) for x in (probe.actual, predicted)))
    )
    if after.over(probe.noise) > min(1, thresholds.BETTER**2 * before.over(probe.noise)):
        return None
    # A lean is a claim about the error's sign, and not about its size.
    return (
        after.error if guess.cause == "biased_rounding" or _removes_most(probe, predicted) else None
    )


def _removes_most(probe: Probe, predicted: Array) -> bool:
    """Whether it accounts for most of the error, in the elements that it speaks of."""
    changed = predicted != probe.expected
    actual = probe.actual[changed].astype(np.float64)
    before, after = (np.square(actual - x[changed]).sum() for x in (probe.expected, predicted))
    return not after > thresholds.UNEXPLAINED_SHARE * before
