"""A plan's rows to their statistics: cut into jobs, batched, and run on the workers."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.graph import Port
from opdiff.engine.workers import Progress, Workers
from opdiff.metrics import native, walks
from opdiff.metrics.jobs import Job, Outcome, Pair, run_batch
from opdiff.metrics.measure import RANGE_SLABS
from opdiff.pairing.plan import Row

_SHARED = 3 * RANGE_SLABS * walks.SLAB  # elements from which all workers share one tensor
_BATCH = 1 << 20
_WORTH_A_PROCESS = 4  # batches of tiny jobs
_FEW = 64  # tiny jobs, which may as well run beside the others
_JOB_COST = 1 << 15  # a job's fixed cost, in elements

_Found = list[list[Outcome]]  # for each job of a batch


def measure_rows(
    rows: Sequence[Row], workers: Workers, progress: Progress | None = None
) -> list[Outcome]:
    jobs, outcomes = _Jobs(rows), [Outcome()] * len(rows)
    if jobs.costs and not workers.is_remote:
        native.kernel("float32")  # once for all children; and no failure passes as a damaged file
    done, total = 0, sum(jobs.costs)
    for batch, results in _run(jobs, workers):
        for number, found in zip(batch, results, strict=True):
            for i, outcome in zip(jobs.row_numbers(number), found, strict=True):
                outcomes[i] = outcome
            done += jobs.costs[number]
        if progress:
            progress(done, total)
    return outcomes


class _Jobs:
    """Which rows each job measures. To save memory, a job is made only when it is run."""

    def __init__(self, rows: Sequence[Row]) -> None:
        found = _survey(rows)
        forms, heads, kin = (np.array(x, np.int64) for x in (found.forms, found.heads, found.kin))
        numbers = np.flatnonzero(forms >= 0)
        is_lone = np.bincount(forms[numbers], minlength=len(heads)) == 1
        numbers = numbers[~(is_lone & np.array(found.is_skipped, bool))[forms[numbers]]]
        own = forms[numbers]
        order = numbers[np.lexsort((numbers != heads[own], own, kin[own]))]
        starts = np.flatnonzero(np.diff(kin[forms[order]], prepend=-1))
        self._rows, self._forms, self._order = rows, found.forms, _compact(order)
        self._starts = _compact(np.append(starts, len(order)))
        self.costs = _compact(np.array(found.sizes, np.int64)[forms[order[starts]]] + _JOB_COST)

    def row_numbers(self, number: int) -> Sequence[int]:
        return self._order[self._starts[number] : self._starts[number + 1]]

    def __getitem__(self, number: int) -> Job:
        forms = groupby(self.row_numbers(number), self._forms.__getitem__)
        return Job([[_pair(self._rows[i]) for i in form] for _, form in forms])

    def run(self, batch: Sequence[int]) -> _Found:
        return run_batch([self[number] for number in batch])


def _pair(row: Row) -> Pair:
    assert row.actual is not None
    return Pair(row.actual, None if row.skip else row.reference)


class _Survey(NamedTuple):
    """A form is one output with its consumers' copies. Its head is the producer's row, if any."""

    forms: array[int]  # of each row; -1 for one that holds no tensor
    heads: array[int]  # this and the rest, of each form
    sizes: array[int]
    is_skipped: array[int]
    kin: array[int]  # the first form that probably differs from it only in layout


def _survey(rows: Sequence[Row]) -> _Survey:
    found = _Survey(array("q", [-1]) * len(rows), *(array("q") for _ in range(4)))
    forms: dict[Port | int, int] = {}
    by_reference: dict[int, int] = {}
    for i, row in enumerate(rows):
        if not row.actual:
            continue
        form = kin = found.forms[i] = forms.setdefault(row.port or i, len(forms))
        if form < len(found.heads) and row.direction != "output":
            continue
        if row.reference and not row.skip:  # as on a TransData's two sides
            theirs, shape = row.reference.tensor, row.reference.recipe.shape
            key = (theirs.path, theirs.offset, theirs.fetch, shape, row.actual.tensor.dtype.name)
            kin = by_reference.setdefault(hash(key), form)
        facts = (i, prod(row.actual.recipe.shape), bool(row.skip), kin)
        for column, fact in zip(found[1:], facts, strict=True):
            if form < len(column):
                column[form] = fact
            else:
                column.append(fact)
    return found


def _compact(numbers: Array) -> array[int]:
    return array("q", numbers.astype(np.int64).tobytes())


def _run(jobs: _Jobs, workers: Workers) -> Iterator[tuple[Sequence[int], _Found]]:
    costs = np.array(jobs.costs, np.int64)
    # Largest first, so that no worker is left with a long job at the end.
    order = np.argsort(-costs, kind="stable")
    is_shared = costs[order] > _SHARED
    # Tiny jobs are nearly all Python, so threads would only fight over the GIL.
    is_tiny = ~is_shared & (costs[order] < (0 if workers.is_remote else 2 * _JOB_COST))
    is_tiny &= is_tiny.sum() > _FEW
    tiny = _batched(_compact(order[is_tiny]), jobs.costs, 8 * _BATCH)
    tasks: list[Callable[[], _Found]] = [partial(jobs.run, batch) for batch in tiny]
    yield from zip(tiny, workers.run_in_python(tasks, _WORTH_A_PROCESS), strict=True)
    for number in order[is_shared].tolist():
        yield [number], [jobs[number].run(workers.run)]
    usual = _compact(order[~(is_shared | is_tiny)])
    batches = _batched(usual, jobs.costs, _BATCH * (16 if workers.is_remote else 1))
    made = (partial(run_batch, [jobs[number] for number in batch]) for batch in batches)
    yield from zip(batches, workers.run(made), strict=True)


def _batched(numbers: Sequence[int], costs: Sequence[int], size: int) -> list[Sequence[int]]:
    starts, room = [], 0
    for place, number in enumerate(numbers):
        if room <= 0:
            starts.append(place)
            room = size
        room -= costs[number]
    return [numbers[start:end] for start, end in pairwise([*starts, len(numbers)])]
