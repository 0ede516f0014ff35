"""report.json: a result, whole. Every later release must open what this one writes."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import groupby, islice, repeat
from typing import Any, TypeVar

import orjson

from opdiff import __version__
from opdiff.core import limits, stored_messages
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, read_text
from opdiff.core.messages import Message
from opdiff.core.packed_stats import PackedStats
from opdiff.core.result import FORMAT_VERSION, Comparison, TensorResult, TensorSource
from opdiff.core.series import Series
from opdiff.core.stats import Stats
from opdiff.core.table import Table, map_shared

T = TypeVar("T")
_TOGETHER = 128  # items of a long list, whose text then stays in the processor's cache


def encode(result: Any) -> bytes:
    return b"".join(pieces(result))


def pieces(result: Any) -> Iterator[bytes]:
    """`result` is a dataclass of `core.result`. Whole, its text would be as large as itself."""
    # Through `vars`, as reading `ops` or `tensors` would make every item.
    fields = {field.name: vars(result)[field.name] for field in dataclasses.fields(result)}
    del fields["files"]  # they say where this process wrote, which a copied report cannot
    if isinstance(result, Comparison):
        fields |= {"ops": _objects(result.op_table), "tensors": _objects(result.tensor_table)}
    elif isinstance(result, Series):
        fields["cells"] = iter(result.cells)
    versions = {"format_version": FORMAT_VERSION, "opdiff_version": __version__}
    return streamed({**versions, **fields, "messages": stored_messages.of_result(result)})


def _objects(table: Table[Any]) -> Iterator[dict[str, Any]]:
    columns: dict[str, Iterable[Any]] = dict(table.columns)
    if table.kind is TensorResult:
        columns["stats"] = map_shared(_written, columns["stats"])  # copies share theirs
        columns |= {side: map(_source, columns[side]) for side in ("actual", "reference")}
    rows = zip(*columns.values(), strict=True)
    return map(dict, map(zip, repeat(tuple(columns)), rows))


def _written(stats: Stats) -> orjson.Fragment:
    return orjson.Fragment(dumps(stats.as_dict() if type(stats) is PackedStats else stats)[:-1])


def _source(source: TensorSource | None) -> object:
    """orjson writes a dict in a fifth of the time."""
    if source is None:
        return None
    path, dtype, layout, address = source
    return {"path": path, "dtype": dtype, "layout": layout, "address": address}


def streamed(document: object, text: Callable[[Message], object] = str) -> Iterator[bytes]:
    """As `dumps`, in pieces. An iterator is a long list, and a function makes its value in turn."""
    yield from _streamed(document, text)
    yield b"\n"


def _streamed(value: Any, text: Callable[[Message], object]) -> Iterator[bytes]:
    if callable(value):
        yield from _streamed(value(), text)
    elif isinstance(value, Iterator):
        opening = b"["
        while items := list(islice(value, _TOGETHER)):
            yield opening + dumps(items, text)[1:-2]
            opening = b","
        yield b"]" if opening == b"," else b"[]"
    elif isinstance(value, dict) and any(map(_is_deferred, value.values())):
        opening = b"{"
        for is_deferred, fields in groupby(value.items(), lambda field: _is_deferred(field[1])):
            if not is_deferred:  # together, as a series writes thousands of small reports
                yield opening + dumps(dict(fields), text)[1:-2]
                opening = b","
            for name, item in fields if is_deferred else ():
                yield opening + f'"{name}":'.encode()
                yield from _streamed(item, text)
                opening = b","
        yield b"}"
    else:
        yield dumps(value, text)[:-1]


def _is_deferred(value: object) -> bool:
    return callable(value) or hasattr(value, "__next__")


def dumps(document: object, text: Callable[[Message], object] = str) -> bytes:
    """`text` says how to write a message. By default it is its English words."""
    option = orjson.OPT_APPEND_NEWLINE
    if text is not str:  # which orjson does itself, faster
        option |= orjson.OPT_PASSTHROUGH_SUBCLASS
    try:
        return orjson.dumps(document, lambda value: _plain(value, text), option)
    except orjson.JSONEncodeError:  # a file name that is not UTF-8
        return orjson.dumps(_plain(document, text), option=option)


def _plain(value: Any, text: Callable[[Message], object]) -> object:
    """The slow way to what orjson can write."""
    if isinstance(value, Message):
        value = text(value)
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {_plain(key, str): _plain(item, text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, text) for item in value]
    return value.item() if hasattr(value, "item") else value  # NumPy's scalars


def load(path: PathLike) -> Comparison | Series:
    """The result that a report.json holds."""
    document = read_document(path)
    if "cells" in document:
        return decode(document, Series, path)
    result = decode(document, Comparison, path)
    named = {each.op for each in result.tensors} | {x for op in result.ops for x in op.producers}
    named.update(name for group in result.to_check for name in group.ops)
    if strays := named - {op.name for op in result.ops}:
        raise _damaged(path, Message("report_file.no_operator", name=min(strays)))
    return result


def read_document(path: PathLike) -> dict[str, Any]:
    try:
        document = orjson.loads(read_text(path, limits.REPORT_BYTES))
    except orjson.JSONDecodeError as error:
        raise OpdiffError(Message("report_file.not_json", path=path, error=error)) from error
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise OpdiffError(Message("report_file.no_version", path=path))
    if version > FORMAT_VERSION:
        raise OpdiffError(Message("report_file.newer", path=path, version=version))
    return document


def decode(document: Mapping[str, Any], kind: type[T], path: PathLike) -> T:
    try:
        messages = stored_messages.restored(document.get("messages", {}))
        result: T = _reader(kind, "", messages)(document)
        return result
    except (TypeError, AttributeError, RecursionError) as error:
        raise _damaged(path, error) from error


def _damaged(path: PathLike, why: object) -> OpdiffError:
    return OpdiffError(Message("report_file.damaged", path=path, cause=why))


def _reader(kind: Any, place: str, messages: stored_messages.Restored) -> Callable[[Any], Any]:
    """A function from JSON values to `kind`, which checks them against its annotations."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        read = _reader(parts[0], place, messages)
        return lambda value: None if value is None else read(value)
    if origin is tuple:
        read = _reader(parts[0], place, messages)
        return lambda value: tuple(map(read, _checked(value, list)))
    if origin is Mapping:
        read = _reader(parts[1], place, messages)
        return lambda value: {key: read(item) for key, item in value.items()}
    if origin is typing.Literal:
        return lambda value: value if value in parts else _checked(value, ())
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        hints = typing.get_type_hints(kind)
        field = cache(
            lambda name: _reader(hints[name], stored_messages.within(place, name), messages)
        )
        return lambda value: kind(**{k: field(k)(v) for k, v in value.items() if k in hints})
    if kind is float:  # JSON has no inf, which sums of float64 values can reach
        return lambda value: float("inf") if value is None else _checked(value, int | float)
    if kind in (str, Message):
        known = messages.get(place, {})
        return lambda value: known.get(_checked(value, str), value)
    return lambda value: _checked(value, kind)


def _checked(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(Message("report_file.unexpected", value=str(value)[:40]))
    return value
