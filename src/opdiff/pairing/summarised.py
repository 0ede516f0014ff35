"""Measuring a plan in which some tensors are only summaries."""

from __future__ import annotations

from collections.abc import Sequence

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.summaries import Summary
from opdiff.engine.workers import Progress, Workers
from opdiff.metrics.jobs import Outcome
from opdiff.metrics.summarised import compare_summaries, summary_of
from opdiff.pairing.measuring import measure_rows
from opdiff.pairing.plan import Row


def has_values(row: Row) -> bool:
    ours, theirs = row.actual, row.reference
    return (not ours or ours.tensor.has_values) and (not theirs or theirs.tensor.has_values)


def measure_any(
    rows: Sequence[Row], workers: Workers, progress: Progress | None = None
) -> list[Outcome]:
    weak = {number for number, row in enumerate(rows) if not has_values(row)}
    if not weak:
        return measure_rows(rows, workers, progress)
    others = [number for number in range(len(rows)) if number not in weak]
    found = dict(
        zip(others, measure_rows([rows[n] for n in others], workers, progress), strict=True)
    )
    made = {x.port: x.actual.tensor for x in rows if x.actual and x.direction == "output"}
    for number in weak:
        row = rows[number]
        # Summaries can confirm a copy, but cannot show which bytes were overwritten.
        is_copy = None
        if row.direction == "input" and row.actual and row.port in made:
            is_copy = row.actual.tensor.summary == made[row.port].summary or None
        try:
            ours, theirs = row.actual, None if row.skip else row.reference
            stats = compare_summaries(ours, theirs) if ours and theirs else None
            found[number] = Outcome(stats, None, is_copy)
        except OpdiffError as error:
            found[number] = Outcome(damage=error.message)
    return [found[number] for number in range(len(rows))]


def figures(row: Row) -> str:
    """Both sides' figures, where they are not the same."""
    assert row.actual and row.reference
    pairs = zip(
        Summary._fields[:4], summary_of(row.actual), summary_of(row.reference), strict=False
    )
    listed = [
        Message("summaries.figure", name=name.title(), ours=ours, theirs=theirs)
        for name, ours, theirs in pairs
        if isinstance(ours, float | int) and isinstance(theirs, float | int) and ours != theirs
    ]
    return Message("summaries.figures", figures=listed)
