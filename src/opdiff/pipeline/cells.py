"""One pair of runs of a series: compared, or recalled if nothing that decides it has changed."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from opdiff import __version__
from opdiff.core import stored_messages
from opdiff.core.calls import rank_of
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.graph import Graph
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.quality import OutputQuality
from opdiff.core.result import Comparison, Moment, error_of
from opdiff.core.run import Run
from opdiff.core.series import NOT_FINITE, Cell
from opdiff.engine import checkpoints
from opdiff.engine.cluster import ClusterLost
from opdiff.engine.workers import Workers
from opdiff.formats import manifest
from opdiff.formats.graphs import read_graph
from opdiff.formats.runs import read_run
from opdiff.pairing.trees import Match, RunPlace
from opdiff.pipeline.answers import replacing_answer
from opdiff.pipeline.comparison import compare_on

_PATH_OPTIONS = (
    "graph",
    "quant_rules",
    "quant_record",
    "name_map",
    "reference_graph",
    "model",
    "weights",
    "plugins",
)
_GRAPHS_KEPT = 8
graphs: dict[object, Graph] = {}  # of this process, which may be a cluster's worker


class Finished(NamedTuple):
    cell: Cell
    depth: int = 0  # how far into the step the first culprit ran
    notes: tuple[str, ...] = ()
    key: str = ""  # of all that decided it and all that it wrote; empty if it must not be kept
    outputs: tuple[OutputQuality, ...] = ()
    is_resumed: bool = False

    def stored(self) -> dict[str, Any]:
        cell = {name: getattr(self.cell, name) for name in Cell.__dataclass_fields__}
        said = stored_messages.of_texts([self.cell.summary, *self.notes])
        return {
            **self._asdict(),
            "cell": cell,
            "outputs": [*map(asdict, self.outputs)],
            "said": said,
        }

    @staticmethod
    def restored(entry: dict[str, Any]) -> Finished:
        said = stored_messages.restored({"": entry["said"]})[""]
        cell, notes = Cell(**entry["cell"]), tuple(said.get(x, x) for x in entry["notes"])
        cell = replace(cell, summary=said.get(cell.summary, cell.summary))
        outputs = tuple(OutputQuality(**each) for each in entry["outputs"])
        return Finished(cell, entry["depth"], notes, entry["key"], outputs, is_resumed=True)


def compare_pair(
    pool: Workers,
    root: Path,
    options: Options,
    given: Sequence[PathLike],
    is_brief: bool,
    start: int,
    match: Match,
    known: Any,
) -> Finished:
    """`given` are the options' files, and `start` is the series' first step.

    `known` is what an earlier call stored of this pair.
    """
    (step, graph, rank), actual, reference, is_joined = match
    failed = partial(
        Cell, rank, graph, step, "inconclusive", op=None, cause=None, error=None, folder=""
    )
    if actual is None or reference is None:
        return Finished(
            failed(Message("trees.only_actual") if actual else Message("trees.only_reference"))
        )
    folder = root / folder_of(match.place)
    sources = [actual, reference, *given, *model_files(reference, options)]
    inputs = checkpoints.fingerprint(sources, (__version__, _spelled(options), step > start))

    def key(has_page: bool) -> str:
        names = ("report.json", "report.html") if has_page else ("report.json",)
        return checkpoints.fingerprint([folder / name for name in names], inputs)

    with suppress(AttributeError, LookupError, TypeError):  # nothing stored, or something else
        done = Finished.restored(known)
        if (done.cell.has_page or is_brief) and done.key == key(done.cell.has_page):
            return done
    try:
        with replacing_answer(folder, None):
            run: Path | Run = actual  # its ranks are read beside the reference's
            if not is_joined:
                run = replace(read_run(actual, options.merge_slices), is_later=step > start)
                options = _with_graph(options, run)
            moment = Moment(step, graph, rank)
            result = compare_on(pool, run, reference, folder, options, None, moment, is_brief)
    except ClusterLost:
        raise
    except OpdiffError as error:
        return Finished(failed(error.message))
    done = _summarised(result, match.place)
    if "damaged" in result.coverage.skipped:  # a file may only have been out of reach
        return done
    return done._replace(key=key(done.cell.has_page))


def _spelled(options: Options) -> list[object]:
    """The command line and Python have several ways to give nothing, and to give a list."""
    plain = (list(value) if isinstance(value, tuple) else value for value in options)
    return [None if value in ([], {}) else value for value in plain]


def folder_of(place: RunPlace) -> str:
    safe = re.sub(r"[^\w-]", "_", place.graph)[:60]
    # The checksum keeps apart names that differ only in what was replaced, or in case.
    graph = f"{safe or 'graph'}-{zlib.crc32(os.fsencode(place.graph)):08x}"
    return f"steps/{graph}/step{place.step}/rank{place.rank}"


def paths_in(options: Options) -> dict[str, PathLike]:
    given = {name: getattr(options, name) for name in _PATH_OPTIONS}
    return {name: x for name, x in given.items() if x and not isinstance(x, Graph)}


def files_in(options: Options) -> list[PathLike]:
    """Those that the options name, and the weights that lie beside a model."""
    files = list(paths_in(options).values())
    if options.model:
        from opdiff.frameworks.model_files import framework_of, parts_of

        model, weights = Path(options.model), Path(options.weights) if options.weights else None
        files += parts_of(framework_of(model, weights), model, weights)
    return files


def model_files(reference: Path, options: Options) -> list[str]:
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
    if (graph := graphs.get(key)) is None:
        if len(graphs) >= _GRAPHS_KEPT:
            graphs.clear()
        graph = graphs[key] = read_graph(options.graph, run, options.merge_slices)
    return options._replace(graph=graph)


def _summarised(result: Comparison, place: RunPlace) -> Finished:
    first = result.culprits[0] if result.culprits else None
    measured = result.tensor_table.values("stats", "skip")
    errors = sorted(min(error_of(x), NOT_FINITE) for x, skip in measured if x and not skip)
    error = errors[-1] if errors else None
    # Inputs and constants are often the same on both sides, and would hide all the rest.
    differing = errors[errors.count(0) :] or errors
    op, cause = (first.op, first.cause) if first else (None, None)
    cell = Cell(
        rank_of(op or "") or place.rank,
        place.graph,
        place.step,
        result.verdict,
        result.summary,
        op,
        cause,
        error,
        folder_of(place),
        len(result.certainty.unseen) if result.certainty else 0,
        "html" in result.files,
        differing[len(differing) // 2] if errors else None,
    )
    wrong = result.op_table.places("state", "culprit", "inherits")
    return Finished(cell, min(wrong, default=0), result.notes, outputs=result.outputs)
