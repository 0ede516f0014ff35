"""Two single files answer each other, whatever they are called."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run, Slots, mangle
from opdiff.core.tensor import Tensor
from opdiff.formats.loose import SUFFIXES

if TYPE_CHECKING:
    from opdiff.core.result import Direction

Which = tuple["Direction", int]


def which_tensor(input: int | None, output: int | None) -> Which | None:
    if input is not None and output is not None:
        raise OpdiffError(Message("pairing.input_or_output"))
    if input is not None:
        return "input", input
    return None if output is None else ("output", output)


def slots_of(record: OpRecord, direction: Direction) -> Slots:
    return record.inputs if direction == "input" else record.outputs


def held(record: OpRecord) -> list[Which]:
    directions: tuple[Direction, ...] = ("output", "input")
    return [(way, slot) for way in directions for slot in sorted(slots_of(record, way))]


def choose(
    record: OpRecord, other: OpRecord, wanted: Which | None = None, like: Which | None = None
) -> Which:
    """The tensor of `record` that is meant. `like` is the one chosen from `other`, if any."""
    choices = held(record)
    if record.damage or not choices:
        raise OpdiffError(record.damage or Message("pairing.no_tensor", path=record.path))
    is_array = len(choices) == 1 and record.path.lower().endswith(SUFFIXES)
    if wanted and not is_array:
        if wanted not in choices:
            listed = ", ".join(f"{direction} {slot}" for direction, slot in choices)
            raise OpdiffError(
                Message(
                    "pairing.no_such_slot",
                    path=record.path,
                    direction=wanted[0],
                    slot=wanted[1],
                    held=listed,
                )
            )
        return wanted
    theirs = [like] if like else held(other)
    for slot, tensor in record.outputs.items():
        origin = tensor.origin if isinstance(tensor, Tensor) else None
        if origin and mangle(origin.op) == mangle(other.name) and origin.slot in other.outputs:
            return "output", slot
    return theirs[0] if len(theirs) == 1 and theirs[0] in choices else choices[0]


def as_twins(actual: Run, reference: Run) -> tuple[Run, Run]:
    """Two dumps pair slot by slot. A single tensor is compared with one of the other file's."""
    (ours,), (theirs,) = actual.ops, reference.ops
    counts = len(held(ours)), len(held(theirs))
    notes = actual.notes
    if min(counts) == 1:
        which = choose(ours, theirs)
        if counts[0] > 1:
            notes += (Message("pairing.only_one_compared", direction=which[0], slot=which[1]),)
        ours, theirs = _only(ours, which, which), _only(theirs, choose(theirs, ours), which)
    theirs = theirs._replace(name=ours.name, exact_name=ours.exact_name)
    return (
        replace(actual, ops=[ours], is_device=True, notes=notes),
        replace(reference, ops=[theirs], is_device=True),
    )


def _only(record: OpRecord, which: Which, place: Which) -> OpRecord:
    tensor = slots_of(record, which[0])[which[1]]
    slots = {place[1]: tensor._replace(origin=None) if isinstance(tensor, Tensor) else tensor}
    is_input = place[0] == "input"
    return record._replace(inputs=slots if is_input else {}, outputs={} if is_input else slots)
