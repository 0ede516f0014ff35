"""The JSON that `atc --mode=1` writes, and AMCT's rule files."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from opdiff.core import limits
from opdiff.core.errors import DamagedFile
from opdiff.core.files import read_text
from opdiff.core.graph import Graph, Op, TensorInfo
from opdiff.core.messages import Message
from opdiff.formats import model_def
from opdiff.formats.model_def import Fields, NotAGraph, Section

# Parsed whole, which is faster, a file takes ten times its size in memory.
_LARGE = 8 * limits.MIB
_FIELDS = {bool: ("b", "BOOL"), int: ("i", "INT"), float: ("f", "FLOAT"), str: ("s", "STRING")}


def read(path: str) -> tuple[str, list[Section]]:
    text = read_text(path, limits.GRAPH_BYTES)
    try:
        model = json.loads(text, object_hook=_as_op) if len(text) > _LARGE else orjson.loads(text)
    except (RecursionError, ValueError) as error:
        raise DamagedFile(Message("graph_files.not_json", error=error)) from error
    graphs = model.get("graph") if isinstance(model, dict) else None
    if not isinstance(graphs, list) or not all(isinstance(graph, dict) for graph in graphs):
        raise NotAGraph(Message("graph_files.no_graph_list"))
    sections = []
    for graph in graphs:
        if not isinstance(ops := graph.get("op", []), list):
            raise DamagedFile(Message("graph_files.no_op_list"))
        members = [op if isinstance(op, Op) else model_def.read_op(op) for op in ops]
        sections.append((str(graph.get("name", "")), members))
    return str(model.get("name", "")), sections


def _as_op(fields: Fields) -> Fields | Op:
    """An operator, as soon as it is parsed. A malformed one is left, to be reported in its turn."""
    if "type" in fields and "name" in fields and not ("op" in fields or "graph" in fields):
        with suppress(DamagedFile):
            op = model_def.read_op(fields)
            return op._replace(attrs=dict(op.attrs)) if op.attrs else op
    return fields


def encode(graph: Graph) -> bytes:
    name = graph.graph_names[0] if graph.graph_names else graph.name
    sections: dict[str, list[Fields]] = {name: []}
    for op in graph.ops.values():
        sections.setdefault(op.subgraph or name, []).append(_op(op))
    model = {"name": graph.name, "graph": [{"name": x, "op": ops} for x, ops in sections.items()]}
    return orjson.dumps(model, option=orjson.OPT_SERIALIZE_NUMPY)


def _op(op: Op) -> Fields:
    attrs = {
        **op.attrs,
        model_def.ORIGINALS: op.originals,
        model_def.ORIGINAL_TYPES: op.original_types or None,
        model_def.IS_MULTIOP: op.is_multiop or None,
        model_def.L1_GROUP: op.l1_group,
    }
    return _present(
        name=op.name,
        type=op.type,
        id=op.id,
        input=[*map(str, op.inputs)],
        attr=_entries(attrs),
        input_desc=[*map(_desc, op.input_infos)],
        output_desc=[*map(_desc, op.outputs)],
        subgraph_name=op.subgraphs,
    )


def _desc(info: TensorInfo) -> Fields:
    attrs: dict[str, Any] = {"origin_format": info.origin_layout, "origin_shape": info.origin_shape}
    if info.origin:
        attrs[model_def.ORIGIN_NAME], attrs[model_def.ORIGIN_SLOT] = info.origin
        attrs[model_def.ORIGIN_LAYOUT] = info.origin_layout
    return _present(
        dtype=info.dtype and f"DT_{info.dtype.ge_name}",
        layout=info.layout,
        shape=_present(dim=info.shape),
    ) | {"attr": _entries(attrs)}


def _present(**fields: Any) -> Fields:
    return {name: value for name, value in fields.items() if value}


def _entries(attrs: Mapping[str, Any]) -> list[Fields]:
    return [{"key": key, "value": _value(item)} for key, item in attrs.items() if item is not None]


def _value(item: Any) -> Fields:
    if hasattr(item, "tolist"):  # NumPy's arrays and scalars
        item = item.tolist()
    if isinstance(item, str):
        return {"s": model_def.escape(item)}
    if not isinstance(item, list | tuple):
        return {_FIELDS[type(item)][0]: repr(item) if isinstance(item, float) else item}
    if not item:
        return {"list": {"val_type": "VT_LIST_NONE"}}
    if isinstance(item[0], list | tuple):
        is_float = any(isinstance(number, float) for row in item for number in row)
        field, code = ("list_list_float", "f") if is_float else ("list_list_int", "i")
        return {field: {f"list_list_{code}": [{f"list_{code}": row} for row in item]}}
    items = [x.tolist() if hasattr(x, "tolist") else x for x in item]
    field, kind = _FIELDS[float if float in map(type, items) else type(items[0])]
    return {"list": {field: items, "val_type": f"VT_LIST_{kind}"}}
