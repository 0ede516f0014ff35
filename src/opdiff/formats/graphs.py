"""Reading a compiled model's graph from any of its files, and writing it as ATC's JSON."""

import os
import re
from collections import Counter
from importlib import import_module
from pathlib import Path

from opdiff.core.errors import DamagedFile, OpdiffError
from opdiff.core.files import PathLike, publish
from opdiff.core.graph import Graph, Op, Port
from opdiff.core.messages import Message
from opdiff.core.run import Run
from opdiff.formats import model_def, slices, tree
from opdiff.formats.model_def import NotAGraph, Section
from opdiff.formats.subgraphs import flattened

# By a file's first bytes. Each module has `read(path) -> (name, sections)`.
_READERS = {"om": rb"IMOD|PICO", "atc_json": rb"(\xef\xbb\xbf)?\s*[{\[]", "ge_text": rb""}
_GRAPH_NAME = re.compile(r"[^.].*\.(json|om)|ge_proto_.*\.txt", re.IGNORECASE)
_STRAYS = 4  # the runtime dumps a few operators of its own


def read_graph(path: PathLike, run: Run | None = None, merge_slices: bool = True) -> Graph:
    """The graph in a file or, of the graphs in a folder, the one that holds `run`'s operators."""
    graph = (_pick if os.path.isdir(path) else _read_file)(path, run, merge_slices)
    if run and run.is_device:
        _check_fit(graph, run)
    return graph


def _check_fit(graph: Graph, run: Run) -> None:
    """With another run's graph, tensors pair wrongly and sound operators get the blame."""
    dumped, found = sum(not op.damage for op in run.ops), _dumped([*graph.ops.values()], run)
    if dumped - found > max(found, _STRAYS):
        raise OpdiffError(
            Message(
                "graph_files.other_compilation",
                graph=graph.path,
                found=found,
                dumped=dumped,
                run=run.path,
            )
        )


