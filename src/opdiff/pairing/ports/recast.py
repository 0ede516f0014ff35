"""The reference's recording in the form of the port's, so that the two pair name for name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opdiff.core.calls import CallRecord, is_on_rank, rank_of
from opdiff.core.graph import Graph, Op, Port
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run
from opdiff.core.tensor import Tensor
from opdiff.formats import calls
from opdiff.pairing.calls.records import tensors
from opdiff.pairing.ports.counterparts import Answer, Counterparts, answered, counterparts
from opdiff.pairing.ports.streams import Spot
from opdiff.pairing.ports.weight_pairing import Holdings, Owner, WeightPairing, modules_by_weights


class Recast(NamedTuple):
    actual: Run  # without padding, and with quantised weights as their values
    reference: Run  # with the operators and the shapes of `actual`
    original: Run  # the reference as it was recorded
    found: Counterparts
    quantised: Sequence[str]  # the weights that are held as codes
    faults: Mapping[str, tuple[str, str]]  # by operator: the cause and its evidence

    def answers(self, graph: Graph) -> dict[Port, Answer]:
        """For each of our outputs that has a counterpart, in the order of the graph."""
        ports = (Port(op.name, slot) for op in graph.order for slot in range(len(op.outputs)))
        found = ((x, self.found.answers.get(Spot(x.op, "outputs", x.slot))) for x in ports)
        return {port: answer for port, answer in found if answer and not answer.is_share}


def module_calls(run: Run) -> list[OpRecord]:
    """A recording's calls of modules, in the form of msprobe's."""
    assert run.graph
    found = []
    for record in run.ops:
        if (place := calls.place_of(record.name)) and place.side in ("forward", "backward"):
            named = run.graph.ops[record.name].attrs.get(calls.KEYWORDS)
            keywords = {k: str(x) for k, x in enumerate(named if type(named) is list else ()) if x}
            module = calls.module_of(place.call).partition(".")[2]
            call = CallRecord(module, place.side, keywords=keywords)
            found.append(record._replace(call=call))
    return found


def recast(actual: Run, reference: Run) -> Recast:
    assert actual.graph and reference.graph
    sides = _holdings(actual), _holdings(reference)
    found = counterparts(module_calls(actual), module_calls(reference), modules_by_weights(*sides))
    answers, weights = found.answers, WeightPairing(*sides, found)
    for record in actual.ops:  # the code between modules is known by the call that it feeds
        if (place := calls.place_of(record.name)) and place.side in ("input", "grad"):
            reader = place.call if place.side == "input" else calls.backward_of(place.call)
            if answer := answers.get(Spot(reader, "inputs", place.slot)):
                answers[Spot(record.name, "outputs", 0)] = answer
    ours, theirs = zip(*(answered(record, answers) for record in actual.ops), strict=True)
    ops = dict(actual.graph.ops)
    for name, op in ops.items():  # a replay takes the reference's settings
        if answer := answers.get(Spot(name, "outputs", 0)):
            ops[name] = op._replace(attrs=_settings(op, answer, reference.graph))
    faults = dict(weights.faults)
    for spot in (x for stream in found.unreduced for x in stream.spots):
        faults[spot.op] = "no_reduction", Message("ports.no_reduction")
    kept = [x for x in theirs if x.inputs or x.outputs]
    twin = replace(reference, ops=kept, graph=replace(actual.graph, ops=ops))
    return Recast(replace(actual, ops=ours), twin, reference, found, weights.quantised, faults)


def _settings(op: Op, answer: Answer, theirs: Graph) -> Mapping[str, Any]:
    """Its counterpart's. Sizes and modes say nothing of another class, or of a fused or cut one."""
    patch, is_split = answer.mosaic.patches[0], is_on_rank(op.name)
    twin = theirs.ops[patch.port.op if patch.port.op in theirs.ops else patch.spot.op]
    is_alike = twin.type == op.type and patch.width == answer.mosaic.width and not is_split
    return {name: x for name, x in twin.attrs.items() if is_alike or isinstance(x, float)}


def _holdings(run: Run) -> Holdings:
    assert run.graph
    values = {
        x.name: (Spot(x.name, "outputs", slot), tensor)
        for x in run.ops
        if x.type in ("Variable", calls.GRADIENT, *calls.AFTER_BACKWARD)
        for slot, tensor in tensors(x.outputs)
    }
    weights = {name: x for name, x in values.items() if run.graph.ops[name].type == "Variable"}
    owners = [(name.rpartition(".")[0], name) for name in weights]
    callers = {x.parent for x in run.ops}
    for op in run.graph.ops.values():  # a tied weight is named after only one of its modules
        if (place := calls.place_of(op.name)) and place.side == "forward":
            read = () if op.name in callers else (x.op for x in op.inputs if x.op in weights)
            owners += [
                (calls.module_of(op.name), x) for x in read if rank_of(x) == rank_of(op.name)
            ]
    held: dict[Owner, dict[str, tuple[Spot, Tensor]]] = {}
    for module, name in owners:
        own = held.setdefault((rank_of(module), module.partition(".")[2]), {})
        own.setdefault(name.rpartition(".")[2], weights[name])
    later: dict[Spot, dict[str, tuple[Spot, Tensor]]] = {}
    for name in (x for x in values if x not in weights):
        cut = max(name.rfind(".grad"), name.rfind(".step."))
        later.setdefault(Spot(name[:cut], "outputs", 0), {})[name[cut:]] = values[name]
    return Holdings(held, later)
