"""`opdiff compare`."""

from __future__ import annotations

import os
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.graph import Graph
from opdiff.core.messages import Message
from opdiff.core.options import Keywords
from opdiff.core.result import Comparison
from opdiff.engine.workers import Progress, workers
from opdiff.formats.run_log import logs_in
from opdiff.formats.runs import read_run
from opdiff.pipeline.answers import replacing_answer
from opdiff.pipeline.checks import checked_options
from opdiff.pipeline.comparison import compare_on
from opdiff.pipeline.sources import holds_several_runs

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from opdiff.core.batch import Batch
    from opdiff.core.series import Series


def compare(
    actual: PathLike,
    reference: PathLike | None = None,
    graph: PathLike | Graph | None = None,
    out: PathLike | None = None,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> Comparison:
    """Compare one run with its reference, and name the operators that make them differ.

    `actual` and `reference` are folders at or above the tensors, or two files. With no
    `reference`, one is captured from `model`; with neither, the run is only searched for NaN,
    inf, saturation and overwritten memory. Reports are written only if `out` is given.
    `options` are the fields of `opdiff.Options`. A PyTorch `model` comes with a `step`.
    """
    with replacing_answer(out, options.get("junit")):
        chosen = checked_options(actual, reference, graph, out, options)
        if logs_in(actual):
            raise OpdiffError(Message("drift.is_series", path=actual))
        if scheduler:  # its workers have another current folder
            actual, reference = os.path.abspath(actual), reference and os.path.abspath(reference)
        with workers(jobs, scheduler) as pool:
            return compare_on(pool, actual, reference, out, chosen, progress)


def compare_series(
    actual: PathLike,
    reference: PathLike,
    out: PathLike,
    graph: PathLike | Graph | None = None,
    *,
    steps: Container[int] | None = None,
    ranks: Container[int] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> Series:
    """Find the step, rank and operator at which two trees of runs first part.

    Each pair of runs gets its reports in a folder below `out`. Pairs that an earlier call
    finished there are not compared again, unless their files or the options changed.
    """
    from opdiff.pipeline.selection import matching_runs
    from opdiff.pipeline.series import series_of
    from opdiff.report.writing import write_series

    with replacing_answer(out, options.get("junit")):
        chosen = checked_options(actual, reference, graph, out, options)
        if chosen.step:
            raise OpdiffError(Message("recordings.one_step"))
        with workers(jobs, scheduler) as pool:
            if logs_in(actual) or logs_in(reference):
                from opdiff.pipeline.watched import compare_watched

                series = compare_watched(
                    pool, (actual, reference), out, steps, ranks, chosen, progress
                )
            else:
                selection = matching_runs(actual, reference, steps, ranks)
                series = series_of(pool, selection, actual, reference, out, chosen, progress)
        return write_series(series, Path(out), chosen)


def compare_any(
    actual: PathLike,
    reference: PathLike | None,
    out: PathLike,
    graph: PathLike | Graph | None = None,
    *,
    steps: Container[int] | None = None,
    ranks: Container[int] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> Comparison | Series | Batch:
    """Do what `opdiff compare` does with these paths.

    Two trees of runs give a `Series`. Several runs, a folder of graphs and one reference give a
    `Batch`. Anything else gives a `Comparison`.
    """
    with replacing_answer(out, options.get("junit")):
        is_selected = steps is not None or ranks is not None
        if is_watched := any(logs_in(side) for side in (actual, reference) if side):
            reference = reference or actual
        if not (reference or options.get("model")) and (is_selected or holds_several_runs(actual)):
            reference = actual
        if is_selected and (not reference or os.path.isfile(actual)):
            raise OpdiffError(Message("checks.steps_need_trees"))
        if reference and (
            is_watched or is_selected or all(map(holds_several_runs, (reference, actual)))
        ):
            return compare_series(
                actual, reference, out, graph, steps=steps, ranks=ranks,
                jobs=jobs, scheduler=scheduler, progress=progress, **options,
            )  # fmt: skip
        runs = {}
        if isinstance(graph, str | os.PathLike) and os.path.isdir(graph):
            from opdiff.compat import batch

            runs = batch.batch_runs(actual)
        if not (reference and runs):
            return compare(
                actual, reference, graph, out,
                jobs=jobs, scheduler=scheduler, progress=progress, **options,
            )  # fmt: skip
        chosen, source = (
            checked_options(actual, reference, graph, out, options),
            os.path.abspath(reference),
        )

        def member(run: Path, folder: Path, notes: Sequence[str]) -> Comparison:
            junit = chosen.junit and folder / Path(chosen.junit).name
            with replacing_answer(folder, junit):
                ours = read_run(run, chosen.merge_slices)
                ours = replace(ours, notes=(*ours.notes, *notes))
                return compare_on(
                    pool, ours, source, folder, chosen._replace(junit=junit), progress
                )

        with workers(jobs, scheduler) as pool:
            return batch.compare_batch(runs, out, member)
