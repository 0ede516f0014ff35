"""The operators in a folder's device dumps, where one may have many files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opdiff.core.compact import make
from opdiff.core.dtypes import FLOAT32
from opdiff.core.errors import DamagedFile
from opdiff.core.run import OpRecord, mangle
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import slices
from opdiff.formats.containers import read_dump
from opdiff.formats.dump import Dump
from opdiff.formats.names import FileName, Listed


class DumpedOp(NamedTuple):
    name: FileName
    op: OpRecord
    dump: Dump | None  # None if damaged


def read_ops(files: list[Listed], merge_slices: bool) -> Iterator[OpRecord]:
    """`files` come oldest first."""
    by_spelling: dict[str, list[Listed]] = defaultdict(list)
    for file in files:
        by_spelling[slices.whole_name(file.name.op) if merge_slices else file.name.op].append(file)
    for spelled, same in by_spelling.items():
        readings = [*map(read_op, same)]
        name, op, dump = readings[0]
        if len(same) == 1 and name.op == spelled and not (dump and dump.slicing):
            yield op
            continue
        if merge_slices:
            readings = [
                r._replace(op=r.op._replace(name=slices.whole_name(r.op.name))) for r in readings
            ]
        if any(_slice_number(reading, merge_slices) is not None for reading in readings):
            yield from _merged(readings, merge_slices)
        else:
            yield from _newest(readings)


def _slice_number(reading: DumpedOp, merge_slices: bool) -> int | None:
    name, _, dump = reading
    if dump and dump.slicing and dump.slicing.automatic:
        return name.thread
    return slices.number(name.op) if merge_slices else None


def _merged(readings: list[DumpedOp], merge_slices: bool) -> Iterator[OpRecord]:
    true_names = {r.op.name for r in readings if r.op.exact_name}
    for true_name in sorted(true_names) or [readings[0].op.name]:
        own = [r for r in readings if r.op.name == true_name or not r.op.exact_name]
        numbers = [_slice_number(reading, merge_slices) for reading in own]
        # A damaged file cannot say that it is a slice, but its name holds its thread.
        numbered = [
            (r.name.thread or 0 if k is None else k, r) for k, r in zip(numbers, own, strict=True)
        ]
        pieces = {k: reading.op for k, reading in numbered}
        slicing = next((r.dump.slicing for r in own[::-1] if r.dump and r.dump.slicing), None)
        is_ragged = len({*Counter(k for k, _ in numbered).values()}) > 1
        yield slices.merge(pieces, slicing, is_ragged)


def read_op(file: Listed) -> DumpedOp:
    """The operator in one device dump."""
    timestamp, path, name = file
    try:
        dump = read_dump(path, name.thread)
    except DamagedFile as error:
        op = OpRecord(name.op, name.type, path, timestamp, {}, {}, damage=error.message)
        return DumpedOp(name, op, None)
    stated, outputs = dump.op_name, dump.outputs
    if name.stream is None and _is_from_board(name, dump):
        tensor = outputs[0]
        if isinstance(tensor, Tensor):
            # A board names its own layer here, which may stand for several original ones.
            stated = tensor.origin.op if tensor.origin else stated
            tensor = tensor._replace(origin=None, origin_layout=None)
        outputs = {name.task: tensor}
    exact = stated == name.op or _spells(name.op, stated)
    true_name = stated if exact else name.op
    op = OpRecord(true_name, name.type, path, timestamp, dump.inputs, outputs, exact)
    return make(DumpedOp, (name, op, dump))


def _is_from_board(name: FileName, dump: Dump) -> bool:
    """Hi3403 writes a file per output, with the output's number where CANN has the task's."""
    if name.stream is not None or dump.inputs or len(dump.outputs) != 1:
        return False
    digits = len(str(name.timestamp))
    if dump.container != "v1":
        return digits == 12
    tensor = dump.outputs[0]
    as_board = isinstance(tensor, Tensor) and (tensor.dtype, tensor.layout) == (FLOAT32, "NCHW")
    return as_board or digits != 16


def _spells(spelled: str, stated: str) -> bool:
    """Whether the header agrees with the file's name. A file renamed by hand goes by its name."""
    if mangle(stated) == spelled:
        return True
    forms = (stated, stated.rpartition("/")[2])  # MindSpore leaves the scope out
    return re.sub(r"\W", "_", spelled) in (re.sub(r"\W", "_", form) for form in forms)


def _newest(readings: list[DumpedOp]) -> Iterable[OpRecord]:
    """The latest record of each operator among files that spell one name, oldest first."""
    from_board = any(dump and _is_from_board(name, dump) for name, _, dump in readings)
    ops: dict[str | None, OpRecord] = {}  # None: a record that may be any of them
    unknown_task = None
    for name, op, _ in readings:
        if from_board and op.damage:
            op = op._replace(outputs={name.task: Unreadable(op.damage)}, damage=None)
            if len(ops) == 1:
                (only,) = ops.values()
                op = op._replace(name=only.name, exact_name=only.exact_name)
        if not op.exact_name:
            earlier = next(reversed(ops.values()), None)
            ops.clear()
            unknown_task = name.task
        else:
            earlier = ops.get(op.name)
            if None in ops and (from_board or name.task == unknown_task or not ops[None].damage):
                earlier = ops.pop(None)
        if from_board and earlier:
            op = op._replace(outputs=dict(sorted({**earlier.outputs, **op.outputs}.items())))
        ops[op.name if op.exact_name else None] = op
    return ops.values()
