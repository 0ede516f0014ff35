"""The unit of measuring: one tensor, in all the places where it was dumped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from opdiff.core.errors import OpdiffError
from opdiff.core.stats import Stats
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.metrics.copies import same_bytes
from opdiff.metrics.measure import RunAll, measure, same_values

_RANGE_BYTES = 1 << 25  # of a tensor that is shared among workers


class Pair(NamedTuple):
    actual: View
    reference: View | None


class Outcome(NamedTuple):
    stats: Stats | None = None
    damage: str | None = None
    is_copy: bool | None = None  # of its producer's output; None where that cannot be told


class Job(NamedTuple):
    """Each form is an output followed by its consumers' copies.

    Forms after the first probably differ from it only in layout.
    Whatever proves to hold the same values is not measured again.
    """

    forms: Sequence[Sequence[Pair]]

    def run(self, run_all: RunAll | None = None) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for made, *copies in self.forms:
            is_known = bool(outcomes) and _is_relaid(self.forms[0][0], made, run_all)
            outcomes.append(known := outcomes[0] if is_known else _measured(made, run_all))
            same = _same_bytes(made.actual.tensor, [x.actual.tensor for x in copies], run_all)
            for copy, is_copy in zip(copies, same, strict=True):
                is_known = bool(is_copy) and _same_reference(made, copy)
                stats, damage, _ = known if is_known else _measured(copy, run_all)
                outcomes.append(Outcome(stats, damage, is_copy))
        return outcomes


def run_batch(jobs: Sequence[Job]) -> list[list[Outcome]]:
    return [job.run() for job in jobs]


def _measured(pair: Pair, run_all: RunAll | None) -> Outcome:
    if pair.reference is None:
        return Outcome()
    try:
        return Outcome(measure(pair.actual, pair.reference, run_all))
    except OpdiffError as error:
        return Outcome(damage=error.message)


def _is_relaid(first: Pair, later: Pair, run_all: RunAll | None) -> bool:
    ours, theirs = first.actual.tensor, later.actual.tensor
    if not first.reference or (first.reference, ours.dtype) != (later.reference, theirs.dtype):
        return False
    try:
        return same_values(first.actual, later.actual, run_all)
    except OpdiffError:  # measuring each on its own will tell which is damaged
        return False


def _same_reference(made: Pair, copy: Pair) -> bool:
    ours, theirs = made.reference, copy.reference
    if ours is None or theirs is None or made.actual.recipe != copy.actual.recipe:
        return False
    if ours is theirs:
        return True
    if ours.recipe != theirs.recipe:
        return False
    return ours.tensor == theirs.tensor or bool(_same_bytes(ours.tensor, [theirs.tensor])[0])


def _same_bytes(
    original: Tensor, candidates: list[Tensor], run_all: RunAll | None = None
) -> list[bool | None]:
    """None for a candidate that is stored otherwise, or if a file is damaged."""
    storage = _storage(original)
    alike = [tensor for tensor in candidates if _storage(tensor) == storage]
    try:
        same = iter(_in_ranges(original, alike, run_all) if alike else ())
    except OpdiffError:
        return [None] * len(candidates)
    return [next(same) if _storage(tensor) == storage else None for tensor in candidates]


def _in_ranges(original: Tensor, copies: list[Tensor], run_all: RunAll | None) -> list[bool]:
    if run_all is None or any(tensor.fetch for tensor in (original, *copies)):
        return same_bytes(original, copies)
    starts = range(0, original.nbytes, _RANGE_BYTES)
    parts = run_all([partial(same_bytes, original, copies, x, _RANGE_BYTES) for x in starts])
    return list(map(all, zip(*parts, strict=True)))


def _storage(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, math.prod(tensor.shape), tensor.big_endian, tensor.fortran
