"""Which compared tensors hold the model's outputs, and which outputs none of them holds."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opdiff.core.graph import OUTPUT_TYPE, Graph, Port
from opdiff.core.moves import moved_inputs
from opdiff.core.optypes import Trait, traits
from opdiff.core.run import OpRecord, Run
from opdiff.core.tensor import Tensor
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.formats.calls import place_of

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model

_RESULT_NAME = re.compile(r"^(out|prob|pred|result|score)|logits?$|^y\d*$", re.IGNORECASE)
_INPUT_NAME = re.compile(r"^(input|x\d*$)", re.IGNORECASE)
_RESIZED = "shape_mismatch"  # such an output is there, and the verdict says what its shape means
_COPIES_TRIED = 4  # the last tensors of an output's size, which are read to see if they equal it


class Located(NamedTuple):
    readings: list[Reading]  # that hold outputs
    lacking: list[str]  # the outputs that the reference has, and that were not compared
    is_guess: bool = False  # no dataflow is known, so the reference's files suggested them


def located_outputs(flow: Flow, reference: Run, model: Model | None) -> Located:
    """Find the outputs by the best source: the graph, the model, or the reference's own files."""
    plan = flow.plan
    is_recording = any(place_of(port.op) for port in plan.outputs)
    if is_recording or plan.is_alone or any(x.call for x in reference.ops[:1]):
        return Located(flow.last_readings, [])  # pairing has listed what these lack, as `absent`
    is_compiled = not plan.edges_guessed and bool(flow.graph.name or not reference.graph)
    if is_compiled:
        return _in_graph(flow, reference)
    if reference.graph:
        return _in_reference(flow, reference, reference.graph, model)
    return _in_files(flow, reference)


def ends_that_users_read(flow: Flow, located: Located) -> list[Reading]:
    """Where the dump ends, if that stands for outputs that the reference does not show.

    Nobody reads the columns that a matrix product goes on to mix.
    """
    ends = [] if located.lacking else flow.last_readings
    if flow.plan.edges_guessed or {x.row.port for x in ends} <= set(flow.plan.outputs):
        return ends
    products = (op for op in flow.graph.order if traits(op.type) & Trait.MATRIX)
    mixed = flow.ancestors(port.op for op in products for port in op.inputs)
    return [each for each in ends if each.op not in mixed]


def _in_graph(flow: Flow, reference: Run) -> Located:
    graph, found, lacking = flow.graph, [], []
    for ports in _outputs_of(graph):
        if any(
            port in flow.witness and flow.rows[flow.witness[port]].skip == _RESIZED
            for port in ports
        ):
            continue
        places = list(_holders(graph, ports, flow.reading, flow.plan.constants))
        found += [reading for _, reading in places if reading]
        if any(
            not reading and _has_reference(graph, reference, (*ports, port))
            for port, reading in places
        ):
            lacking.append(str(ports[0]))
    return Located(found, lacking)


def _has_reference(graph: Graph, reference: Run, ports: Iterable[Port]) -> bool:
    ops = (graph.ops[port.op] for port in ports if port.op in graph.ops)
    return any(reference.find(name) for op in ops for name in (op.name, *op.original_names))


def _in_reference(flow: Flow, reference: Run, graph: Graph, model: Model | None) -> Located:
    by_origin: dict[Port, Reading] = {}
    for reading in flow.readings.values():
        if (origin := reading.row.origin) and (record := reference.find(origin.op)):
            by_origin[Port(record.name, origin.slot)] = reading
    if model:
        values = (x for x in model.network.outputs if x in model.varying)
        outputs = [[model.ports[value]] for value in values]
    else:
        outputs = _outputs_of(graph)
    found: list[Reading] = []
    lacking, resized = [], {row.origin for row in flow.rows if row.skip == _RESIZED}
    for ports in filter(resized.isdisjoint, outputs):
        places = [x for _, x in _holders(graph, ports, by_origin.get, flow.plan.constants)]
        found += filter(None, places)
        if not all(places) and reference.find(ports[0].op):
            lacking.append(str(ports[0]))
    return Located(found, lacking)


def _outputs_of(graph: Graph) -> list[list[Port]]:
    """For each output, the ports that may be it.

    Where a graph does not state them, any result of a last operator will do: some are scratch.
    """
    if any(op.type == OUTPUT_TYPE for op in graph.ops.values()):
        return [[port] for port in graph.outputs]
    by_op: dict[str, list[Port]] = {}
    for port in graph.outputs:
        by_op.setdefault(port.op, []).append(port)
    return list(by_op.values())


def _holders(
    graph: Graph,
    ports: list[Port],
    reading_of: Callable[[Port], Reading | None],
    constants: frozenset[str],
) -> Iterator[tuple[Port, Reading | None]]:
    """The nearest compared tensors, back past operators that only move values.

    A way that ends in no compared tensor gives its last port, with None.
    """
    pending = [port for port in ports if reading_of(port)] or ports[:1]
    seen = set(pending)
    for port in pending:
        op = graph.ops.get(port.op)
        if reading := reading_of(port):
            yield port, reading
        elif op is None or port.op in constants:
            continue
        elif sources := moved_inputs(op):
            pending += [each for each in sources if each not in seen]
            seen.update(sources)
        else:
            yield port, None


def _in_files(flow: Flow, reference: Run) -> Located:
    """Locate the outputs as the reference's last tensors, where no dataflow is known."""
    by_name: dict[str, list[Reading]] = {}
    for reading in filter(None, map(flow.reading, flow.witness)):
        if (origin := reading.row.origin) and (record := reference.find(origin.op)):
            by_name.setdefault(record.name, []).append(reading)
    found, lacking = [], []
    for record in _last_records(reference):
        # A fused operator may have its first node's name, and that node did run.
        has_run = any(map(flow.reading, flow.ports.get(record.name, ())))
        if readings := by_name.get(record.name) or _copy_of(flow, record):
            found += readings
        elif not has_run:
            lacking.append(record.name)
    return Located(found, lacking, is_guess=True)


def _last_records(reference: Run) -> list[OpRecord]:
    """The last records to run, by time or else by name: `layer9` follows `layer8`."""
    records = [record for record in reference.ops if record.outputs]
    latest = max((record.timestamp for record in records), default=0)
    last = [record for record in records if record.timestamp == latest]
    if named := [record for record in last if _RESULT_NAME.search(record.name)]:
        return named
    by_stem = {re.sub(r"\d+", "", record.name): record for record in last}
    return [record for record in by_stem.values() if not _INPUT_NAME.match(record.name)]


def _copy_of(flow: Flow, record: OpRecord) -> list[Reading]:
    """A compared tensor whose reference has the same values, as before an Identity or a Reshape."""
    tensor = record.outputs.get(0)
    if not isinstance(tensor, Tensor) or tensor.summary:
        return []
    earlier = (x for x in reversed(flow.readings.values()) if not x.stats.summarised)
    for reading in islice((x for x in earlier if math.prod(x.shape) == tensor.size), _COPIES_TRIED):
        if np.array_equal(reading.sides()[1].ravel(), tensor.read().ravel()):
            return [reading]
    return []
