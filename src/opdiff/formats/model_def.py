"""GE's ModelDef, in the plain form of ATC's JSON, as a graph. Each graph file is read into it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from sys import intern
from typing import Any

from opdiff.core import limits
from opdiff.core.dtypes import BY_GE_NAME
from opdiff.core.errors import DamagedFile
from opdiff.core.graph import OUTPUT_TYPE, Op, Port, TensorInfo
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.formats.escapes import unescaped
from opdiff.formats.subgraphs import PARENT_SLOT

Fields = dict[str, Any]
Section = tuple[str, list[Op]]  # a graph or subgraph: its name and operators

ORIGINALS = "_datadump_original_op_names"
ORIGINAL_TYPES = "_datadump_original_op_types"
IS_MULTIOP = "_datadump_is_multiop"
L1_GROUP = "_L1_fusion_sub_graph_no"
ORIGIN_NAME = "_datadump_origin_name"
ORIGIN_SLOT = "_datadump_origin_output_index"
ORIGIN_LAYOUT = "_datadump_origin_format"

_OP_KEYS = frozenset({ORIGINALS, ORIGINAL_TYPES, IS_MULTIOP, L1_GROUP})
_EMPTY: Fields = {}


class NotAGraph(DamagedFile):
    """A file of another kind, rather than a broken graph."""


def check_size(size: int) -> None:
    if size > limits.GRAPH_BYTES:
        raise DamagedFile(Message("graph_files.too_large", size=size, limit=limits.GRAPH_BYTES))


class Attributes(Mapping[str, Any]):
    """An operator's attributes, decoded on first use. Those of GE itself begin with `_`."""

    def __init__(self, entries: list[Fields]) -> None:
        self._entries = entries

    @cached_property
    def _values(self) -> dict[str, Any]:
        pairs = ((e.get("key"), _plain(e.get("value"))) for e in self._entries if e)
        return {intern(key): x for key, x in pairs if isinstance(key, str) and x is not None}

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


_NO_ATTRIBUTES = Attributes([])


@lru_cache(maxsize=4096)
def _shared(infos: tuple[TensorInfo, ...]) -> tuple[TensorInfo, ...]:
    """The first of those that are equal, as most operators' are. An input's is its producer's."""
    return tuple([_shared((info,))[0] for info in infos]) if len(infos) > 1 else infos


def read_op(message: Fields) -> Op:
    try:
        return _op(message)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        name = message.get("name") if isinstance(message, dict) else None
        cause = Message("graph_files.lacks", key=error) if isinstance(error, KeyError) else error
        raise DamagedFile(
            Message(
                "graph_files.malformed", name=name or Message("graph_files.nameless"), cause=cause
            )
        ) from error


def _op(message: Fields) -> Op:
    entries = message.get("attr") or []
    originals = l1_group = None
    original_types: tuple[str, ...] = ()
    is_multiop = False
    for entry in entries:
        key = entry and entry.get("key")
        if key in _OP_KEYS:
            value = entry.get("value") or _EMPTY
            if key == ORIGINALS:
                originals = _names(value)
            elif key == ORIGINAL_TYPES:
                original_types = _names(value)
            elif key == IS_MULTIOP:
                is_multiop = value.get("b") is True
            else:
                l1_group = _text(value.get("s", "")) or None

    # Control edges have no descriptor. Unconnected optional inputs have one, but are not dumped.
    ports, connected = [], []
    position = 0
    for edge in message.get("input") or ():
        if edge:
            producer, _, slot = edge.rpartition(":")
            if slot == "-1":
                continue
            if not (producer and slot.isdigit()):
                raise ValueError(Message("graph_files.bad_edge", edge=edge))
            ports.append(Port(intern(producer), int(slot)))
            connected.append(position)
        position += 1
    inputs = message.get("input_desc") or ()
    if len(inputs) == len(ports):
        input_infos = tuple(map(_info, inputs))
    elif connected and connected[-1] < len(inputs):
        input_infos = tuple([_info(inputs[position]) for position in connected])
    else:
        input_infos = ()
    outputs = [_info(desc, slot) for slot, desc in enumerate(message.get("output_desc") or ())]
    kind = _text(message["type"])
    if kind == OUTPUT_TYPE:
        entries = [*entries, *_parent_slots(inputs)]
    return Op(
        intern(_text(message["name"])),
        intern(kind),
        int(message.get("id", 0)),
        tuple(ports),
        _shared(tuple(outputs)),
        _shared(input_infos),
        originals,
        original_types,
        is_multiop,
        l1_group,
        Attributes(entries) if entries else _NO_ATTRIBUTES,
        subgraphs=tuple(filter(None, map(_text, message.get("subgraph_name") or ()))),
    )


