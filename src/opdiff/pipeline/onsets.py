"""At which step the error of a series starts to rise, how, and in which operator first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Comparison
from opdiff.core.series import NOT_FINITE, Cell, Onset, Series
from opdiff.diagnosis.drift.curves import Rise, rise_of
from opdiff.report import json_file


class Rising(NamedTuple):
    """The rise of one graph's error on one rank."""

    rise: Rise
    cells: Sequence[Cell]

    @property
    def clear(self) -> Cell:
        return self.cells[self.rise.clear]

    def onset(self, op: str | None) -> Onset:
        cell = self.cells[self.rise.place]
        return Onset(cell.step, cell.graph, cell.rank, self.rise.is_sudden, op)

    def words(self, op: str | None) -> str:
        cell, (*_, is_sudden, before, after) = self.cells[self.rise.place], self.rise
        said = Message(
            "drift.rises_suddenly" if is_sudden else "drift.rises_slowly",
            step=cell.step,
            rank=cell.rank,
            before=before,
            after=after if after < NOT_FINITE else float("inf"),
        )
        return sentences(said, Message("drift.rises_in", op=op) if op else "")


def earliest_rise(cells: Sequence[Cell]) -> Rising | None:
    """A sudden one, if there is any, as a slow one is what healthy runs show too."""
    curves: dict[tuple[str, int], list[Cell]] = {}
    for cell in cells:
        if cell.typical_error is not None:
            curves.setdefault((cell.graph, cell.rank), []).append(cell)
    rises = ((rise_of([x.typical_error or 0 for x in each]), each) for each in curves.values())
    found = [Rising(rise, each) for rise, each in rises if rise]
    return min(
        found, key=lambda x: (not x.rise.is_sudden, x.clear.step, -x.rise.after), default=None
    )


def with_onset(series: Series, folder: Path) -> Series:
    """For a series of whole runs, whose reports lie below `folder`."""
    if not (found := earliest_rise(series.cells)):
        return series
    if (first := series.first) and found.rise.is_sudden and first.step == found.clear.step:
        # The summary says it, and knows better on which rank it began.
        return replace(series, onset=Onset(first.step, first.graph, first.rank, True, first.op))
    calm = found.cells[found.rise.place - 1]
    before, after = (json_file.load(folder / x.folder / "report.json") for x in (calm, found.clear))
    assert isinstance(before, Comparison) and isinstance(after, Comparison)
    op = found.clear.op or _first_to_rise(before, after)
    series = replace(series, onset=found.onset(op))
    # Each step excuses its own weights. But drift is slow, so a jump in them is no drift.
    is_unexplained = found.rise.is_sudden and any(x.cause == "drift" for x in after.excused)
    if (
        series.verdict == "agree"
        and is_unexplained
        and found.rise.after > thresholds.FLOAT32_TOLERANCE
    ):
        summary = sentences(found.words(op), Message("drift.between", step=calm.step))
        return replace(series, verdict="inconclusive", summary=summary)
    return replace(series, notes=(found.words(op), *series.notes))


def _first_to_rise(before: Comparison, after: Comparison) -> str | None:
    earlier = {x.name: x.error or 0.0 for x in before.tensors}
    risen = {
        x.op
        for x in after.tensors
        if x.direction == "output" and x.name in earlier
        if (x.error or 0) > thresholds.CLEARLY * max(earlier[x.name], thresholds.FLOAT32_STEP)
    }
    return next((op.name for op in after.ops if op.name in risen), None)
