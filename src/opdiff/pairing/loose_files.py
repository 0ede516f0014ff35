"""Files as runtimes save them: named after the model's tensors, or numbered as its outputs."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opdiff.core.dtypes import BY_NAME
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Port
from opdiff.core.layouts import show
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run, mangle
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.loose import is_raw
from opdiff.pairing.lone_files import Which, choose, slots_of
from opdiff.pairing.shapes import logical_view

# msame's MODEL_output_0, ais_bench's INPUT_0, and numpy.savez's arr_0.
_NUMBER = re.compile(r"(?:_|output)([0-9]{1,6})$")
# What ATC's --output_type, and a runtime with no 64-bit integers, make of an output.
_NARROWER = {"float32": "float16", "float64": "float32", "int64": "int32"}


def by_node(run: Run, tensors: Mapping[str, Port], outputs: Sequence[Port], other: Run) -> Run:
    """A loose run, with each file under the node that makes it.

    `tensors` are the model's, by name. Raw files take their shapes from the `other` run.
    """
    ports = _by_name(run.ops, tensors, other)
    notes = list(run.notes)
    if not set(outputs) & set(ports.values()):
        numbered = _by_number([x for x in run.ops if x.name not in ports], outputs, other)
        ports |= numbered
        if numbered:
            notes.append(Message("loose.in_order", names=list(numbered)))
    records: dict[str, OpRecord] = {}
    for record in run.ops:
        if not (port := ports.get(record.name)):
            if not is_raw(record):
                records.setdefault(record.name, record)
            continue
        tensor = record.outputs[0]
        if is_raw(record):
            if not (like := _at(other, port)):
                continue
            tensor, remark = _shaped(record.path, like)
            notes += [remark] if remark else []
        is_exact = record.exact_name or port.op != record.name
        known = records.get(port.op, record._replace(name=port.op, outputs={}, exact_name=is_exact))
        if port.slot in known.outputs:
            raise OpdiffError(
                Message("loose.twice", first=known.path, second=record.path, name=record.name)
            )
        records[port.op] = known._replace(outputs={**known.outputs, port.slot: tensor})
    if not records:
        raise OpdiffError(Message("loose.no_shape", path=run.ops[0].path))
    return replace(run, ops=list(records.values()), notes=tuple(notes))


def with_shapes(
    ours: OpRecord, theirs: OpRecord, wanted: Which | None = None
) -> tuple[tuple[OpRecord, OpRecord], str]:
    """Two single files, of which a raw one takes the other's shape; and a remark about that."""
    if is_raw(ours) == is_raw(theirs):
        return (ours, theirs), ""
    raw, other = (ours, theirs) if is_raw(ours) else (theirs, ours)
    direction, slot = choose(other, raw, wanted)
    if isinstance(like := slots_of(other, direction)[slot], Unreadable):
        raise OpdiffError(like.reason)
    tensor, remark = _shaped(raw.path, like)
    whole = raw._replace(outputs={0: tensor})
    return ((whole, theirs) if raw is ours else (ours, whole)), remark


def _shaped(path: str, like: Tensor) -> tuple[Tensor, str]:
    """A raw file in the shape of `like`, and a remark if its dtype had to be another."""
    view, size = logical_view(like), os.path.getsize(path)
    shape = view.shape if view else like.shape
    for name in (like.dtype.name, _NARROWER.get(like.dtype.name)):
        if name and (tensor := Tensor(path, 0, BY_NAME[name], shape)).nbytes == size:
            is_same = tensor.dtype is like.dtype
            return tensor, "" if is_same else Message("loose.narrower", path=path, dtype=name)
    needed = like._replace(shape=shape).nbytes
    raise OpdiffError(
        Message(
            "loose.raw_size",
            path=path,
            size=size,
            dtype=like.dtype,
            shape=show(shape),
            needed=needed,
        )
    )


def _by_name(ops: Sequence[OpRecord], tensors: Mapping[str, Port], other: Run) -> dict[str, Port]:
    """A name can be one node's and another's tensor's. The reading that fits more files wins."""
    nodes = {*(port.op for port in tensors.values()), *(x.name for x in other.ops)}
    spellings = set(map(mangle, nodes))
    as_nodes = {x.name: Port(x.name, 0) for x in ops if mangle(x.name) in spellings}
    shared = Counter(map(_in_a_file_name, tensors))
    spelled = {key: x for name, x in tensors.items() if shared[key := _in_a_file_name(name)] == 1}
    found = {x.name: tensors.get(x.name) or spelled.get(_in_a_file_name(x.name)) for x in ops}
    as_tensors = {name: port for name, port in found.items() if port}
    return as_nodes | as_tensors if len(as_tensors) > len(as_nodes) else as_tensors | as_nodes


def _in_a_file_name(name: str) -> str:
    """Each dumper has its own way with `/` and `:`."""
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _by_number(ops: Sequence[OpRecord], outputs: Sequence[Port], other: Run) -> dict[str, Port]:
    """Only if the files are numbered from 0 like the outputs, and arrays have their shapes."""
    numbered = [(int(found[1]), x) for x in ops if (found := _NUMBER.search(x.name))]
    counts = Counter(number for number, _ in numbered)
    if counts.keys() != set(range(len(outputs))):
        return {}
    for number, record in numbered:
        tensor, like = record.outputs[0], _at(other, outputs[number])
        fits = like and isinstance(tensor, Tensor) and tensor.shape == like.shape
        if not (fits or is_raw(record)):
            return {}
    if samples := [x.path for number, x in numbered if counts[number] > 1]:
        raise OpdiffError(Message("loose.several_samples", paths=samples))
    return {record.name: outputs[number] for number, record in numbered}


def _at(run: Run, port: Port) -> Tensor | None:
    tensor = record.outputs.get(port.slot) if (record := run.find(port.op)) else None
    return None if isinstance(tensor, Unreadable) else tensor
