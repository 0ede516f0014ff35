"""The payloads of Opdebug files, which a device writes when an operator overflows."""

import os
import struct
from typing import Any, NamedTuple

from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor
from opdiff.formats.dump import damaged

_MAGIC = b"ZZZZ"
_OLD_BYTES = 2048
_TASK = ("model_id", "stream_id", "task_id", "task_type")
_ADDRESSES = frozenset({"pc_start", "para_base", "kernel_code", "src_addr", "dst_addr"})

# By unit: where its task is described, where its status lies, and the fields there.
_OLD_UNITS = {
    "DHA Atomic Add": (0, 512, ("status",)),
    "L2 Atomic Add": (128, 768, ("status",)),
    "AI Core": (256, 1024, ("kernel_code", "block_idx", "status")),
}
_CORE = ("thread_id", "pc_start", "para_base", "core_id", "block_id", "status")
_NEW_UNITS = [
    ("AIC", _CORE),
    ("AIV", _CORE),
    ("AICPU", ("cpu_id", "thread_id", "status")),
    ("SDMA", ("thread_id", "src_addr", "dst_addr", "channel_id", "status")),
]


class Record(NamedTuple):
    fields: dict[str, Any]  # as the vendor's JSON has them
    overflowed: dict[str, dict[str, Any]]  # the fields of each unit whose status is not 0


def read(tensor: Tensor) -> Record:
    """The record in one output of an Opdebug file."""
    payload = bytearray(min(tensor.nbytes, 2 * _OLD_BYTES))
    with tensor.open() as stream:
        tensor.read_into(stream, 0, memoryview(payload))
    try:
        return decode(bytes(payload))
    except DamagedFile as error:
        raise DamagedFile(damaged(os.path.basename(tensor.path), error)) from error


def decode(payload: bytes) -> Record:
    try:
        return _new(payload) if payload.startswith(_MAGIC) else _old(payload)
    except struct.error as error:
        raise DamagedFile(Message("formats.overflow_cut", size=len(payload))) from error


def _old(payload: bytes) -> Record:
    if len(payload) != _OLD_BYTES:
        raise DamagedFile(Message("formats.overflow_unknown_form", size=_OLD_BYTES))
    units = {
        unit: _fields(payload, task, (*_TASK, "pc_start", "para_base"))
        | _fields(payload, at, names)
        for unit, (task, at, names) in _OLD_UNITS.items()
    }
    return Record(units, {unit: fields for unit, fields in units.items() if fields["status"]})


def _new(payload: bytes) -> Record:
    magic, version, valid, number, reserved, length = struct.unpack_from("<6I", payload)
    if number >= len(_NEW_UNITS):
        raise DamagedFile(Message("formats.overflow_unknown_unit", unit=number))
    unit, names = _NEW_UNITS[number]
    data = _fields(payload, 24, (*_TASK, "context_id", *names))
    statuses = [data["status"]]
    if version == 1 and names is _CORE:
        statuses = data["status"] = [*struct.unpack_from("<4Q", payload, 16 + 8 * len(data))]
    listed = {"valid": valid, "acc_type": unit, "rsv": reserved, "data_len": length, "data": data}
    fields = {"magic": hex(magic), "version": version, "acc_list": listed}
    return Record(fields, {unit: data} if any(statuses) else {})


def _fields(payload: bytes, offset: int, names: tuple[str, ...]) -> dict[str, Any]:
    values = zip(names, struct.unpack_from(f"<{len(names)}Q", payload, offset), strict=True)
    return {name: hex(value) if name in _ADDRESSES else value for name, value in values}
