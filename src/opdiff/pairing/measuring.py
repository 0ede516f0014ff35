"""A plan's rows to their statistics: cut into jobs, batched, and run on the workers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from math import prod
from operator import attrgetter
from typing import NamedTuple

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

_Form = list[int]  # the rows of one output and of its consumers' copies, the producer's first
_Found = list[list[Outcome]]  # for each job of a batch


class _PlannedJob(NamedTuple):
    """A job by its rows' numbers. To save memory, the job itself is made only when it is run."""

    forms: list[_Form]
    cost: int  # in elements


def measure_rows(
    rows: Sequence[Row], workers: Workers, progress: Progress | None = None
) -> list[Outcome]:
    jobs, outcomes = _planned_jobs(rows), [Outcome()] * len(rows)
    if jobs and not workers.is_remote:
        native.kernel("float32")  # once for all children; and no failure passes as a damaged file
    done, total = 0, sum(job.cost for job in jobs)
    for batch, results in _run(jobs, rows, workers):
        for job, found in zip(batch, results, strict=True):
            for number, outcome in zip(chain(*job.forms), found, strict=True):
                outcomes[number] = outcome
            done += job.cost
        if progress:
            progress(done, total)
    return outcomes


def _planned_jobs(rows: Sequence[Row]) -> list[_PlannedJob]:
    """One job for the forms that share a reference, as a TransData's two sides do.

    The largest come first, so that no worker is left with a long one at the end.
    """
    jobs: dict[object, _PlannedJob] = {}
    for form in _forms(rows):
        ours, theirs = _pair(rows[form[0]])
        key: object = form[0]
        if theirs:
            stored = theirs.tensor
            key = stored.path, stored.offset, stored.fetch, theirs.shape, ours.tensor.dtype.name
        elif len(form) == 1:
            continue
        jobs.setdefault(key, _PlannedJob([], prod(ours.shape) + _JOB_COST)).forms.append(form)
    return sorted(jobs.values(), key=attrgetter("cost"), reverse=True)


def _forms(rows: Sequence[Row]) -> Iterable[_Form]:
    forms: dict[Port | int, _Form] = {}
    for number, row in enumerate(rows):
        if row.actual:
            form = forms.setdefault(row.port or number, [])
            form.insert(0 if row.direction == "output" else len(form), number)
    return forms.values()


def _pair(row: Row) -> Pair:
    assert row.actual is not None
    return Pair(row.actual, None if row.skip else row.reference)


def _run(
    jobs: list[_PlannedJob], rows: Sequence[Row], workers: Workers
) -> Iterator[tuple[list[_PlannedJob], _Found]]:
    """Tiny jobs run in processes, a huge one on all workers together, and others in batches."""

    def made(batch: list[_PlannedJob]) -> list[Job]:
        return [Job([[_pair(rows[n]) for n in form] for form in job.forms]) for job in batch]

    def measured(batch: list[_PlannedJob]) -> _Found:
        return run_batch(made(batch))

    tiny = [job for job in jobs if job.cost < 2 * _JOB_COST]
    if len(tiny) > _FEW and not workers.is_remote:
        jobs, batches = jobs[: -len(tiny)], _batched(tiny, 8 * _BATCH)
        tasks = [partial(measured, batch) for batch in batches]
        yield from zip(batches, workers.run_in_python(tasks, _WORTH_A_PROCESS), strict=True)
    huge = [job for job in jobs if job.cost > _SHARED]
    for job in huge:
        yield [job], [each.run(workers.run) for each in made([job])]
    batches = _batched(jobs[len(huge) :], _BATCH * (16 if workers.is_remote else 1))
    found = workers.run(partial(run_batch, made(batch)) for batch in batches)
    yield from zip(batches, found, strict=True)


def _batched(jobs: list[_PlannedJob], size: int) -> list[list[_PlannedJob]]:
    batches: list[list[_PlannedJob]] = []
    room = 0
    for job in jobs:
        if room <= 0:
            batches.append([])
            room = size
        batches[-1].append(job)
        room -= job.cost
    return batches
