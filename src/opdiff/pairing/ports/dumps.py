"""msprobe's dumps of tensors: the modules of two ports pair by their values."""

from __future__ import annotations

from collections.abc import Sequence

from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor
from opdiff.pairing.calls.alignment import Alignment
from opdiff.pairing.calls.records import call_of, split_inputs, tensors
from opdiff.pairing.ports.counterparts import answered, are_ports, counterparts
from opdiff.pairing.ports.streams import Spot
from opdiff.pairing.ports.weight_pairing import Holdings, Owner, WeightPairing, modules_by_weights


def by_values(
    actual: Sequence[OpRecord], reference: Sequence[OpRecord], named: Alignment
) -> Alignment:
    """`named`, unless these are two ports that saved their tensors. Functions stay as `named`."""
    if not all(map(_has_values, (actual, reference))):
        return named
    ours, theirs = ([x for x in side if _passes_tokens(x)] for side in (actual, reference))
    if not are_ports(ours, theirs):
        return named
    sides = _holdings(actual), _holdings(reference)
    found = counterparts(ours, theirs, modules_by_weights(*sides))
    WeightPairing(*sides, found)
    twins = {x: twin for x, twin in named.twins.items() if call_of(twin).module is None}
    records = []
    for record in actual:
        call = call_of(record)
        if call.module is not None:
            record, twin = answered(record, found.answers)
            answer = found.answers.get(Spot(record.name, "outputs", min(twin.outputs, default=0)))
            name = answer.mosaic.patches[0].spot.op if answer else record.name
            twins[record.name] = twin._replace(name=name, call=call._replace(arguments={}))
            if call.phase == "parameters_grad":
                record = record._replace(outputs={k: record.outputs[k] for k in twin.outputs})
        records.append(record)
    functions = [x for x in named.theirs if call_of(x).module is None]
    modules = [x for x in twins.values() if call_of(x).module is not None]
    return Alignment(records, [*functions, *modules], twins, found.notes, found.doubts)


def _passes_tokens(record: OpRecord) -> bool:
    call = call_of(record)
    return call.module is not None and call.phase != "parameters_grad"


def _has_values(records: Sequence[OpRecord]) -> bool:
    results = (x for record in records if _passes_tokens(record) for x in record.outputs.values())
    return all(x.has_values or not x.size for x in results if isinstance(x, Tensor))


def _holdings(records: Sequence[OpRecord]) -> Holdings:
    """A dump lists a module's weights, and their gradients, in the order of their names."""
    held: dict[Owner, dict[str, tuple[Spot, Tensor]]] = {}
    later: dict[Spot, dict[str, tuple[Spot, Tensor]]] = {}
    for record in records:
        owner = 0, call_of(record).module or ""
        if owner not in held and (weights := tensors(split_inputs(record)[1])):
            held[owner] = {
                str(number - len(weights)): (Spot(record.name, "inputs", slot), x)
                for number, (slot, x) in enumerate(weights)
            }
        elif call_of(record).phase == "parameters_grad":
            gradients = tensors(record.outputs)
            for (weight, _), (slot, x) in zip(
                held.get(owner, {}).values(), gradients, strict=False
            ):
                own = later.setdefault(weight, {})
                own[f".grad.{len(own)}"] = Spot(record.name, "outputs", slot), x
    return Holdings(held, later)
