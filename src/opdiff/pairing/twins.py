"""Twins: the same operator in two runs of one compiled model, or of one framework."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from opdiff.core.graph import Port
from opdiff.core.run import OpRecord, Run, Slots
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.pairing.operators import is_compiled
from opdiff.pairing.origins import CONVERSION_TYPES


class Twins:
    def __init__(self, actual: Run, reference: Run, guessed: bool) -> None:
        self._actual, self._reference = actual, reference
        self._same_kind = is_compiled(actual) == is_compiled(reference)
        # Between two frameworks' outputs, a graph says which answers which.
        self._by_name = guessed or is_compiled(actual)

    def among(self, records: Mapping[str, OpRecord]) -> dict[str, OpRecord]:
        candidates = records.items() if self._same_kind else ()
        return {name: twin for name, record in candidates if (twin := self._of(record))}

    def _of(self, record: OpRecord) -> OpRecord | None:
        """The reference's record of that name, unless it stands for something else."""
        twin = self._reference.counterpart(record)
        if twin is None or not (self._by_name or twin.inputs):
            return None
        if not self._actual.is_device:
            return twin
        # Each compilation numbers the conversions that it inserts afresh.
        if record.type in CONVERSION_TYPES and record.name.startswith("trans_"):
            return twin if self._same_compilation else None
        if _only_one_is_integer(record.inputs, twin.inputs) or _only_one_is_integer(
            record.outputs, twin.outputs
        ):
            return None  # it computes on quantised codes
        for slot, tensor in record.outputs.items():
            ours, theirs = _origin(tensor), _origin(twin.outputs.get(slot))
            if ours != theirs and slot in twin.outputs and self._differ(twin, ours, theirs):
                return None
        return twin

    def _differ(self, twin: OpRecord, ours: Port | None, theirs: Port | None) -> bool:
        """A fusion can keep its first member's name, and hold the result of its last."""
        if ours and theirs:
            return True
        origin, unfused = (ours, self._reference) if ours else (theirs, self._actual)
        member = unfused.find(origin.op) if origin else None
        return member is not None and member != unfused.counterpart(twin)

    @cached_property
    def _same_compilation(self) -> bool:
        """One run may have dumped fewer operators, but then it has none of its own."""
        fewer, more = sorted((self._actual, self._reference), key=lambda run: len(run.ops))
        return all(map(more.counterpart, fewer.ops))


def _origin(tensor: Tensor | Unreadable | None) -> Port | None:
    return tensor.origin if isinstance(tensor, Tensor) else None


def _only_one_is_integer(ours: Slots, theirs: Slots) -> bool:
    first, other = ours.get(0), theirs.get(0)
    if not (isinstance(first, Tensor) and isinstance(other, Tensor)):
        return False
    return {first.dtype.kind, other.dtype.kind} == {"int", "float"}
