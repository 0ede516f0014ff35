"""A plan's rows to their statistics: cut into jobs, batched, and run on the workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

from opdiff.core.graph import Port
from opdiff.engine import forks
from opdiff.engine.workers import Progress, Workers
from opdiff.metrics import walks
from opdiff.metrics.jobs import Job, Outcome, Pair, run_batch
from opdiff.metrics.measure import RANGE_SLABS
from opdiff.pairing.plan import Row

_SHARED = 3 * RANGE_SLABS * walks.SLAB  # elements from which all workers share one tensor
_BATCH = 1 << 20
_WORTH_FORKING = 8  # batches of tiny jobs
_JOB_COST = 1 << 15  # a job's fixed cost, in elements


def measure_rows(
    rows: Sequence[Row], workers: Workers, progress: Progress | None = None
) -> list[Outcome]:
    tensors = _with_other_layouts(rows, _by_port(rows))
    jobs = [Job([[_pair(rows[i]) for i in form] for form in forms]) for forms in tensors]
    costs = [job.size + _JOB_COST for job in jobs]
    outcomes = [Outcome()] * len(rows)
    done, total = 0, sum(costs)
    for batch, results in _run(jobs, costs, workers):
        for number, found in zip(batch, results, strict=True):
            for i, outcome in zip(chain(*tensors[number]), found, strict=True):
                outcomes[i] = outcome
            done += costs[number]
        if progress:
            progress(done, total)
    return outcomes


def _pair(row: Row) -> Pair:
    assert row.actual is not None
    return Pair(row.actual, None if row.skip else row.reference)


def _by_port(rows: Sequence[Row]) -> list[list[int]]:
    """The numbers of the rows that hold each output, its producer's first."""
    found: dict[Port | int, list[int]] = {}
    for i, row in enumerate(rows):
        if row.actual:
            group = found.setdefault(row.port or i, [])
            group.insert(0 if row.direction == "output" else len(group), i)
    return [group for group in found.values() if len(group) > 1 or not rows[group[0]].skip]


def _with_other_layouts(rows: Sequence[Row], forms: list[list[int]]) -> list[list[list[int]]]:
    """Outputs that answer to one reference in one dtype are probably a TransData's two sides."""
    found: dict[object, list[list[int]]] = {}
    for form in forms:
        row = rows[form[0]]
        key: object = form[0]
        if row.actual and row.reference and not row.skip:
            key = (id(row.reference.tensor), row.reference.recipe, row.actual.tensor.dtype)
        found.setdefault(key, []).append(form)
    return list(found.values())


def _run(
    jobs: list[Job], costs: list[int], workers: Workers
) -> Iterator[tuple[list[int], list[list[Outcome]]]]:
    def tasks(batches: list[list[int]]) -> list[Callable[[], list[list[Outcome]]]]:
        return [partial(run_batch, [jobs[number] for number in batch]) for batch in batches]

    # Largest first, so that no worker is left with a long job at the end.
    order = sorted(range(len(jobs)), key=lambda number: -costs[number])
    # Tiny jobs are nearly all Python, so threads would only fight over the GIL.
    least = 0 if workers.is_remote else 2 * _JOB_COST
    tiny = _batched([n for n in order if costs[n] < least], costs, 8 * _BATCH)
    here = len(tiny)
    if here > _WORTH_FORKING and workers.size > 1 and forks.can_fork():
        here = 1  # which loads the kernels, for the children to inherit
    yield from zip(tiny[:here], Workers().run(tasks(tiny[:here])), strict=True)
    if tiny[here:]:
        yield from zip(tiny[here:], forks.run_forked(tasks(tiny[here:]), workers.size), strict=True)
    for number in (n for n in order if costs[n] > _SHARED):
        yield [number], [jobs[number].run(workers.run)]
    usual = [n for n in order if least <= costs[n] <= _SHARED]
    batches = _batched(usual, costs, _BATCH * (16 if workers.is_remote else 1))
    yield from zip(batches, workers.run(tasks(batches)), strict=True)


def _batched(numbers: list[int], costs: list[int], size: int) -> list[list[int]]:
    batches: list[list[int]] = []
    room = 0
    for number in numbers:
        if room <= 0:
            batches.append([])
            room = size
        batches[-1].append(number)
        room -= costs[number]
    return batches
