"""Old PyTorch dumps in HDF5: the k-th call of an operator answers its k-th call over there."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from opdiff.compat.hdf5 import Hdf5Run
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor, Unreadable

_BACKEND = re.compile(r"^(Npu|Cudnn|Thnn)")
_OPERATORS = {
    "NativeBatchNormBackward": "NpuBatchNormBackward",
    "ThnnConvDepthwise2DBackward": "NpuConvolutionBackward",
}
_PARAMETERS = {"epsilon": "eps", "self": "input"}


def as_twins(actual: Hdf5Run, reference: Hdf5Run) -> Hdf5Run:
    """The reference, with each call and tensor named and numbered as its counterpart."""
    # Without inputs, the NPU's operators were fed the reference's, in the reference's order.
    by_order = not any(record.inputs for record in actual.ops)
    ours = dict(_keyed(actual, by_order))
    records, datasets = [], {}
    for key, record in _keyed(reference, by_order):
        twin = ours.get(key)
        name = twin.name if twin else f"{record.name} of the reference"
        slots: dict[str, dict[int, Tensor | Unreadable]] = {"input": {}, "output": {}}
        for role, tensors in (("input", record.inputs), ("output", record.outputs)):
            places = _places(actual, twin, role) if twin else {}
            spare = len(places)
            theirs = _places(reference, record, role)
            aliases = {_alias(path): slot for path, slot in places.items() if path not in theirs}
            for path, slot in theirs.items():
                place = places.get(path, aliases.pop(_alias(path), spare))
                spare += place == spare
                slots[role][place] = tensors[slot]
                datasets[name, role, place] = reference.datasets[record.name, role, slot]
        records.append(record._replace(name=name, inputs=slots["input"], outputs=slots["output"]))
    return replace(reference, ops=records, datasets=datasets, is_device=actual.is_device)


def _keyed(run: Hdf5Run, by_order: bool) -> Iterator[tuple[tuple[str, int], OpRecord]]:
    calls: Counter[str] = Counter()
    for record in run.ops:
        kind = _BACKEND.sub("Npu", _OPERATORS.get(record.type, record.type))
        yield (kind, record.timestamp if by_order else calls[kind]), record
        calls[kind] += 1


def _places(run: Hdf5Run, record: OpRecord, role: str) -> dict[str, int]:
    """Each tensor's slot, by the part of its path after /op/order/role/."""
    slots = record.inputs if role == "input" else record.outputs
    return {run.datasets[record.name, role, slot].split("/", 4)[-1]: slot for slot in slots}


def _alias(path: str) -> str:
    parent, _, name = path.rpartition("/")
    return f"{parent}/{_PARAMETERS.get(name, name)}"
