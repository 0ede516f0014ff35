"""Two trees of many steps, ranks and graphs."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from opdiff import __version__
from opdiff.core import stored_messages
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder
from opdiff.core.graph import Graph
from opdiff.core.messages import Message, sentences
from opdiff.core.options import Options
from opdiff.core.result import Comparison
from opdiff.core.run import Run
from opdiff.core.series import Cell, Series
from opdiff.diagnosis.tolerances import Settings
from opdiff.engine import checkpoints
from opdiff.engine.workers import Progress, Workers
from opdiff.formats import manifest
from opdiff.formats.graphs import read_graph
from opdiff.formats.runs import find_runs, read_run
from opdiff.pairing.trees import Match, Place, match_trees
from opdiff.pipeline.comparison import compare_on
from opdiff.report import json_file, writing

_PATH_OPTIONS = ("graph", "quant_rules", "reference_graph", "model", "plugins")
_HOPELESS = 1e6  # stands for the error of NaN or inf, which JSON cannot hold
_GRAPHS_KEPT = 8
_graphs: dict[object, Graph] = {}  # of this process, which may be a cluster's worker


class _Finished(NamedTuple):
    cell: Cell
    depth: int = 0  # how far into the step the first culprit ran
    is_resumed: bool = False


def compare_runs(
    pool: Workers,
    matches: list[Match],
    actual: PathLike,
    reference: PathLike,
    out: PathLike,
    chosen: Options,
    progress: Progress | None,
) -> Series:
    Settings(chosen.precision, chosen.tolerance, chosen.min_coverage).checked()
    # Workers on other machines have another current folder.
    paths: dict[str, Any] = {name: os.path.abspath(x) for name, x in _paths(chosen).items()}
    each = chosen._replace(junit=None, **paths)
    each = each._replace(metric_options=each.metric_options or None)  # one spelling, for resuming
    folder = output_folder(out)
    finished: list[_Finished] = []
    # Many pairs keep every worker busy. A few are better shared, tensor by tensor.
    outer, inner = (pool, Workers()) if len(matches) >= 2 * pool.size else (Workers(), pool)
    task: Callable[..., _Finished] = partial(_compare_pair, inner, folder.absolute(), each)
    for done in outer.run(partial(task, match) for match in matches):
        finished.append(done)
        if progress:
            progress(len(finished), len(matches))
    _graphs.clear()
    series = _concluded(finished, folder, os.fspath(actual), os.fspath(reference))
    return writing.write_series(series, folder, chosen)


def matching_runs(
    actual: PathLike,
    reference: PathLike,
    steps: Container[int] | None,
    ranks: Container[int] | None,
) -> list[Match]:
    ours, theirs = (
        (root, find_runs(root)) for root in map(Path.absolute, map(Path, (actual, reference)))
    )
    every = match_trees(ours, theirs)
    is_one_step = len({(match.place.step, match.place.rank) for match in every}) == 1
    if is_one_step and ours[0].resolve() == theirs[0].resolve():  # it holds both sides
        raise OpdiffError(Message("trees.both_sides", actual=actual))
    matches = [
        match
        for match in every
        if (steps is None or match.place.step in steps)
        and (ranks is None or match.place.rank in ranks)
    ]
    if not any(match.actual and match.reference for match in matches):
        sides = [_extent([x.place for x in every if x[side]]) for side in (1, 2)]
        raise OpdiffError(
            Message(
                "trees.none_shared",
                actual=actual,
                ours=sides[0],
                reference=reference,
                theirs=sides[1],
            )
        )
    return matches


def _paths(options: Options) -> dict[str, PathLike]:
    given = {name: getattr(options, name) for name in _PATH_OPTIONS}
    return {name: x for name, x in given.items() if x and not isinstance(x, Graph)}


def _extent(places: list[Place]) -> str:
    if not places:
        return Message("trees.no_runs")
    steps, graphs, ranks = (sorted(set(values)) for values in zip(*places, strict=True))
    return Message(
        "trees.extent",
        first_step=steps[0],
        last_step=steps[-1],
        first_rank=ranks[0],
        last_rank=ranks[-1],
        graphs=repr(graphs[:5]),
    )


def _compare_pair(pool: Workers, root: Path, options: Options, match: Match) -> _Finished:
    (step, graph, rank), actual, reference = match
    failed = partial(
        Cell, rank, graph, step, "inconclusive", op=None, cause=None, error=None, folder=""
    )
    if actual is None or reference is None:
        return _Finished(
            failed(Message("trees.only_actual") if actual else Message("trees.only_reference"))
        )
    name = f"steps/{_folder_name(graph)}/step{step}/rank{rank}"
    folder = output_folder(root / name)
    sources = [actual, reference, *_paths(options).values(), *_recorded_model(reference, options)]
    inputs = checkpoints.fingerprint(sources, (__version__, options))

    def key() -> str:
        return checkpoints.fingerprint([folder / "report.json", folder / "report.html"], inputs)

    if known := checkpoints.recall(folder / ".finished", key()):
        cell, said = Cell(**known["cell"]), stored_messages.restored(known["messages"])
        summary = said.get("summary", {}).get(cell.summary, cell.summary)
        return _Finished(replace(cell, summary=summary), known["depth"], is_resumed=True)
    try:
        run = read_run(actual, options.merge_slices)
        result = compare_on(pool, run, reference, folder, _with_graph(options, run))
    except OpdiffError as error:
        return _Finished(failed(error.message))
    done = _summarised(result, match.place, name)
    if "damaged" not in result.coverage.skipped:  # a file may only have been out of reach
        known = {"cell": asdict(done.cell), "depth": done.depth}
        known["messages"] = stored_messages.of_result(done.cell)
        checkpoints.remember(folder / ".finished", key(), known)
    return done


def _recorded_model(reference: Path, options: Options) -> list[str]:
    """Its files decide a result too, so a finished pair is compared again when they change."""
    if options.use_model and not options.model and (reference / manifest.NAME).is_file():
        with suppress(OpdiffError):  # the comparison reports it
            model = manifest.read_model(reference)
            return list(model.checksums) if model else []
    return []


def _with_graph(options: Options, run: Run) -> Options:
    """Steps share their graph, which can take far longer to read than they take to compare."""
    if not isinstance(options.graph, str):
        return options
    names = frozenset(op.name for op in run.ops) if os.path.isdir(options.graph) else None
    key = (checkpoints.fingerprint([options.graph], options.merge_slices), names)
    if (graph := _graphs.get(key)) is None:
        if len(_graphs) >= _GRAPHS_KEPT:
            _graphs.clear()
        graph = _graphs[key] = read_graph(options.graph, run, options.merge_slices)
    return options._replace(graph=graph)


def _folder_name(graph: str) -> str:
    safe = re.sub(r"[^\w-]", "_", graph)[:60]
    # The checksum keeps apart names that differ only in what was replaced, or in case.
    return f"{safe or 'graph'}-{zlib.crc32(os.fsencode(graph)):08x}"


def _summarised(result: Comparison, place: Place, folder: str) -> _Finished:
    first = result.culprits[0] if result.culprits else None
    errors = (x.error for x in result.tensors if x.error is not None and not x.skip)
    error = max((min(each, _HOPELESS) for each in errors), default=None)
    op, cause = (first.op, first.cause) if first else (None, None)
    cell = Cell(
        place.rank,
        place.graph,
        place.step,
        result.verdict,
        result.summary,
        op,
        cause,
        error,
        folder,
        len(result.certainty.unseen) if result.certainty else 0,
    )
    wrong = (n for n, each in enumerate(result.ops) if each.state in ("culprit", "inherits"))
    return _Finished(cell, next(wrong, 0))


def _concluded(finished: list[_Finished], folder: Path, actual: str, reference: str) -> Series:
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
        series = replace(series, verdict="diverge", summary=summary, first=first, culprits=culprits)
        if earlier := sum(cell.step <= first.step for cell in open_cells):
            notes.append(Message("trees.earlier_open", earlier=earlier))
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
