"""Ranks that should hold one gradient, and do not. Drift has no part in that."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from opdiff.core import thresholds
from opdiff.core.messages import Message, sentences
from opdiff.diagnosis.drift.distances import LogPair
from opdiff.diagnosis.drift.lookout import StepFault

UNREDUCED = "no_reduction"


def unlike_replicas(pairs: Mapping[int, LogPair]) -> dict[int, StepFault]:
    """By rank. Each is set beside the first, and the one further from the reference is named."""
    first, *others = pairs
    found: dict[int, StepFault] = {}
    for other in others:
        if parted := _first_parting(pairs[first], pairs[other], (first, other)):
            found[parted[0]] = min(parted[1], found.get(parted[0], parted[1]), key=lambda x: x.step)
    return found


def _first_parting(
    one: LogPair, other: LogPair, ranks: tuple[int, int]
) -> tuple[int, StepFault] | None:
    """The reference tells which gradients are shared: there the ranks' sizes are always equal."""
    steps = one.shared_steps & other.shared_steps
    ours, theirs = (LogPair(x, y, steps) for x, y in zip(one.paths, other.paths, strict=True))
    # Either may have a quantity that the other lacks.
    places = np.array([theirs.places.get(x, -1) for x in ours.quantities], int)
    may_be_shared = ours.are("gradient") & (places >= 0)
    if not may_be_shared.any():
        return None
    for own, due in zip(ours, theirs, strict=True):
        sizes = due.figures[:, places]
        may_be_shared &= ~(np.abs(due.shift[places]) > 0)  # two shards can be equal by chance
        if not may_be_shared.any():
            break
        is_shared = may_be_shared & (sizes[0] == sizes[1]) & (sizes[0] > 0)
        shifts = np.where(is_shared, np.nan_to_num(np.abs(own.shift)), 0)
        if shifts.max() > thresholds.LEAST_SHIFT:
            shows = shifts > 0
            said = sentences(
                Message("drift.unlike_ranks", one=ranks[0], other=ranks[1], error=shifts.max()),
                Message("training.in_weights", count=shows.sum(), total=is_shared.sum()),
            )
            further = np.abs(own.figures[:, shows] / sizes[:, shows] - 1).sum(1).argmax()
            quantity = ours.first_of(shows, shows)[1]
            return ranks[further], StepFault(own.step, quantity, UNREDUCED, said, shifts.max())
    return None
