"""Compiled models (.om). A constant is only located: its bytes are read when it is used."""

import struct
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from opdiff.core.dtypes import BY_DUMP_NUMBER
from opdiff.core.errors import DamagedFile
from opdiff.core.graph import Op, TensorInfo
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor
from opdiff.formats import messages, model_def
from opdiff.formats.model_def import Fields, Section
from opdiff.formats.om_partitions import Parts, find_parts

# Attributes stay bytes until first seen, since most repeat. proto2 tells a zero from no value.
_MESSAGES = messages.build(
    {
        "Model": "name:1:string graph:7:Graph* attr:11:bytes*",
        "Graph": "name:1:string op:6:bytes*",
        "Op": "name:1:string type:2:string input:5:string* attr:10:bytes* id:21:int64 "
        "input_desc:33:Desc* output_desc:34:Desc* subgraph_name:35:string*",
        "Desc": "dtype:2:int32 shape:3:Shape layout:4:string attr:5:bytes*",
        "Shape": "dim:1:int64*",
        "Entry": "key:1:string value:2:Value",
        "Value": "list:1:List s:2:bytes i:3:int64 f:4:float b:5:bool t:12:Held "
        "list_list_int:14:IntRows dt:15:int64 list_list_float:16:FloatRows",
        "Held": "desc:1:Place data:2:bytes",
        "Place": "data_offset:18:int64",
        "List": "s:2:bytes* i:3:int64* f:4:float* b:5:bool* dt:12:int64*",
        "IntRows": "list_list_i:1:IntRow*",
        "IntRow": "list_i:1:int64*",
        "FloatRows": "list_list_f:1:FloatRow*",
        "FloatRow": "list_f:1:float*",
    },
    syntax="proto2",
)


def read(path: str) -> tuple[str, list[Section]]:
    try:
        with open(path, "rb") as file:
            root, *others = find_parts(file)
            model = _model(file, root)
            # A dynamic model repeats each static subgraph as a model, which has its weights.
            owners = [(_model(file, parts), parts.weights) for parts in others]
        graphs = {graph.name: (owner, graph, at) for owner, at in owners for graph in owner.graph}
        entry = _entry_reader(model)
        sections = []
        for number, graph in enumerate(model.graph):
            weights = range(0) if number and others else root.weights
            ops = [_read_op(op, entry, path, weights) for op in graph.op]
            if graph.name in graphs:
                owner, twin, weights = graphs[graph.name]
                their_entry = _entry_reader(owner)
                twins = (_read_op(op, their_entry, path, weights) for op in twin.op)
                values = {op.name: op.value for op in twins}
                ops = [op._replace(value=op.value or values.get(op.name)) for op in ops]
            sections.append((str(graph.name), ops))
    except (struct.error, DecodeError, IndexError, TypeError) as error:
        raise DamagedFile(Message("graph_files.corrupt")) from error
    return str(model.name), sections


def command_of(path: str) -> str:
    """The ATC command that made a readable file, or nothing if it is not recorded."""
    with open(path, "rb") as file:
        model = _model(file, find_parts(file)[0])
    entries = map(_entry_reader(model), model.attr)
    command = next((x["value"].get("s", "") for x in entries if x["key"] == "atc_cmdline"), "")
    return model_def.unescape(command)


def _model(file: BinaryIO, parts: Parts) -> Any:
    model_def.check_size(len(parts.graph))
    file.seek(parts.graph.start)
    return _MESSAGES["Model"].FromString(file.read(len(parts.graph)))


def _read_op(encoded: bytes, entry: Callable[[bytes], Fields], path: str, weights: range) -> Op:
    fields = _op(encoded, entry)
    op = model_def.read_op(fields)
    held = (x["value"].get("t") for x in fields["attr"] if x["key"] == "value")
    if op.type in ("Const", "Constant") and op.outputs and (tensor := next(held, None)):
        return op._replace(value=_constant(op.outputs[0], tensor, path, weights))
    return op


def _constant(info: TensorInfo, held: Fields, path: str, weights: range) -> Tensor | None:
    """Its place among the weights, unless the graph holds the bytes themselves."""
    if info.dtype is None or info.shape is None or min(info.shape, default=0) < 0:
        return None
    layout = info.layout or "ND"
    tensor = Tensor(path, 0, info.dtype, info.shape, layout, info.origin_shape, info.origin_layout)
    if data := held.get("data"):
        return tensor._replace(fetch=partial(bytes, data)) if len(data) == tensor.nbytes else None
    offset = held.get("desc", {}).get("data_offset", 0)
    is_inside = offset >= 0 and offset + tensor.nbytes <= len(weights)
    return tensor._replace(offset=weights.start + offset) if is_inside else None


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
