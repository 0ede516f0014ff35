"""Where the parts of a compiled model (.om) lie in its file."""

import os
import struct
from typing import BinaryIO, NamedTuple

from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message

_HEADER = struct.Struct("<4s72xIBxB73xI96x")  # magic, length, is encrypted, type, models
_NARROW = struct.Struct("<I"), struct.Struct("<III")  # the count, then type, offset and size
_WIDE = struct.Struct("<I4x"), struct.Struct("<I4xQQ")
_MAX_PARTITIONS = 1024
_FLOW_MODEL = 3
_GRAPH, _WEIGHTS = 0, 1


class Parts(NamedTuple):
    """Ranges of the file's bytes."""

    graph: range
    weights: range  # empty if there are none, or the file is cut short


def find_parts(file: BinaryIO) -> list[Parts]:
    """The root model's and then, if shapes are dynamic, those of each static subgraph."""
    head, end = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
    if head.startswith(b"PICO"):
        raise DamagedFile(Message("graph_files.hi3403"))
    _, length, is_encrypted, model_type, models = _HEADER.unpack(head)
    if is_encrypted:
        raise DamagedFile(Message("graph_files.encrypted"))
    if model_type == _FLOW_MODEL:
        raise DamagedFile(Message("graph_files.flow_model"))
    found: list[Parts] = []
    while not found or len(found) < models:
        try:
            found.append(_next_parts(file, _NARROW if length else _WIDE, end))
        except (DamagedFile, struct.error):
            if not found:
                raise
            break  # only some weights are lost
    return found


def _next_parts(file: BinaryIO, table: tuple[struct.Struct, struct.Struct], end: int) -> Parts:
    counter, row = table
    (count,) = counter.unpack(file.read(counter.size))
    if count > _MAX_PARTITIONS:
        raise DamagedFile(Message("graph_files.too_many_partitions", count=count))
    rows = [row.unpack(file.read(row.size)) for _ in range(count)]
    start = file.tell()
    spans = {kind: range(start + at, start + at + size) for kind, at, size in reversed(rows)}
    if _GRAPH not in spans:
        raise DamagedFile(Message("graph_files.no_partition"))
    if spans[_GRAPH].stop > end:
        raise DamagedFile(Message("graph_files.graph_cut"))
    file.seek(min(start + sum(size for *_, size in rows), end))
    weights = spans.get(_WEIGHTS, range(0))
    return Parts(spans[_GRAPH], weights if weights.stop <= end else range(0))
