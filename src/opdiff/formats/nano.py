"""Dumps of nano devices, whose header is packed records and tag-length-value fields."""

import struct
from collections.abc import Iterator

from opdiff.core.dtypes import BY_GE_NUMBER
from opdiff.core.errors import DamagedFile
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.dump import Dump, OpenFile, form_of, layout_named, place

# By tag. Both begin with dtype and format, and end with address, size and the fields' length.
_RECORDS = {
    4: ("input", struct.Struct("<ii4xQ8xQI")),
    5: ("output", struct.Struct("<ii4xi4xiQ8xQI")),
}
_SHAPE, _ORIGIN_SHAPE, _ORIGIN_NAME = range(3)


def read(source: OpenFile) -> Dump:
    length = int.from_bytes(source.head[:8], "little")
    header = source.header(8, length)
    parts: dict[str, dict[int, Tensor | Unreadable]] = {"input": {}, "output": {}}
    offset = 8 + length
    try:
        sections = _fields(header[8:])
        for tag, (role, layout) in _RECORDS.items():
            for slot, (record, fields) in enumerate(_records(sections.get(tag, bytes(4)), layout)):
                parts[role][slot] = _tensor(source, (role, slot), record, fields, offset)
                offset += record[-1]
    except (struct.error, UnicodeDecodeError) as error:
        raise DamagedFile(Message("formats.bad_nano_header")) from error
    if offset < source.size:
        raise DamagedFile(Message("formats.nano_size", counted=offset, size=source.size))
    return Dump("nano", parts["input"], parts["output"])


def _tensor(
    source: OpenFile,
    label: tuple[str, int],
    record: list[int],
    fields: dict[int, bytes],
    offset: int,
) -> Tensor | Unreadable:
    dtype, layout, *original, address, size = record
    shape, origin_shape = (
        [extent for (extent,) in struct.iter_unpack("<q", fields.get(tag, b""))]
        for tag in (_SHAPE, _ORIGIN_SHAPE)
    )
    origin = origin_layout = None
    if original and (name := fields.get(_ORIGIN_NAME, b"").rstrip(b"\0")):
        origin, origin_layout = Port(name.decode(), original[0]), layout_named(original[1])
    form = form_of(BY_GE_NUMBER.get(dtype), shape, layout_named(layout), origin_shape)
    groups = layout >> 8 & 0xFFFF
    return place(source, label, form, offset, size, address, groups, origin, origin_layout)


def _records(section: bytes, layout: struct.Struct) -> Iterator[tuple[list[int], dict[int, bytes]]]:
    at = 4
    for _ in range(struct.unpack_from("<I", section)[0]):
        *record, length = layout.unpack_from(section, at)
        at += layout.size
        yield record, _fields(_take(section, at, length))
        at += length


def _fields(packed: bytes) -> dict[int, bytes]:
    fields: dict[int, bytes] = {}
    at = 0
    while at < len(packed):
        tag, length = struct.unpack_from("<II", packed, at)
        if tag in fields:
            raise struct.error("repeated tag")
        fields[tag] = _take(packed, at + 8, length)
        at += 8 + length
    return fields


def _take(packed: bytes, start: int, length: int) -> bytes:
    return struct.unpack_from(f"{length}s", packed, start)[0]
