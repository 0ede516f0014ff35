"""The Event files of TensorFlow's debugger, read without TensorFlow."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any, BinaryIO

from opdiff.core import limits
from opdiff.core.dtypes import BY_NAME
from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.dump import damaged, shape_fault

# By their numbers in types.proto. The rest are strings, handles and variants.
_DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64",
    9: "int64", 10: "bool", 11: "qint8", 12: "quint8", 13: "qint32", 14: "bfloat16", 15: "qint16",
    16: "quint16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32", 23: "uint64",
    24: "float8_e5m2", 25: "float8_e4m3fn",
}  # fmt: skip
_TO_TENSOR = (5, 1, 8)  # Event.summary, Summary.value, Value.tensor
_DTYPE, _SHAPE, _CONTENT = 1, 2, 4
_FIELDS = 64  # in any one message on the way; a real one has a handful

Range = tuple[int, int]


@cache
def _classes() -> dict[str, Any]:
    from opdiff.formats.messages import build

    return build(
        {
            "Event": "graph:4:Graph",
            "Graph": "node:1:Node*",
            "Node": "name:1:string op:2:string input:3:string* attr:5:Attr*",
            "Attr": "key:1:string value:2:Value",
            "Value": "s:2:bytes",
            "Shape": "dim:2:Dim*",
            "Dim": "size:1:int64",
        }
    )


def read_nodes(path: str) -> list[Any]:
    """The nodes of a dumped graph: each has a `name`, an `op`, `input` and `attr`."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > limits.MESSAGE_BYTES:
            raise DamagedFile(Message("tensorflow.bad_size"))
        with open(path, "rb") as file:
            if nodes := list(_parse("Event", file.read()).graph.node):
                return nodes
        raise DamagedFile(Message("tensorflow.no_graph"))
    except (OSError, DamagedFile) as error:
        raise DamagedFile(_complaint(path, error)) from error


def read_tensor(path: str) -> Tensor | Unreadable:
    try:
        if not os.path.isfile(path):
            raise DamagedFile(Message("tensorflow.not_a_file"))
        with open(path, "rb", buffering=1024) as file:
            return _tensor(file, path)
    except (OSError, DamagedFile) as error:
        return Unreadable(_complaint(path, error))


def _complaint(path: str, error: Exception) -> str:
    return damaged(path, error.strerror if isinstance(error, OSError) else error)


def _tensor(file: BinaryIO, path: str) -> Tensor | Unreadable:
    fields = dict(_fields(file, 0, file.seek(0, os.SEEK_END)))
    for number in _TO_TENSOR:
        if number not in fields:
            raise DamagedFile(Message("tensorflow.no_tensor"))
        fields = dict(_fields(file, *fields[number]))
    dtype = (
        BY_NAME.get(_DTYPES.get(_varint(file, fields[_DTYPE][0]), "")) if _DTYPE in fields else None
    )
    if dtype is None:
        return Unreadable(Message("tensorflow.not_numbers", path=path), False)
    start, end = fields.get(_SHAPE, (0, 0))
    file.seek(start)
    shape = tuple(dim.size for dim in _parse("Shape", file.read(min(end - start, 4096))).dim)
    if fault := shape_fault(shape):
        raise DamagedFile(Message("tensorflow.bad_shape", fault=fault))
    start, end = fields.get(_CONTENT, (0, 0))
    tensor = Tensor(path, start, dtype, shape)
    if tensor.nbytes and start == end:
        return Unreadable(Message("tensorflow.no_value_yet", path=path), damaged=False)
    if tensor.nbytes != end - start:
        raise DamagedFile(Message("tensorflow.wrong_size", held=end - start, needed=tensor.nbytes))
    return tensor


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[tuple[int, Range]]:
    """Where each field's bytes lie. Protobuf itself would read the values, and not say where."""
    for _ in range(_FIELDS):
        if position == end:
            return
        number, kind = divmod(_varint(file, position), 8)
        start = file.tell()
        if kind in (0, 2):
            value = _varint(file, start)
            start, position = (file.tell(), file.tell() + value) if kind else (start, file.tell())
        elif kind in (1, 5):
            position = start + (8 if kind == 1 else 4)
        else:
            break
        if position > end:
            raise DamagedFile(Message("tensorflow.truncated"))
        yield number, (start, position)
    raise DamagedFile(Message("tensorflow.corrupt"))


def _varint(file: BinaryIO, position: int) -> int:
    file.seek(position)
    value = 0
    for index, byte in enumerate(file.read(10)):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            file.seek(position + index + 1)
            return value
    raise DamagedFile(Message("tensorflow.damaged"))


def _parse(message: str, content: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _classes()[message].FromString(content)
    except DecodeError as error:
        raise DamagedFile(Message("tensorflow.damaged")) from error
