"""Two training runs that `record` watched: their statistics, and the steps saved in full."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder
from opdiff.core.messages import Message, sentences
from opdiff.core.options import Options
from opdiff.core.result import Finding, Remedy
from opdiff.core.series import Cell, Onset, Series
from opdiff.diagnosis.drift.distances import LogPair
from opdiff.diagnosis.drift.faults import OWN_ERROR
from opdiff.diagnosis.drift.of_rank import RankStory, stories_of
from opdiff.engine.workers import Progress, Workers
from opdiff.formats.run_log import logs_in
from opdiff.formats.runs import find_runs
from opdiff.pairing.trees import Match, match_trees
from opdiff.pipeline import onsets
from opdiff.pipeline.checks import settings_of
from opdiff.pipeline.selection import Selection
from opdiff.pipeline.series import series_of

_UNEXPLAINED = ("statistics", "nan", OWN_ERROR)  # causes that say where, and not why


def compare_watched(
    pool: Workers,
    roots: tuple[PathLike, PathLike],
    out: PathLike,
    steps: Container[int] | None,
    ranks: Container[int] | None,
    chosen: Options,
    progress: Progress | None,
) -> Series:
    ours, theirs = map(logs_in, roots)
    if not (ours and theirs):
        raise OpdiffError(Message("drift.one_side", has=roots[not ours], lacks=roots[bool(ours)]))
    wanted = [rank for rank in sorted({*ours, *theirs}) if ranks is None or rank in ranks]
    if not wanted or any(rank not in ours or rank not in theirs for rank in wanted):
        raise OpdiffError(Message("drift.other_ranks", ours=list(ours), theirs=list(theirs)))
    pairs = {rank: LogPair(ours[rank], theirs[rank], steps) for rank in wanted}
    stories = stories_of(pairs, settings_of(chosen), is_alone=os.path.samefile(*roots))
    series = _concluded(stories, os.fspath(roots[0]), os.fspath(roots[1]))
    folder = output_folder(out)
    saved = [x for x in _saved(roots) if x.place.rank in wanted]
    saved = [x for x in saved if steps is None or x.place.step in steps]
    if matches := [x for x in saved if x.actual and x.reference]:
        full = series_of(pool, Selection(matches, [], 0), *roots, folder, chosen, progress)
        series = _with_full_steps(series, full)
    if alone := [x.actual for x in saved if not x.reference]:
        series = replace(series, notes=(*series.notes, Message("drift.saved", paths=alone)))
    return series


def _saved(roots: tuple[PathLike, PathLike]) -> list[Match]:
    ours, theirs = ((x, find_runs(x)) for x in (Path(root).absolute() for root in roots))
    return match_trees(ours, theirs)


def _concluded(stories: dict[int, RankStory], actual: str, reference: str) -> Series:
    cells = sorted(
        (x for each in stories.values() for x in each.cells), key=lambda x: (x.step, x.rank)
    )
    if not any(cell.error is not None for cell in cells):
        raise OpdiffError(Message("drift.no_shared_step", actual=actual, reference=reference))
    notes = tuple(
        {getattr(x, "code", x): x for each in stories.values() for x in each.notes}.values()
    )
    series = Series("agree", "", None, (), notes, actual, reference, tuple(cells))
    faults = [(x.fault, x.finding, rank) for rank, x in stories.items() if x.fault and x.finding]
    if faults:
        # Collectives spread a fault to every rank within its step, but only further along.
        fault, finding, rank = min(faults, key=lambda each: stories[each[2]].earliness)
        first = next(x for x in cells if (x.step, x.rank) == (fault.step, rank))
        where = Message("trees.at_culprit", op=finding.op, title=finding.title)
        summary = sentences(
            Message("trees.first_part", step=fault.step, rank=rank, where=where),
            "" if fault.is_sudden else Message("drift.grows"),
        )
        onset = Onset(fault.step, "", rank, fault.is_sudden, finding.op)
        culprits = (_advised(finding, fault.step),)
        return replace(
            series, verdict="diverge", summary=summary, first=first, culprits=culprits, onset=onset
        )
    rise = ""
    if found := onsets.earliest_rise(cells):
        op = stories[found.clear.rank].leaders.get(found.clear.step)
        series, rise = replace(series, onset=found.onset(op)), found.words(op)
    if doubt := next((cell for cell in cells if cell.verdict != "agree"), None):
        summary = sentences(
            Message("drift.open", step=doubt.step, rank=doubt.rank), doubt.summary, rise
        )
        return replace(series, verdict="inconclusive", summary=summary)
    agrees = Message("drift.agree", count=len({cell.step for cell in cells}))
    return replace(series, summary=sentences(agrees, rise))


def _advised(finding: Finding, step: int) -> Finding:
    if finding.cause == "constant":
        advice: str = Message("torch_advice.weights")
    elif finding.cause == "input":
        advice = Message("torch_advice.batch")
    elif finding.cause in _UNEXPLAINED:
        advice = Message("drift.look_closer", step=step)
    else:
        advice = Message(f"advice.{finding.cause}")
    return replace(finding, remedy=Remedy(advice))


def _with_full_steps(series: Series, full: Series) -> Series:
    """A full step leads to its own report. It has the better evidence, if it diverges."""
    pairs = {(cell.step, cell.rank): cell for cell in full.cells}

    def merged(cells: tuple[Cell, ...]) -> Iterator[Cell]:
        for cell in cells:
            if pair := pairs.get((cell.step, cell.rank)):
                cell = replace(cell, folder=pair.folder, has_page=pair.has_page)
                if pair.verdict == "diverge":
                    cell = replace(
                        cell, verdict="diverge", summary=pair.summary, op=pair.op, cause=pair.cause
                    )
            yield cell

    first = next(merged((series.first,))) if series.first else None
    series = replace(series, cells=tuple(merged(series.cells)), first=first)
    if not full.first:
        return series
    if first and first.step < full.first.step:  # a later step may still say why
        reasons = full.culprits if first.cause in _UNEXPLAINED else ()
        return replace(series, culprits=(*series.culprits, *reasons))
    return replace(
        series, verdict="diverge", summary=full.summary, first=full.first, culprits=full.culprits
    )
