"""The graph's operators matched with their files, and those that only the files know of."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run, mangle
from opdiff.core.tensor import Tensor

UNKNOWN = Port("", 0)


class Operators(NamedTuple):
    graph: Graph
    records: Mapping[str, OpRecord]  # by the graph's names
    ambiguous: dict[str, str]  # why an operator's file may be another's
    guessed: bool  # there was no graph
    notes: tuple[str, ...]


class _Records(Mapping[str, OpRecord]):
    """By their places in the run, which may keep them packed."""

    def __init__(self, run: Run, places: Mapping[str, int]) -> None:
        self._ops, self._places = run.ops, places

    def __getitem__(self, name: str) -> OpRecord:
        return self._ops[self._places[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def get(self, name: str, default: Any = None) -> Any:
        place = self._places.get(name)
        return default if place is None else self._ops[place]


def is_compiled(run: Run) -> bool:
    """Whether its names are a compiler's. Hi3403's simulator writes arrays, but of such names."""
    return run.is_device or any(op.path.lower().endswith(".dump") for op in run.ops[:1])


def compiled_away(graph: Graph, run: Run) -> str | None:
    """A node in `run` that the graph fused or removed, which shows that `run` is a framework's."""
    if is_compiled(run) or run.is_quantised:
        return None
    kept = set(map(mangle, graph.ops))
    originals = (name for op in graph.ops.values() for name in op.original_names)
    return next((name for name in originals if mangle(name) not in kept and run.find(name)), None)


def match_operators(actual: Run, reference: Run, graph: Graph | None) -> Operators:
    guessed, graph = graph is None, graph or Graph("", {})
    places = {name: place for name in graph.ops if (place := actual.place(name)) is not None}
    names = [record.name for record in actual.ops]
    known = {names[place] for place in places.values()}
    ambiguous = _settle_collisions(graph, actual, places) if len(known) < len(places) else {}
    others = [place for place, name in enumerate(names) if name not in known]
    strays = [actual.ops[place] for place in others]
    notes = []
    if strays and not guessed and actual.is_device:
        notes.append(
            Message(
                "pairing.strays", count=len(strays), total=len(actual.ops), example=strays[0].name
            )
        )
    places |= {names[place]: place for place in others}
    if guessed and not actual.is_device:  # a device's task numbers give its order
        strays = _in_reference_order(strays, reference)
    if guessed and is_compiled(reference) == is_compiled(actual):
        paired = {twin.name for twin in map(reference.counterpart, strays) if twin} | set(places)
        strays += [op for op in reference.ops if op.name not in paired]
    if strays:
        first_id = 1 + max((op.id for op in graph.ops.values()), default=-1)
        implied = _implied(strays, first_id, guessed, actual.is_device)
        graph = replace(graph, ops={**graph.ops, **{op.name: op for op in implied}})
    return Operators(graph, _Records(actual, places), ambiguous, guessed, tuple(notes))


def _in_reference_order(records: list[OpRecord], reference: Run) -> list[OpRecord]:
    """Where the files' own times do not say which ran first, the reference's may."""
    ordered: list[OpRecord] = []
    for _, group in groupby(records, attrgetter("timestamp")):
        alike = list(group)
        twins = map(reference.counterpart, alike) if alike[1:] else ()
        times = {n: twin.timestamp for n, twin in enumerate(twins) if twin}
        # A record with no counterpart keeps its place.
        moves = dict(zip(times, sorted(times, key=times.__getitem__), strict=True))
        ordered += [alike[moves.get(n, n)] for n in range(len(alike))]
    return ordered


def _settle_collisions(graph: Graph, run: Run, places: dict[str, int]) -> dict[str, str]:
    """`a/b` and `a_b` spell one file name. Only the type in it can still tell whose it is."""
    claims: dict[str, list[str]] = {}
    for name, place in places.items():
        claims.setdefault(run.ops[place].name, []).append(name)
    ambiguous: dict[str, str] = {}
    for names in (names for names in claims.values() if len(names) > 1):
        record = run.ops[places[names[0]]]
        owners = [name for name in names if mangle(graph.ops[name].type) == record.type]
        for name in names:
            if owners != [name]:
                del places[name]
        if len(owners) != 1:
            reason = Message("pairing.same_file_name", names=names)
            ambiguous |= dict.fromkeys(owners or names, reason)
    return ambiguous


def _implied(
    records: Iterable[OpRecord], first_id: int, guess_edges: bool, has_origins: bool
) -> Iterator[Op]:
    """An input probably comes from whichever operator last wrote to its address."""
    writers: dict[tuple[int, int], Port] = {}
    for number, record in enumerate(records, first_id):
        inputs = [UNKNOWN] * (max(record.inputs, default=-1) + 1)
        for slot, tensor in record.inputs.items():
            if isinstance(tensor, Tensor):
                inputs[slot] = writers.get((tensor.address, tensor.nbytes), UNKNOWN)
        origins = []
        outputs = [TensorInfo()] * (max(record.outputs, default=-1) + 1)
        for slot, tensor in record.outputs.items():
            if isinstance(tensor, Tensor):
                if tensor.origin and has_origins:
                    origins.append(tensor.origin.op)
                    # Only an output's header gives the axis order, which its copies need too.
                    outputs[slot] = TensorInfo(origin_layout=tensor.origin_layout)
                if tensor.address and guess_edges:
                    writers[tensor.address, tensor.nbytes] = Port(record.name, slot)
        originals = tuple(dict.fromkeys(origins)) or None
        yield Op(record.name, record.type, number, tuple(inputs), tuple(outputs), (), originals)