def _parent_slots(descs: Sequence[Fields | None]) -> list[Fields]:
    """Which of its parent's outputs each result of a subgraph is, as one attribute."""
    slots = [Attributes((desc or _EMPTY).get("attr") or []).get(PARENT_SLOT) for desc in descs]
    is_stated = slots and all(isinstance(slot, int) for slot in slots)
    return [{"key": PARENT_SLOT, "value": {"list": {"i": slots}}}] if is_stated else []


def _info(desc: Fields | None, slot: int = 0) -> TensorInfo:
    if not desc:
        return TensorInfo()
    name = stated_layout = origin_layout = origin_shape = None
    for entry in desc.get("attr") or ():
        if not entry or not (value := entry.get("value")):
            continue
        key = entry.get("key")
        if key == "origin_shape":
            origin_shape = _shape(*(value.get("list") or _EMPTY).get("i", ()))
        elif key == "origin_format":
            origin_layout = value.get("s")
        elif key == ORIGIN_NAME:
            name = value.get("s")
        elif key == ORIGIN_SLOT:
            slot = int(value.get("i", 0))
        elif key == ORIGIN_LAYOUT:
            stated_layout = value.get("s")
    shape = _shape(*(desc.get("shape") or _EMPTY).get("dim", ()))
    return TensorInfo(
        BY_GE_NAME.get(desc.get("dtype", "")),
        _layout(desc.get("layout")),
        shape,
        Port(intern(unescape(name)), slot) if name else None,
        _layout(stated_layout) or _layout(origin_layout),
        # GE leaves the original shape empty where it never set it, as well as for scalars.
        origin_shape if origin_shape or not shape else None,
    )


@lru_cache(maxsize=4096)
def _shape(*dims: Any) -> Shape:
    if len(dims) > limits.RANK:
        raise ValueError(Message("graph_files.too_many_axes", count=len(dims), limit=limits.RANK))
    return tuple(map(int, dims))


@lru_cache(maxsize=256)
def _layout(name: str | None) -> str | None:
    name = _text(name or "").removeprefix("FORMAT_")
    return None if name in ("", "RESERVED") else name


def _names(value: Fields) -> tuple[str, ...]:
    listed = (value.get("list") or _EMPTY).get("s") or []
    if not isinstance(listed, list):
        raise TypeError(Message("graph_files.not_a_list", value=f"{listed!r:.50}"))
    return tuple([intern(_text(name)) for name in listed if name])


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(Message("graph_files.not_a_string", value=f"{value!r:.50}"))
    return value


def _plain(value: Any) -> Any:
    """An AttrDef as a number, string, bool or list. None for tensors, graphs and raw bytes."""
    try:
        for field, item in value.items():
            if field in _SCALARS:
                return _SCALARS[field](item)
            if field == "list":
                lists = [(f, items) for f, items in (item or _EMPTY).items() if f != "val_type"]
                return [_ITEMS[f](x) for f, items in lists for x in items]
            if field in _NESTED:
                outer, inner, convert = _NESTED[field]
                rows = (item or _EMPTY).get(outer, ())
                return [[*map(convert, (row or _EMPTY).get(inner, ()))] for row in rows]
    except (AttributeError, KeyError, TypeError, ValueError):
        pass  # of a kind that we do not decode
    return None


def escape(text: str) -> str:
    return text.replace("\\", "\\\\")


def unescape(text: str) -> str:
    """Undo C escapes, in which GE writes each byte outside ASCII as an octal number."""
    if "\\" not in _text(text):
        return text
    return unescaped(text.encode("utf-8", "replace")).decode("utf-8", "replace")


_ITEMS: dict[str, Any] = {"s": _text, "i": int, "f": float, "b": bool, "dt": int}
_SCALARS = _ITEMS | {"s": unescape}  # ATC escapes a single string, but not those in a list
_NESTED: dict[str, tuple[str, str, Any]] = {
    "list_list_int": ("list_list_i", "list_i", int),
    "list_list_float": ("list_list_f", "list_f", float),
}