class ParsedGraph(os.PathLike[str]):
    """The path of a graph's file, with what it holds. Parsing it needs no run."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.name, self.sections = _parse(path)

    def __fspath__(self) -> str:
        return self._path


def parsed(graph: PathLike | Graph | None) -> PathLike | Graph | None:
    """For `read_graph`, with as much as can be done before the run is known."""
    if graph is None or isinstance(graph, Graph) or os.path.isdir(graph):
        return graph
    return ParsedGraph(os.fspath(graph))


def _parse(path: str) -> tuple[str, list[Section]]:
    try:
        with open(path, "rb") as file:
            head = file.read(4096)
        module = next(name for name, start in _READERS.items() if re.match(start, head))
        if module != "om":  # whose size is mostly weights
            model_def.check_size(os.path.getsize(path))
        name, sections = import_module(f"opdiff.formats.{module}").read(path)
        if not any(members for _, members in sections):
            raise NotAGraph(Message("graph_files.no_operators"))
    except OSError as error:
        raise OpdiffError(Message("formats.bad_path", path=path, cause=error.strerror)) from error
    except DamagedFile as error:
        advice = Message("graph_files.kinds")
        raise type(error)(
            Message("graph_files.unusable", path=path, cause=error, advice=advice)
        ) from error
    return name, sections


def _read_file(path: PathLike, run: Run | None, merge_slices: bool) -> Graph:
    file = path if isinstance(path, ParsedGraph) else ParsedGraph(os.fspath(path))
    name, sections = file.name, list(file.sections)
    if merge_slices:
        sections = [(graph, _without_slices(members)) for graph, members in sections]
    graph_names = tuple(graph for graph, _ in sections)
    sections[1:] = [(x, [op._replace(subgraph=x) for op in ops]) for x, ops in sections[1:]]
    ops = flattened(_one_name_space(sections, run), run)
    return Graph(name or graph_names[0], ops, graph_names, os.fspath(path))


def write_graph(graph: Graph, path: PathLike) -> None:
    from opdiff.formats import atc_json

    publish(Path(path), atc_json.encode(graph))


def is_graph_name(name: str) -> bool:
    return _GRAPH_NAME.fullmatch(name) is not None


def _without_slices(ops: list[Op]) -> list[Op]:
    """The slices of an operator as one operator, named as their merged dump is."""
    renamed = {op.name: whole for op in ops if (whole := slices.whole_name(op.name)) != op.name}
    if not renamed:
        return ops
    pieces = Counter(renamed.values())
    merged: dict[str, Op] = {}
    for op in _renamed(ops, renamed):
        if pieces[op.name] > 1:  # the shapes are those of one slice
            outputs, inputs = (
                tuple(info._replace(shape=None, origin_shape=None) for info in infos)
                for infos in (op.outputs, op.input_infos)
            )
            op = op._replace(outputs=outputs, input_infos=inputs)
        if op.originals:
            op = op._replace(originals=tuple(dict.fromkeys(map(slices.whole_name, op.originals))))
        merged.setdefault(op.name, op)
    return [*merged.values()]


def _renamed(ops: list[Op], new: dict[str, str]) -> list[Op]:
    return [
        op._replace(
            name=new.get(op.name, op.name),
            inputs=tuple(Port(new.get(name, name), slot) for name, slot in op.inputs),
        )
        for op in ops
    ]


def _one_name_space(sections: list[Section], run: Run | None) -> dict[str, Op]:
    """Where subgraphs share a name, the one most dumped keeps it; others get `subgraph/name`."""
    order = list(range(len(sections)))
    if run and len(sections) > 1:
        order.sort(key=lambda i: -_dumped(sections[i][1], run) / (len(sections[i][1]) or 1))
    taken: set[str] = set()
    unique: dict[int, list[Op]] = {}
    for index in order:
        graph, ops = sections[index]
        own = {op.name for op in ops}
        clashes = {}
        for name in own & taken:
            clashes[name] = f"{graph}/{name}"
            if clashes[name] in taken or clashes[name] in own:
                clashes[name] = f"{graph}#{index}/{name}"
        if clashes:
            ops = [
                op._replace(originals=op.original_names) if op.name in clashes else op for op in ops
            ]
            ops = _renamed(ops, clashes)
        unique[index] = ops
        taken.update(own, clashes.values())
    return {op.name: op for index in sorted(unique) for op in unique[index]}


def _dumped(ops: list[Op], run: Run) -> int:
    return sum(run.place(op.name) is not None for op in ops)


def _pick(folder: PathLike, run: Run | None, merge_slices: bool) -> Graph:
    paths = [
        os.path.join(parent, name)
        for parent, files, _ in tree.walk(folder)
        for name in sorted(filter(is_graph_name, files), key=tree.numeric_order)
    ]
    # GE saves each graph after every pass, and only the last, Build, is what ran.
    stages = [
        p for p in paths if p.lower().endswith(".txt") and "build" not in Path(p).name.lower()
    ]
    finals = sorted({*paths} - {*stages}, key=tree.numeric_order)
    for candidates in (finals, stages):
        best = _best(candidates, run, merge_slices)
        if not best:
            continue
        if candidates is finals and any(_outline(graph) != _outline(best[0]) for graph in best):
            choices = tree.choices([graph.path for graph in best])
            raise OpdiffError(Message("graph_files.several_fit", folder=folder, choices=choices))
        return best[-1]
    if run and paths:
        raise OpdiffError(Message("graph_files.none_fits", folder=folder, run=run.path))
    raise OpdiffError(
        Message("graph_files.empty_folder", folder=folder, advice=Message("graph_files.kinds"))
    )


def _best(paths: list[str], run: Run | None, merge_slices: bool) -> list[Graph]:
    """The graphs that fit `run` best, equally. Without a run, all fit."""
    best: list[Graph] = []
    top = (0, False, 0)
    damage = None
    for path in paths:
        try:
            graph = _read_file(path, run, merge_slices)
        except NotAGraph:
            continue
        except OpdiffError as error:
            damage = error
            continue
        fit = _fit(graph, run) if run else (1, False, 0)
        if fit[0] and fit >= top:
            best, top = [*best, graph] if fit == top else [graph], fit
    if damage and not (run and top[0] >= len(run.ops)):
        raise damage  # the unreadable one may be the right one
    return best


def _fit(graph: Graph, run: Run) -> tuple[int, bool, int]:
    """Most dumped operators first, then the name of the dump's folder, then fewest others."""
    folders = Path(run.path).absolute().parts
    is_named = any(name in folders for name in (graph.name, *graph.graph_names))
    return _dumped([*graph.ops.values()], run), is_named, -len(graph.ops)


def _outline(graph: Graph) -> list[object]:
    return [(op.name, op.inputs, op.originals, op.outputs) for op in graph.ops.values()]
