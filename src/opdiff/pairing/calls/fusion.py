"""Projections that one side computes in one product: their parts are joined on the other side."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Slots
from opdiff.core.summaries import no_values
from opdiff.core.tensor import Tensor
from opdiff.metrics.summarised import joined_summary
from opdiff.pairing.calls.records import call_of, split_inputs, tensors

_QKV, _GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_END_TO_END = {"qkv_proj": _QKV, "gate_up_proj": _GATE_UP}
# These may interleave the parts, by head or by rank. Statistics do not depend on the order.
_IN_ANY_ORDER = {"linear_qkv": _QKV, "query_key_value": _QKV, "linear_fc1": _GATE_UP}


def with_parts_joined(
    records: list[OpRecord], own: Collection[str], other: Collection[str]
) -> tuple[list[OpRecord], list[str]]:
    """`own` and `other` are the two sides' paths. Also returns the guesses in words."""
    groups: dict[str, list[str]] = {}
    for path in other:
        parent, dot, name = path.rpartition(".")
        parts = [parent + dot + x for x in _END_TO_END.get(name) or _IN_ANY_ORDER.get(name, ())]
        if parts and path not in own and all(x in own and x not in other for x in parts):
            groups[path] = parts
    if not groups:
        return records, []
    calls: dict[tuple[str | None, str], list[OpRecord]] = {}
    for record in records:
        calls.setdefault(call_of(record)[:2], []).append(record)
    names: dict[str | None, str] = {}
    placed: dict[str, OpRecord] = {}
    for path, parts in groups.items():
        for phase in ("forward", "backward", "parameters_grad"):
            for same in zip(*(calls.get((x, phase), ()) for x in parts), strict=False):
                whole = _joined(same, path)
                names |= {part.name: whole.name for part in same}
                # Others read the first part's result before the last part runs.
                place = (min if phase == "forward" else max)(same, key=lambda x: x.timestamp)
                placed[place.name] = whole
    kept = (placed.get(x.name, x) for x in records if x.name in placed or x.name not in names)
    ends = {path.rpartition(".")[2]: parts for path, parts in groups.items()}
    return (
        [x._replace(parent=names[x.parent]) if x.parent in names else x for x in kept],
        [
            Message("calls.fused", whole=name, parts=[x.rpartition(".")[2] for x in parts])
            for name, parts in ends.items()
        ],
    )


def _joined(parts: Sequence[OpRecord], path: str) -> OpRecord:
    first, call = parts[0], call_of(parts[0])
    join = partial(_joined_slots, path.rpartition(".")[2] in _END_TO_END)
    ends = [(call_of(x).module or "").rpartition(".")[2] for x in parts]
    name = "+".join(ends).join(first.name.rsplit(ends[0], 1))
    inputs: Slots = {}
    outputs: Slots = {}  # going backward, the parts' results would have to be added up
    if call.phase == "forward":
        weights = join([split_inputs(x)[1] for x in parts], 0)
        inputs, outputs = (
            {**split_inputs(first)[0], **weights},
            join([x.outputs for x in parts], -1),
        )
    elif call.phase == "backward":
        inputs = join([x.inputs for x in parts], -1)
    else:
        outputs = join([x.outputs for x in parts], 0)
    members = tuple(x.name for x in parts)
    call = call._replace(module=path, members=members)
    return first._replace(name=name, inputs=inputs, outputs=outputs, call=call)


def _joined_slots(is_ordered: bool, sides: Sequence[Slots], axis: int) -> Slots:
    found = {}
    for slot, first in tensors(sides[0]):
        parts = [x for side in sides if isinstance(x := side.get(slot), Tensor) and x.shape]
        rests = {(x.dtype, x.shape[1:] if axis == 0 else x.shape[:-1]) for x in parts}
        if len(parts) == len(sides) and len(rests) == 1 and first.size:
            shape = list(first.shape)
            shape[axis] = sum(x.shape[axis] for x in parts)
            has_values = is_ordered and all(x.has_values for x in parts)
            fetch = partial(_concatenated, parts, axis) if has_values else no_values
            whole = Tensor(first.path, 0, first.dtype, tuple(shape), fetch=fetch)
            found[slot] = whole._replace(summary=joined_summary(parts))
    return found


def _concatenated(parts: Sequence[Tensor], axis: int) -> bytes:
    return parts[0].dtype.encode(np.concatenate([x.read() for x in parts], axis)).tobytes()
