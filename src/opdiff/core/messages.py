"""Messages are data: a code and its values, put into words at the edge, in either language.

The code `topic.name` is the entry `name` of `catalogue/topic.json`. Its templates are Python's,
with three more formats: `{error:percent}`, `{index:at}` and `{names:list}`.
"""

from __future__ import annotations

import os
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

import orjson

Language = Literal["en", "zh"]
CATALOGUE = os.path.join(os.path.dirname(__file__), "catalogue")

_SENTENCES = "sentences"  # the one code that has no template
_SPACE = {"en": " ", "zh": ""}
_COMMA = {"en": ", ", "zh": "、"}
_MOST_LISTED = 4


class Message(str):
    """It reads as its English words. Never cut or join it as a string, which loses the code."""

    code: str
    values: Mapping[str, Any]  # numbers, text, other messages, and lists of those

    def __new__(cls, code: str, /, **values: Any) -> Message:
        message = super().__new__(cls, _words(code, values, "en"))
        message.code, message.values = code, values
        return message

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, Any]]:
        return (self.code,), dict(self.values)


def sentences(*parts: str | None) -> str:
    """Several messages as one. Empty parts are left out."""
    kept = [part for part in parts if part]
    return Message(_SENTENCES, parts=kept) if len(kept) > 1 else next(iter(kept), "")


def worded(text: str, language: Language) -> str:
    """A message in `language`. Other text, such as a name, stays as it is."""
    if isinstance(text, Message) and language != "en":
        return _words(text.code, text.values, language)
    return text


def percent(ratio: float) -> str:
    value = 100 * ratio
    return f"{value:,.0f}%" if 100 <= value < 1e9 else f"{value:.2g}%".replace("1e+02", "100")


def _at(index: Iterable[int]) -> str:
    return f"[{','.join(str(int(i)) for i in index)}]"


def _shortened(items: Sequence[Any]) -> Sequence[Any]:
    return items if len(items) <= _MOST_LISTED else [*items[: _MOST_LISTED - 1], "...", items[-1]]


_FORMATS: dict[str, Callable[[Any], str]] = {"percent": percent, "at": _at}


class _Formatter(string.Formatter):
    def __init__(self, language: Language) -> None:
        self.language = language

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec in _FORMATS:
            return _FORMATS[format_spec](value)
        if isinstance(value, list | tuple):
            items = _shortened(value) if format_spec == "list" else value
            return _COMMA[self.language].join(self.format_field(item, "") for item in items)
        return format(worded(value, self.language), format_spec)


def _words(code: str, values: Mapping[str, Any], language: Language) -> str:
    if code == _SENTENCES:
        return _SPACE[language].join(worded(part, language) for part in values["parts"])
    topic, _, name = code.partition(".")
    return _Formatter(language).vformat(_topic(topic)[name][language], (), values)


@cache
def _topic(name: str) -> dict[str, dict[str, str]]:
    with open(os.path.join(CATALOGUE, f"{name}.json"), "rb") as file:
        return orjson.loads(file.read())
