"""The DumpData message, which describes the tensors of both v1 and v2 dumps."""

from functools import cache, lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from opdiff.core import limits
from opdiff.core.dtypes import BY_DUMP_NUMBER, UNDEFINED
from opdiff.core.errors import DamagedFile
from opdiff.core.graph import Port
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import messages
from opdiff.formats.dump import Form, OpenFile, form_of, layout_named, place, shape_fault

_SCHEMA = {
    "DumpData": "version:1:string dump_time:2:uint64 output:3:Output* input:4:Input* "
    "buffer:5:Area* op_name:6:string attr:7:Attr* space:8:Area*",
    "Output": "data_type:1:int32 format:2:int32 shape:3:Shape original_op:4:Origin data:5:bytes "
    "size:6:uint64 original_shape:7:Shape sub_format:8:int32 address:9:uint64",
    "Input": "data_type:1:int32 format:2:int32 shape:3:Shape data:4:bytes size:5:uint64 "
    "original_shape:6:Shape sub_format:7:int32 address:8:uint64",
    "Shape": "dim:1:int64*",
    "Origin": "name:1:string output_index:2:uint32 data_type:3:int32 format:4:int32",
    "Area": "data:2:bytes size:3:uint64",
    "Attr": "name:1:string value:2:string",
}
# Left as bytes, a shape is a cache key, and is decoded only when first seen.
_READING = messages.build({name: f.replace(":Shape", ":bytes") for name, f in _SCHEMA.items()})
ROLES = ("input", "output", "buffer", "workspace")  # in the order of their payloads
_RAW = Form(UNDEFINED, (), "ND", None, 0)


@cache
def message_class() -> Any:
    """DumpData with its shapes as messages, to be filled in."""
    return messages.build(_SCHEMA)["DumpData"]


def parse(encoded: bytes) -> Any:
    try:
        header = _READING["DumpData"].FromString(encoded)
    except DecodeError as error:
        raise DamagedFile(Message("formats.bad_header")) from error
    if len(encoded) > limits.HEADER_ENTRIES:  # or there is no room for so many
        fields = (header.input, header.output, header.buffer, header.space, header.attr)
        if (count := sum(map(len, fields))) > limits.HEADER_ENTRIES:
            raise DamagedFile(
                Message("formats.too_many_tensors", count=count, limit=limits.HEADER_ENTRIES)
            )
    return header


def form(entry: Any) -> Form | Unreadable:
    return _form(entry.data_type, entry.format, entry.shape, entry.original_shape)


@lru_cache(maxsize=4096)
def _form(data_type: int, layout: int, shape: bytes, origin_shape: bytes) -> Form | Unreadable:
    try:
        dims, origin_dims = (_READING["Shape"].FromString(s).dim for s in (shape, origin_shape))
    except DecodeError as error:
        raise DamagedFile(Message("formats.bad_header_shape")) from error
    return form_of(BY_DUMP_NUMBER.get(data_type), dims, layout_named(layout), origin_dims)


def reshape(entry: Any, shape: Shape) -> None:
    """Give an entry the shape of a part of it, to which its original shape does not apply."""
    if fault := shape_fault(shape):
        raise DamagedFile(Message("formats.bad_slice", fault=fault))
    if (encoded := _READING["Shape"](dim=shape).SerializeToString()) != entry.shape:
        entry.shape, entry.original_shape = encoded, b""


def tensor(
    source: OpenFile, label: tuple[str, int], entry: Any, offset: int, size: int
) -> Tensor | Unreadable:
    """An input, output, buffer or workspace whose payload lies at `offset`."""
    origin = origin_layout = None
    if label[0] == "output":
        original = entry.original_op
        if name := original.name:
            origin, origin_layout = Port(name, original.output_index), layout_named(original.format)
    elif label[0] != "input":
        return place(source, label, _RAW, offset, size)
    address, groups = entry.address, entry.sub_format
    return place(source, label, form(entry), offset, size, address, groups, origin, origin_layout)
