"""The unit of measuring: one tensor, in all the places where it was dumped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opdiff.core.errors import OpdiffError
from opdiff.core.stats import Stats
from opdiff.core.tensor import keeping_fetched
from opdiff.core.view import View
from opdiff.metrics.copies import Copies
from opdiff.metrics.measure import measure, same_values
from opdiff.metrics.passes import RunAll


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
        with keeping_fetched():  # each pass opens its tensors again
            return self._outcomes(run_all)

    def _outcomes(self, run_all: RunAll | None) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for made, *copies in self.forms:
            held = Copies(made.actual.tensor, [x.actual.tensor for x in copies])
            is_known = bool(outcomes) and _is_relaid(self.forms[0][0], made, run_all, held)
            outcomes.append(known := outcomes[0] if is_known else _measured(made, run_all, held))
            for copy, is_copy in zip(copies, held.are_same(run_all), strict=True):
                is_known = bool(is_copy) and _same_reference(made, copy)
                stats, damage, _ = known if is_known else _measured(copy, run_all)
                outcomes.append(Outcome(stats, damage, is_copy))
        return outcomes


def run_batch(jobs: Sequence[Job]) -> list[list[Outcome]]:
    return [job.run() for job in jobs]


def _measured(pair: Pair, run_all: RunAll | None, copies: Copies | None = None) -> Outcome:
    if pair.reference is None:
        return Outcome()
    try:
        return Outcome(measure(pair.actual, pair.reference, run_all, copies))
    except OpdiffError as error:
        return Outcome(damage=error.message)


def _is_relaid(first: Pair, later: Pair, run_all: RunAll | None, copies: Copies) -> bool:
    ours, theirs = first.actual.tensor, later.actual.tensor
    if not first.reference or (first.reference, ours.dtype) != (later.reference, theirs.dtype):
        return False
    try:
        return same_values(later.actual, first.actual, run_all, copies)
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
    return ours.tensor == theirs.tensor or all(Copies(ours.tensor, [theirs.tensor]).are_same())
