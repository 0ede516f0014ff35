"""The key `messages` of report.json: the code and values behind each of its English texts.

It maps a field, such as `tensors.reason`, to that field's distinct texts, and each of those to
`{"code": ..., "values": ...}`. Going by field keeps an operator named "overflow" a name.
"""

from __future__ import annotations

import dataclasses
import math
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any

from opdiff.core.messages import Message, recalled
from opdiff.core.table import Table

Restored = Mapping[str, Mapping[str, str]]  # by field, then by English text
_WORDED = (
    "reason",
    "custom",
    "declined",
)  # a table's other columns hold names and paths, and are long
_hints: Callable[[Any], dict[str, Any]] = cache(typing.get_type_hints)


def of_result(result: Any) -> dict[str, dict[str, Any]]:
    """`result` is a dataclass. Every field that is annotated as text is looked at, however deep."""
    return {
        place: of_texts(found)
        for name, kind in _hints(type(result)).items()
        if vars(result)[name] and _may_hold_text(kind)
        for place, found in _found_in(vars(result)[name], kind, name)
    }


def of_texts(texts: Iterable[str]) -> dict[str, Any]:
    """One field's entries. Texts that read alike share the values of the first."""
    distinct = dict.fromkeys(text for text in texts if isinstance(text, Message))
    return {str(message): _stored(message) for message in distinct}


def restored(stored: Mapping[str, Mapping[str, Any]]) -> Restored:
    return {
        place: {english: _restored(english, entry) for english, entry in texts.items()}
        for place, texts in stored.items()
    }


def within(place: str, field: str) -> str:
    return f"{place}.{field}" if place else field


def _found_in(value: Any, kind: Any, place: str) -> Iterator[tuple[str, list[str]]]:
    if not isinstance(value, Table):
        yield from _found([value], kind, place)
        return
    for name, hint in _hints(value.kind).items():
        if name in _WORDED:
            yield from _found(list(value.columns[name]), hint, within(place, name))


def _found(column: list[Any], kind: Any, place: str) -> Iterator[tuple[str, list[str]]]:
    """A whole column at a time, and only where text can be: a result may have 100,000 rows."""
    if kind in (str, Message):
        if Message in set(map(type, column)):
            yield place, column
        return
    for take, part, name in _text_parts(kind):
        if inner := list(take(column)):
            yield from _found(inner, part, within(place, name) if name else place)


@cache
def _text_parts(kind: Any) -> list[tuple[Callable[[list[Any]], Iterable[Any]], Any, str]]:
    """How to get each part from a column of `kind`, the part's type, and its name if a field."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        fields = [(name, hint) for name, hint in _hints(kind).items() if _may_hold_text(hint)]
        return [(partial(map, attrgetter(name)), hint, name) for name, hint in fields]
    if origin is tuple:
        return [(chain.from_iterable, parts[0], "")]
    if origin is Mapping:
        return [(lambda column: (x for each in column for x in each.values()), parts[1], "")]
    return [(partial(filter, None), parts[0], "")] if type(None) in parts else []


@cache
def _may_hold_text(kind: Any, outer: tuple[Any, ...] = ()) -> bool:
    if kind in outer:  # a tree
        return False
    inner = _hints(kind).values() if dataclasses.is_dataclass(kind) else typing.get_args(kind)
    return kind in (str, Message) or any(_may_hold_text(x, (*outer, kind)) for x in inner)


def _stored(value: Any) -> Any:
    if isinstance(value, Message):
        values = {name: _stored(item) for name, item in value.values.items()}
        return {"code": value.code, "values": values}
    if isinstance(value, list):
        return list(map(_stored, value))
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, int) and value.bit_length() > 63:  # a damaged header's; orjson rounds it
        return {"int": str(value)}
    return value


def _restored(english: str, entry: Any) -> str:
    """Codes and templates change between releases. The stored English is always right."""
    try:
        message: Message = _value(entry, english)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return english
    return message if isinstance(message, Message) else english


def _value(stored: Any, english: str | None = None) -> Any:
    if isinstance(stored, list):
        return list(map(_value, stored))
    if not isinstance(stored, dict):
        return stored
    if "code" not in stored:
        return float(stored["float"]) if "float" in stored else int(stored["int"])
    values = {name: _value(item) for name, item in stored["values"].items()}
    return recalled(stored["code"], values, english)
