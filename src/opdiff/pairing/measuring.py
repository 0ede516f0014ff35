"""A plan's rows to their statistics: cut into jobs, batched, and run on the workers."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from math import prod

import numpy as np

from opdiff.core.graph import Port
from opdiff.engine import forks
from opdiff.engine.workers import Progress, Workers
from opdiff.metrics import native, walks
from opdiff.metrics.jobs import Job, Outcome, Pair, run_batch
from opdiff.metrics.measure import RANGE_SLABS
from opdiff.pairing.plan import Row

_SHARED = 3 * RANGE_SLABS * walks.SLAB  # elements from which all workers share one tensor
_BATCH = 1 << 20
_WORTH_FORKING = 8  # batches of tiny jobs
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
    """Which rows each job measures. There may be a million, so each is made only when it is run."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self._heads = rows, _heads(rows)
        heads = np.array(self._heads, np.int64)
        leaders = np.array(_leaders(rows, self._heads), np.int64)[heads]
        numbers = np.flatnonzero(heads >= 0)
        keys = numbers != heads[numbers], heads[numbers], leaders[numbers]
        order = numbers[np.lexsort(keys)]
        starts = np.flatnonzero(order == leaders[order])
        self._order = array("q", order.tobytes())
        self._starts = array("q", [*starts.tolist(), len(order)])
        views = (rows[self._order[start]].actual for start in self._starts[:-1])
        self.costs = array("q", (prod(view.recipe.shape) + _JOB_COST for view in views if view))

    def row_numbers(self, number: int) -> Sequence[int]:
        return self._order[self._starts[number] : self._starts[number + 1]]

    def __getitem__(self, number: int) -> Job:
        forms = groupby(self.row_numbers(number), self._heads.__getitem__)
        return Job([[_pair(self._rows[i]) for i in form] for _, form in forms])

    def run(self, batch: Sequence[int]) -> _Found:
        return run_batch([self[number] for number in batch])


def _pair(row: Row) -> Pair:
    assert row.actual is not None
    return Pair(row.actual, None if row.skip else row.reference)


def _heads(rows: Sequence[Row]) -> Sequence[int]:
    """For each row, the first that holds its output, the producer's if any; -1 if it is idle."""
    first: dict[Port, int] = {}
    for i, row in enumerate(rows):
        if row.actual and row.port and (row.direction == "output" or row.port not in first):
            first[row.port] = i
    heads = array("q", [-1]) * len(rows)
    for i, row in enumerate(rows):
        if row.actual:
            head = first[row.port] if row.port else i
            if head != i or not row.skip:
                heads[i] = heads[head] = head
    return heads


def _leaders(rows: Sequence[Row], heads: Sequence[int]) -> Sequence[int]:
    """Outputs that answer to one reference in one dtype are probably a TransData's two sides."""
    first: dict[object, int] = {}
    leaders = array("q", heads)
    for i, row in enumerate(rows):
        if heads[i] == i and row.actual and row.reference and not row.skip:
            theirs, recipe = row.reference
            key = (theirs.path, theirs.offset, theirs.fetch, recipe, row.actual.tensor.dtype)
            leaders[i] = first.setdefault(key, i)
    return leaders


def _run(jobs: _Jobs, workers: Workers) -> Iterator[tuple[Sequence[int], _Found]]:
    costs = jobs.costs
    # Largest first, so that no worker is left with a long job at the end.
    order = array("q", np.argsort(-np.array(costs, np.int64), kind="stable").tobytes())
    # Tiny jobs are nearly all Python, so threads would only fight over the GIL.
    least = 0 if workers.is_remote else 2 * _JOB_COST
    usual = sum(cost >= least for cost in costs)
    shared = min(sum(cost > _SHARED for cost in costs), usual)
    tiny = _batched(order[usual:], costs, 8 * _BATCH)
    tasks: list[Callable[[], _Found]] = [partial(jobs.run, batch) for batch in tiny]
    may_fork = len(tiny) > _WORTH_FORKING and workers.size > 1 and forks.can_fork()
    found = forks.run_forked(tasks, workers.size) if may_fork else Workers().run(tasks)
    yield from zip(tiny, found, strict=True)
    for number in order[:shared]:
        yield [number], [jobs[number].run(workers.run)]
    batches = _batched(order[shared:usual], costs, _BATCH * (16 if workers.is_remote else 1))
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
