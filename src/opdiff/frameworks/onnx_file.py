"""An ONNX file without its large weights, which stay on the disk until a node reads them."""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

_LARGE = 1 << 14  # bytes
_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


class Place(NamedTuple):
    path: Path
    offset: int
    length: int


def read_outline(path: Path) -> tuple[ModelProto, dict[str, Place]]:
    """The model, and where the bytes of each initializer that it lacks are. Raises DecodeError."""
    model, places = ModelProto(), dict[str, Place]()

    def graph(end: int) -> None:
        model.graph.MergeFromString(
            _without(file, end, GraphProto.INITIALIZER_FIELD_NUMBER, weight)
        )

    def weight(end: int) -> None:
        tensor, found = model.graph.initializer.add(), []

        def raw(end: int) -> None:
            found.append(Place(path, file.tell(), end - file.tell()))

        is_large = end - file.tell() > _LARGE
        field = TensorProto.RAW_DATA_FIELD_NUMBER
        tensor.MergeFromString(
            _without(file, end, field, raw) if is_large else file.read(end - file.tell())
        )
        places.update((tensor.name, place) for place in found)

    with path.open("rb") as file:
        size = path.stat().st_size
        model.MergeFromString(_without(file, size, ModelProto.GRAPH_FIELD_NUMBER, graph))
    return model, places


def _without(file: io.BufferedReader, end: int, field: int, take: Callable[[int], None]) -> bytes:
    """The message up to `end`, less each `field`. `take` is called at its start, with its end."""
    kept, begin = [], file.tell()
    while (start := file.tell()) < end:
        number, wire = divmod(_varint(file), 8)
        if wire in _FIXED_BYTES:
            length = _FIXED_BYTES[wire]
        elif wire in (0, _DELIMITED):
            length = _varint(file) * (wire == _DELIMITED)
        else:
            raise DecodeError
        if not number or (stop := file.tell() + length) > end:
            raise DecodeError
        if (number, wire) == (field, _DELIMITED):
            take(stop)
            file.seek(begin)
            kept.append(file.read(start - begin))
            begin = stop
        file.seek(stop)
    file.seek(begin)
    return b"".join([*kept, file.read(end - begin)])


def _varint(file: io.BufferedReader) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError
