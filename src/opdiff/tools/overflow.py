"""`opdiff overflow`: overflow records, and the dumps of the operators that they accuse."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opdiff.core.errors import DamagedFile, OpdiffError
from opdiff.core.files import PathLike, output_folder, publish_timed
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import device_ops, tree
from opdiff.formats.containers import read_dump
from opdiff.formats.folder import list_files
from opdiff.formats.names import Listed
from opdiff.tools import array_files, relayout
from opdiff.tools.inspect import slots_of
from opdiff.tools.value_range import ValueRange, value_range

_ANY = (None, 0, 65535)  # a context or thread that matches every dump


class SavedTensor(NamedTuple):
    path: Path
    tensor: Tensor
    values: ValueRange  # as stored, padding included


class Overflow(NamedTuple):
    record: str
    timestamp: int
    units: dict[str, dict[str, Any]]  # the fields of each unit that overflowed
    op_type: str | None = None  # None where the operator's dump is missing
    op_name: str | None = None
    tensors: tuple[SavedTensor, ...] = ()
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class OverflowAnalysis:
    total: int  # records found, of which `overflows` are the earliest
    overflows: tuple[Overflow, ...] = ()
    summary: str = ""
    summary_path: Path | None = None


def overflow(dumps: PathLike, out: PathLike, top_n: int = 1) -> OverflowAnalysis:
    """Decode the `top_n` earliest overflow records under `dumps`, with their operators' tensors."""
    if top_n < 1:
        raise OpdiffError(Message("overflow.top_n", top_n=top_n))
    files = sorted(f for path, names, _ in tree.walk(dumps) for f in list_files(path, names)[0])
    records = [file for file in files if file.name.kind == "overflow"]
    if not records:
        return OverflowAnalysis(0)
    folder = output_folder(out)
    operators = [file for file in files if file.name.kind == "device"]
    found = tuple(explain(record, operators, folder) for record in records[:top_n])
    summary = "".join(
        f"{line}\n" for n, one in enumerate(found, 1) for line in summary_lines(n, one)
    )
    path = publish_timed(folder, "overflow_summary_{time}.txt", summary)
    return OverflowAnalysis(len(records), found, summary, path)


def explain(record: Listed, dumps: list[Listed], folder: Path) -> Overflow:
    """Save the record as JSON, and its operator's tensors as .npy files."""
    found = Overflow(record.path, record.timestamp, {})
    try:
        for slot, payload in read_dump(record.path).outputs.items():
            if isinstance(payload, Unreadable):
                raise DamagedFile(payload.reason)
            found.units.update(array_files.save_record(payload, slot, folder)[1].overflowed)
    except DamagedFile as error:
        return found._replace(problems=(error.message,))
    name = os.path.basename(record.path)
    if not found.units:
        return found._replace(problems=(Message("overflow.no_unit", name=name),))
    dump = _dump_of(record, [*found.units.values()][-1], dumps)
    if dump is None:
        return found._replace(problems=(Message("overflow.no_dump", name=name),))
    op = device_ops.read_op(dump).op
    tensors, problems = [], [op.damage] if op.damage else []
    for role, slot, tensor in slots_of(op):
        if isinstance(tensor, Unreadable):
            problems.append(tensor.reason)
            continue
        plan, stem = relayout.as_stored(tensor), f"{os.path.basename(op.path)}.{role}.{slot}"
        path = array_files.save(folder, stem, plan, "npy", is_converted=False)
        tensors.append(SavedTensor(path, tensor, value_range(plan.source)))
    return found._replace(
        op_type=op.type, op_name=op.name, tensors=tuple(tensors), problems=tuple(problems)
    )


def _dump_of(record: Listed, unit: dict[str, Any], dumps: list[Listed]) -> Listed | None:
    """A task's number repeats at every step, so the dump nearest in time is the one."""
    below = os.path.join(os.path.dirname(record.path), "")
    context, thread = unit.get("context_id"), unit.get("thread_id")
    matches = [
        dump
        for dump in dumps
        if dump.name.task == unit["task_id"]
        and dump.name.stream in (None, unit["stream_id"])
        and (context in _ANY or dump.name.context == context)
        and (thread in _ANY or dump.name.thread == thread)
        and dump.path.startswith(below)
    ]
    return min(matches, key=lambda dump: abs(dump.timestamp - record.timestamp), default=None)


def summary_lines(number: int, overflow: Overflow) -> Iterator[str]:
    """One block of overflow_summary_{time}.txt, as the vendor's tool lays it out."""
    yield f"{'=' * 49}[{number}]{'=' * 50}"
    if overflow.op_name:
        yield f"[{overflow.op_type}] {' '.join(overflow.op_name.splitlines())}"
    for unit, fields in overflow.units.items():
        task, stream, status = fields["task_id"], fields["stream_id"], fields["status"]
        yield f" [{unit}][TaskId:{task}][StreamId:{stream}][Status:{status}]"
    yield f" [timestamp:{overflow.timestamp}]"
    for path, tensor, values in overflow.tensors:
        dtype = np.dtype(tensor.dtype.decoded)
        high, low, mean = _with_non_finite(values, dtype)
        yield f" {path.name}"
        yield (
            f" -[Format: {tensor.layout}] [Shape: {tensor.shape or (1,)}] [Dtype: {dtype}] "
            f"[Max: {high}] [Min: {low}] [Mean: {mean}]"
        )


def _with_non_finite(values: ValueRange, dtype: np.dtype[Any]) -> list[str]:
    """Maximum, minimum and mean as NumPy gives them: here, NaN and inf are what users look for."""
    low, high, mean, nan, *_ = values
    infinite = [np.inf] * bool(values.positive_inf) + [-np.inf] * bool(values.negative_inf)
    present = [number for number in (low, high, *infinite) if number is not None]
    if nan or not present:
        return ["nan"] * 3
    number = float if dtype.kind == "c" else dtype.type
    average = number if dtype.kind == "f" else float
    total = sum(infinite, mean or 0.0)
    return [str(number(max(present))), str(number(min(present))), str(average(total))]
