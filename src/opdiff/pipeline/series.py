"""Two trees of many steps, ranks and graphs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from opdiff.core.files import PathLike, output_folder
from opdiff.core.messages import Message, sentences
from opdiff.core.options import Options
from opdiff.core.quality import OutputQuality, combined
from opdiff.core.series import Series
from opdiff.engine import checkpoints
from opdiff.engine.workers import Progress, Workers
from opdiff.formats import tf_debug_dump
from opdiff.pairing.trees import Match
from opdiff.pipeline.cells import (
    Finished,
    compare_pair,
    files_in,
    folder_of,
    graphs,
    model_files,
    paths_in,
)
from opdiff.pipeline.checks import settings_of
from opdiff.pipeline.onsets import with_onset
from opdiff.pipeline.selection import Selection
from opdiff.report import json_file

JOURNAL = "finished.jsonl"
MOST_PAGES = 250  # pairs; a page takes about 140 kB, however small its run
_TINY_FILE = 1 << 16  # bytes; comparing such files is nearly all Python
_Task = Callable[[], Finished]


def series_of(
    pool: Workers,
    selection: Selection,
    actual: PathLike,
    reference: PathLike,
    out: PathLike,
    chosen: Options,
    progress: Progress | None,
) -> Series:
    """Compares each pair, and writes its reports. The series' own are left to the caller."""
    settings_of(chosen)  # refused once, and not for each pair
    # Workers on other machines have another current folder.
    paths: dict[str, Any] = {name: os.path.abspath(x) for name, x in paths_in(chosen).items()}
    each = chosen._replace(junit=None, **paths)
    folder, matches = output_folder(out), selection.matches
    journal = output_folder(folder / "steps") / JOURNAL
    known, is_brief = checkpoints.recalled(journal), len(matches) > MOST_PAGES and not each.advisor
    # Many pairs keep every worker busy. A few are better shared, tensor by tensor.
    outer, inner = (pool, Workers()) if len(matches) >= 2 * pool.size else (Workers(), pool)
    task = partial(
        compare_pair, inner, folder.absolute(), each, files_in(each), is_brief, selection.start
    )
    tasks: list[_Task] = [
        partial(task, match, known.get(folder_of(match.place))) for match in matches
    ]
    finished: list[Finished] = []
    with checkpoints.remembering(journal) as remember:
        for done in _run(tasks, outer, _is_tiny(matches, each)):
            if done.key and not done.is_resumed:
                remember(done.cell.folder, done.stored())
            finished.append(done)
            if progress:
                progress(len(finished), len(matches))
    graphs.clear()
    series = _concluded(finished, folder, os.fspath(actual), os.fspath(reference))
    series = replace(
        series, notes=(*selection.notes, *series.notes, *_qualities(finished), *_notes(finished))
    )
    return with_onset(series, folder)


def _run(tasks: list[_Task], pool: Workers, is_tiny: bool) -> Iterator[Finished]:
    """Threads would only fight over the GIL for runs of tiny files, so those go to processes."""
    if pool.is_remote or not is_tiny:
        yield from pool.run(tasks)
        return
    yield tasks[0]()  # which loads the kernels, for the children to inherit
    yield from pool.run_in_python(tasks[1:], 1)


def _is_tiny(matches: list[Match], options: Options) -> bool:
    """Whether a run's files are tiny, and no code runs that a fork could upset."""
    actual, reference = next((x.actual, x.reference) for x in matches if x.actual and x.reference)
    is_recorded_step = options.use_model and tf_debug_dump.graph_files(reference)
    if options.plugins or options.model or is_recorded_step or model_files(reference, options):
        return False
    sizes = [path.stat().st_size for path in actual.rglob("*") if path.is_file()]
    return sum(sizes) < _TINY_FILE * len(sizes)


def _qualities(finished: list[Finished]) -> Iterator[str]:
    """Each model output over all the inferences. Its worst sample is named by the step."""
    by_output: dict[tuple[str, str, str], list[tuple[OutputQuality, int]]] = {}
    for done in finished:
        for each in done.outputs:
            key = done.cell.graph, each.name, each.kind
            by_output.setdefault(key, []).append((each, done.cell.step))
    for found in by_output.values():
        if len(found) > 1:
            yield combined([each for each, _ in found], [step for _, step in found]).words


def _notes(finished: list[Finished]) -> Iterator[str]:
    """The pairs' own notes: the first of each kind, since nobody opens a pair that agrees."""
    by_kind: dict[str, dict[str, tuple[Finished, str]]] = {}
    for done in finished:
        for note in done.notes:
            pairs = by_kind.setdefault(getattr(note, "code", note), {})
            pairs.setdefault(done.cell.folder, (done, note))
    for (done, note), *others in (pairs.values() for pairs in by_kind.values()):
        yield sentences(
            Message("trees.noted", step=done.cell.step, rank=done.cell.rank, note=note),
            Message("trees.noted_more", count=len(others)) if others else "",
        )
    if not all(done.cell.has_page for done in finished):
        yield Message("trees.brief")


def _concluded(finished: list[Finished], folder: Path, actual: str, reference: str) -> Series:
    cells = tuple(done.cell for done in finished)
    resumed = sum(done.is_resumed for done in finished)
    notes = [Message("trees.resumed", resumed=resumed, total=len(cells))] if resumed else []
    series = Series(
        "agree",
        Message("trees.all_agree", total=len(cells)),
        None,
        (),
        (),
        actual,
        reference,
        cells,
    )
    open_cells = [cell for cell in cells if cell.verdict == "inconclusive"]
    is_alone = os.path.samefile(actual, reference)
    if diverging := [done for done in finished if done.cell.verdict == "diverge"]:
        # Collectives spread a fault to every rank within its step, but only further along.
        first = min(diverging, key=lambda done: (done.cell.step, done.depth)).cell
        culprits = json_file.load(folder / first.folder / "report.json").culprits
        where = (
            Message("trees.at_culprit", op=culprits[0].op, title=culprits[0].title)
            if culprits
            else ""
        )
        summary = Message("trees.first_part", step=first.step, rank=first.rank, where=where)
        if is_alone:
            summary = Message("trees.first_fault", step=first.step, rank=first.rank, where=where)
        series = replace(series, verdict="diverge", summary=summary, first=first, culprits=culprits)
        earlier = sum(cell.step <= first.step for cell in open_cells)
        if earlier and not is_alone:
            notes.append(Message("trees.earlier_open", earlier=earlier))
    elif is_alone and len({getattr(cell.summary, "code", "") for cell in cells}) == 1:
        summary = Message("trees.all_alike", total=len(cells), summary=cells[0].summary)
        series = replace(series, verdict="inconclusive", summary=summary)
    elif open_cells:
        cell = open_cells[0]
        summary = Message(
            "trees.open",
            count=len(open_cells),
            total=len(cells),
            step=cell.step,
            rank=cell.rank,
            summary=cell.summary,
        )
        series = replace(series, verdict="inconclusive", summary=summary)
    elif short := [cell for cell in cells if cell.unseen]:
        cell = max(short, key=lambda cell: cell.unseen)
        gaps = Message(
            "verdict.unseen_in_series",
            runs=len(short),
            step=cell.step,
            rank=cell.rank,
            count=cell.unseen,
        )
        series = replace(
            series, summary=sentences(series.summary, Message("verdict.dumps_missing"))
        )
        notes.append(gaps)
    return replace(series, notes=tuple(notes))
