"""Compiled models (.om). Only the graph's partition is read, never the weights."""

import os
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from opdiff.core.dtypes import BY_DUMP_NUMBER
from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.formats import messages, model_def
from opdiff.formats.model_def import Fields, Section

# Attributes stay bytes until first seen, since most repeat. proto2 tells a zero from no value.
_MESSAGES = messages.build(
    {
        "Model": "name:1:string graph:7:Graph* attr:11:bytes*",
        "Graph": "name:1:string op:6:bytes*",
        "Op": "name:1:string type:2:string input:5:string* attr:10:bytes* id:21:int64 "
        "input_desc:33:Desc* output_desc:34:Desc*",
        "Desc": "dtype:2:int32 shape:3:Shape layout:4:string attr:5:bytes*",
        "Shape": "dim:1:int64*",
        "Entry": "key:1:string value:2:Value",
        "Value": "list:1:List s:2:bytes i:3:int64 f:4:float b:5:bool "
        "list_list_int:14:IntRows dt:15:int64 list_list_float:16:FloatRows",
        "List": "s:2:bytes* i:3:int64* f:4:float* b:5:bool* dt:12:int64*",
        "IntRows": "list_list_i:1:IntRow*",
        "IntRow": "list_i:1:int64*",
        "FloatRows": "list_list_f:1:FloatRow*",
        "FloatRow": "list_f:1:float*",
    },
    syntax="proto2",
)
_HEADER = struct.Struct("<4s72xIBxB173x")  # magic, length, is encrypted, type
_NARROW = struct.Struct("<I"), struct.Struct("<III")  # the count, then type, offset and size
_WIDE = struct.Struct("<I4x"), struct.Struct("<I4xQQ")
_MAX_PARTITIONS = 1024
_FLOW_MODEL = 3


def read(path: str) -> tuple[str, list[Section]]:
    try:
        with open(path, "rb") as file:
            model = _MESSAGES["Model"].FromString(_graph_partition(file))
        entry = _entry_reader(model)
        sections = [
            (str(graph.name), [model_def.read_op(_op(op, entry)) for op in graph.op])
            for graph in model.graph
        ]
    except (struct.error, DecodeError, IndexError, TypeError) as error:
        raise DamagedFile(Message("graph_files.corrupt")) from error
    return str(model.name), sections


def _graph_partition(file: BinaryIO) -> bytes:
    head = file.read(_HEADER.size)
    if head.startswith(b"PICO"):
        raise DamagedFile(Message("graph_files.hi3403"))
    _, length, is_encrypted, model_type = _HEADER.unpack(head)
    if is_encrypted:
        raise DamagedFile(Message("graph_files.encrypted"))
    if model_type == _FLOW_MODEL:
        raise DamagedFile(Message("graph_files.flow_model"))
    counter, row = _NARROW if length else _WIDE
    (count,) = counter.unpack(file.read(counter.size))
    if count > _MAX_PARTITIONS:
        raise DamagedFile(Message("graph_files.too_many_partitions", count=count))
    for kind, offset, size in [row.unpack(file.read(row.size)) for _ in range(count)]:
        if kind == 0:
            if file.tell() + offset + size > os.fstat(file.fileno()).st_size:
                raise DamagedFile(Message("graph_files.graph_cut"))
            model_def.check_size(size)
            file.seek(offset, os.SEEK_CUR)
            return file.read(size)
    raise DamagedFile(Message("graph_files.no_partition"))


def _op(encoded: bytes, entry: Callable[[bytes], Fields]) -> Fields:
    op = _plain(_MESSAGES["Op"].FromString(encoded))
    descs = [*op.get("input_desc", ()), *op.get("output_desc", ())]
    for holder in (op, *descs):
        holder["attr"] = [*map(entry, holder.get("attr", ()))]
    for desc in descs:
        dtype = BY_DUMP_NUMBER.get(desc.pop("dtype", None) or -1)
        desc["dtype"] = f"DT_{dtype.ge_name}" if dtype else ""
    return op


def _entry_reader(model: Any) -> Callable[[bytes], Fields]:
    """Decodes one attribute. A compressed model replaces keys and strings by their numbers."""
    tables = {e.key: e.value.list for e in map(_MESSAGES["Entry"].FromString, model.attr)}
    absent = _MESSAGES["List"]()
    keys = tables.get("attr_name_enum", absent).s
    strings = tables.get("attr_value_enum", absent).s
    are_strings = tables.get("attrs_use_string_value", absent).b

    @lru_cache(maxsize=1 << 14)
    def read_entry(encoded: bytes) -> Fields:
        entry = _plain(_MESSAGES["Entry"].FromString(encoded))
        key, value = entry.get("key", ""), entry.get("value", {})
        listed = value.get("list", {})
        if key.startswith("\0"):
            index = sum((ord(digit) - 1) * 127**place for place, digit in enumerate(key[1:9]))
            key = _decoded(keys[index])
            for holder in (value, listed) if are_strings[index] else ():
                if (numbers := holder.pop("i", None)) is not None:
                    is_list = holder is listed
                    holder["s"] = [strings[n] for n in numbers] if is_list else strings[numbers]
        if "s" in value:
            value["s"] = model_def.escape(_decoded(value["s"]))
        if "s" in listed:
            listed["s"] = [*map(_decoded, listed["s"])]
        return {"key": key, "value": value}

    return read_entry


def _decoded(text: bytes) -> str:
    return text.decode("utf-8", "replace")


def _plain(message: Any) -> Fields:
    plain = {}
    for field, value in message.ListFields():
        if field.message_type is None:
            plain[field.name] = value if isinstance(value, int | float | str | bytes) else value[:]
        else:
            is_single = hasattr(value, "ListFields")
            plain[field.name] = _plain(value) if is_single else [*map(_plain, value[:])]
    return plain
