"""What the steps of the alignment ask of a record."""

from __future__ import annotations

import re
from collections.abc import Sequence

from opdiff.core.calls import CallRecord
from opdiff.core.run import OpRecord, Run, Slots
from opdiff.core.tensor import Tensor

_RECORDED_CALL = re.compile(r"model(?:\.(.+))?\.(forward|backward)\.\d+")
_RECORDED_GRADIENT = re.compile(r"(model\.(.+))\.([^.]+)\.grad((?:\.\d+)?)")


def call_of(record: OpRecord) -> CallRecord:
    assert record.call
    return record.call


def tensors(slots: Slots) -> list[tuple[int, Tensor]]:
    return [(slot, tensor) for slot, tensor in slots.items() if isinstance(tensor, Tensor)]


def sizes(slots: Slots) -> tuple[int, ...]:
    return tuple([tensor.size for tensor in slots.values() if isinstance(tensor, Tensor)])


def split_inputs(record: OpRecord) -> tuple[Slots, Slots]:
    """What the call was given, and its module's parameters."""
    if (first := call_of(record).first_weight) is None:
        return record.inputs, {}
    slots = record.inputs.items()
    return {k: x for k, x in slots if k < first}, {k: x for k, x in slots if k >= first}


def recorded_module(name: str) -> str | None:
    found = _RECORDED_CALL.fullmatch(name)
    return found[1] if found else None


def calls_in(run: Run) -> Sequence[OpRecord]:
    """The records that are calls. Those of `opdiff.record` are given msprobe's form."""
    if all(record.call for record in run.ops[:1]):
        return run.ops
    found: dict[str, OpRecord] = {}
    gradients: dict[str, dict[str, OpRecord]] = {}
    for record in run.ops:
        if named := _RECORDED_CALL.fullmatch(record.name):
            call = CallRecord(named[1] or "", "forward" if named[2] == "forward" else "backward")
            if call.module:  # msprobe has no entry for the model itself
                found[record.name] = record._replace(call=call)
        elif named := _RECORDED_GRADIENT.fullmatch(record.name):
            name = f"{named[1]}.parameters_grad{named[4] or '.0'}"
            (own := gradients.setdefault(name, {}))[named[3]] = record
            outputs = [tensor for key in sorted(own) for tensor in own[key].outputs.values()]
            call = CallRecord(named[2], "parameters_grad")
            found[name] = record._replace(name=name, outputs=dict(enumerate(outputs)), call=call)
    return list(found.values())
