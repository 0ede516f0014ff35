"""How much of a PyTorch step's work was done by operators that could not be checked."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opdiff.core.optypes import Trait

_COMMUNICATION = ("c10d.", "_c10d_functional.")


class StepWork(NamedTuple):
    """Two measures, as matrix products do most of the arithmetic on few of the values."""

    values: float = 0.0  # read and written
    products: float = 0.0  # of pairs of numbers, in a matrix product

    def times(self, calls: int) -> StepWork:
        return StepWork(self.values * calls, self.products * calls)


def work_of(kind: str, traits: Trait, sizes: Sequence[int]) -> StepWork:
    """One call's work, from the sizes of its tensors. Random numbers and messages are none."""
    if traits & Trait.MATRIX:
        # Exact for two factors and their product, and an estimate for the others.
        return StepWork(sum(sizes), math.sqrt(math.prod(sorted(sizes)[-3:])))
    is_idle = traits & Trait.RANDOM or kind.startswith(_COMMUNICATION)
    return StepWork() if is_idle else StepWork(sum(sizes))


def share_of(part: Iterable[StepWork], whole: Iterable[StepWork]) -> float:
    """By the measure that makes it the larger."""
    ours, total = ([*map(sum, zip(StepWork(), *x, strict=True))] for x in (part, whole))
    return max(x / (y or 1) for x, y in zip(ours, total, strict=True))
