"""Projections that one side computes in one product: their parts are joined on the other side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations

import numpy as np

from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Slots
from opdiff.core.summaries import no_values
from opdiff.core.tensor import Tensor
from opdiff.metrics.summarised import joined_summary
from opdiff.pairing.calls.paths import Modules
from opdiff.pairing.calls.records import call_of, split_inputs, tensors

_MOST_READERS = 6  # of one tensor, among which the parts of a product are sought


def with_parts_joined(
    records: list[OpRecord], own: Modules, other: Modules
) -> tuple[list[OpRecord], list[str]]:
    """`own` and `other` are the two sides' modules. Also returns the guesses in words."""
    groups = dict(_fused(own, other))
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


def _fused(own: Modules, other: Modules) -> Iterator[tuple[str, list[str]]]:
    """The other side's modules that are as wide as several of ours that read one tensor."""
    readers: dict[object, dict[object, list[str]]] = {}
    for path, record in own.items():
        if path not in other and (ends := _ends(record)):
            by_input = readers.setdefault((path.rpartition(".")[0], ends[0].shape[-1]), {})
            by_input.setdefault(ends[0].summary or ends[0].path, []).append(path)
    for path, record in other.items():
        if path not in own and (ends := _ends(record)):
            for alike in readers.get((path.rpartition(".")[0], ends[0].shape[-1]), {}).values():
                if parts := _adding_up(alike[:_MOST_READERS], own, ends[1].shape[-1]):
                    alike[:] = [x for x in alike if x not in parts]
                    yield path, parts
                    break


def _ends(record: OpRecord) -> tuple[Tensor, Tensor] | None:
    """The first input and the first result, if both have rows."""
    found = [x for slots in (record.inputs, record.outputs) for _, x in tensors(slots)[:1]]
    return (found[0], found[1]) if len(found) == 2 and all(x.shape for x in found) else None


def _adding_up(paths: list[str], own: Modules, width: int) -> list[str]:
    widths = {path: tensors(own[path].outputs)[0][1].shape[-1] for path in paths}
    tried = (x for count in range(len(paths), 1, -1) for x in combinations(paths, count))
    return list(next((x for x in tried if sum(map(widths.__getitem__, x)) == width), ()))


def _joined(parts: Sequence[OpRecord], path: str) -> OpRecord:
    first, call = parts[0], call_of(parts[0])
    ends = [(call_of(x).module or "").rpartition(".")[2] for x in parts]
    name = "+".join(ends).join(first.name.rsplit(ends[0], 1))
    inputs: Slots = {}
    outputs: Slots = {}  # going backward, the parts' results would have to be added up
    if call.phase == "forward":
        weights = _joined_slots([split_inputs(x)[1] for x in parts], 0)
        inputs, outputs = (
            {**split_inputs(first)[0], **weights},
            _joined_slots([x.outputs for x in parts], -1),
        )
    elif call.phase == "backward":
        inputs = _joined_slots([x.inputs for x in parts], -1)
    else:
        outputs = _joined_slots([x.outputs for x in parts], 0)
    members = tuple(x.name for x in parts)
    call = call._replace(module=path, members=members)
    return first._replace(name=name, inputs=inputs, outputs=outputs, call=call)


def _joined_slots(sides: Sequence[Slots], axis: int) -> Slots:
    found = {}
    for slot, first in tensors(sides[0]):
        parts = [x for side in sides if isinstance(x := side.get(slot), Tensor) and x.shape]
        rests = {(x.dtype, x.shape[1:] if axis == 0 else x.shape[:-1]) for x in parts}
        if len(parts) == len(sides) and len(rests) == 1 and first.size:
            shape = list(first.shape)
            shape[axis] = sum(x.shape[axis] for x in parts)
            has_values = all(x.has_values for x in parts)
            fetch = partial(_concatenated, parts, axis) if has_values else no_values
            whole = Tensor(first.path, 0, first.dtype, tuple(shape), fetch=fetch)
            found[slot] = whole._replace(summary=joined_summary(parts))
    return found


def _concatenated(parts: Sequence[Tensor], axis: int) -> bytes:
    return parts[0].dtype.encode(np.concatenate([x.read() for x in parts], axis)).tobytes()
