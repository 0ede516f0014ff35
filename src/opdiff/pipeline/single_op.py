"""One tensor of one operator, element by element."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from opdiff.compat import element_files
from opdiff.compat.single_op_files import SingleOpFiles
from opdiff.core.elements import ElementComparison, Elements, TensorComparison
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.view import View
from opdiff.engine.workers import workers
from opdiff.pairing.lone_files import Which
from opdiff.pairing.lookup import operator_named
from opdiff.pairing.plan import Plan, Row
from opdiff.pairing.planning import Planned
from opdiff.tools.element_errors import Extremes, walk

if TYPE_CHECKING:
    from opdiff.core.result import Status, Verdict

_VERDICTS: dict[Status, Verdict] = {
    "agrees": "agree",
    "diverges": "diverge",
    "not_compared": "inconclusive",
}


def compare_tensor(
    planned: Planned,
    op: str,
    which: Which,
    out: PathLike | None,
    settled: Options,
    top: int,
    max_lines: int,
    jobs: int | None,
) -> ElementComparison:
    """With 0 for `max_lines`, no detail files are written."""
    runs, plan = planned[:2], planned.plan
    op, notes = operator_named(planned, op)
    name = f"{op}:{which[0]}:{which[1]}"
    files = None if out is None else SingleOpFiles(output_folder(out), name)
    if files:
        files.set_earlier_aside({record.path for run in runs for record in run.ops})
    row = _row(plan, op, which)
    judge = partial(_judged, planned, row, name, settled, jobs)
    if row.skip or not (row.actual and row.reference):
        judge()  # which says why there is nothing to list
    assert row.actual and row.reference

    axes = element_files.axis_names(row.actual.shape, row.actual.recipe.letters)
    table = element_files.ElementColumns(row.actual.shape, axes, legacy=settled.columns == "legacy")
    listing = partial(_extremes, row.actual, row.reference, table, files, top, max_lines)
    tasks: list[Callable[[], Any]] = [listing, judge]
    with workers(jobs) as pool:
        (absolute, relative), tensor = pool.run_in_python(tasks, 1)

    group = [x for x in plan.graph.ops.values() if plan.groups[x.name] == plan.groups[op]]
    originals = tuple(dict.fromkeys(name for x in group for name in x.original_names))
    found = absolute.range, relative.range, absolute.worst, relative.worst
    result = ElementComparison(
        tensor, tuple(x.name for x in group), originals, axes, *found, (*notes, *plan.notes)
    )
    if not files:
        return result
    files.write("_absolute_error_topn.csv", element_files.top_file(table, absolute.worst))
    files.write("_relative_error_topn.csv", element_files.top_file(table, relative.worst))
    files.write("_summary.txt", element_files.summary(result, table.legacy))
    files.list_long_names()
    return replace(result, tensor=replace(tensor, files=files.written))


def _extremes(
    actual: View,
    reference: View,
    table: element_files.ElementColumns,
    files: SingleOpFiles | None,
    top: int,
    max_lines: int,
) -> tuple[Extremes, Extremes]:
    """Of the absolute and the relative error. The elements are saved on the way."""
    pieces: Iterable[Elements] = walk(actual, reference)
    if files:
        pieces = files.saving_array(pieces, actual)
        pieces = files.saving_details(pieces, table, max_lines) if max_lines else pieces
    absolute, relative = Extremes("absolute", top), Extremes("relative", top)
    for piece in pieces:
        absolute.add(piece)
        relative.add(piece)
    return absolute, relative


def _row(plan: Plan, op: str, which: Which) -> Row:
    rows = [row for row in plan.rows if row.op == op]
    for row in rows:
        if (row.direction, row.slot) == which:
            return row
    if held := [f"{row.direction} {row.slot}" for row in rows if row.direction]:
        raise OpdiffError(
            Message("single_op.no_such_tensor", op=op, role=which[0], slot=which[1], held=held)
        )
    raise OpdiffError(
        Message(
            "single_op.not_compared",
            name=op,
            reason=rows[0].reason if rows else Message("single_op.not_dumped"),
        )
    )


def _judged(
    planned: Planned, row: Row, name: str, options: Options, jobs: int | None
) -> TensorComparison:
    """Within the whole run, since what follows a tensor decides whether its error is a fault."""
    from opdiff.pipeline.comparison import diagnosed

    found = None
    if row.actual and row.reference:
        with workers(jobs) as pool:
            found = diagnosed(planned, options, pool, with_trials=False).tensor(name)
    if not (found and found.stats and row.actual):
        reason = (found or row).reason
        raise OpdiffError(Message("single_op.not_compared", name=name, reason=reason))
    verdict = _VERDICTS[found.status]
    return TensorComparison(verdict, found.reason, name, row.actual.shape, found.stats)
