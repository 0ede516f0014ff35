"""Messages are data: a code and its values, put into words at the edge, in either language.

The code `topic.name` is the entry `name` of `catalogue/topic.json`. Its templates are Python's,
with more formats: `{error:percent}`, `{index:at}`, `{names:list}` (shortened), `{names:and}`,
`{names:or}`, `{paths:lines}` and `{count:file/files}`. A list without a format is joined with
commas, or with semicolons if its items hold commas.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

Language = Literal["en", "zh"]
CATALOGUE = os.path.join(os.path.dirname(__file__), "catalogue")

_SENTENCES = "sentences"  # the one code that has no template
_SPACE = {"en": " ", "zh": ""}
_COMMA = {"en": ", ", "zh": "、"}
_SEMICOLON = {"en": "; ", "zh": "；"}
_JOINTS = {
    "and": {"en": " and ", "zh": " 和 "},
    "or": {"en": " or ", "zh": " 或 "},
    "lines": {"en": "\n  ", "zh": "\n  "},
}
_MOST_LISTED = 4


class Message(str):
    """It reads as its English words. Never cut or join it as a string, which loses the code."""

    code: str
    values: Mapping[str, Any]  # numbers, text, other messages, and lists of those

    def __new__(cls, code: str, /, **values: Any) -> Message:
        if not values:
            return _fixed(code)
        values = {name: _plain(value) for name, value in values.items()}
        return _made(_words(code, values, "en"), code, values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _made, (str(self), self.code, self.values)


def _made(english: str, code: str, values: Mapping[str, Any]) -> Message:
    message = str.__new__(Message, english)
    message.code, message.values = code, values
    return message


@cache
def _fixed(code: str) -> Message:
    """Built once, as the same reason can be given for 100,000 rows."""
    return _made(_words(code, {}, "en"), code, {})


def _plain(value: Any) -> Any:
    """A value as a report can store it, so that it is worded alike when it is read back."""
    if isinstance(value, str) or value is None or type(value) in (int, float, bool):
        return value
    if isinstance(value, BaseException):
        said = value.args[0] if len(value.args) == 1 else None
        return said if isinstance(said, Message) else str(value)
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return value.tolist()
    if isinstance(value, Iterable) and type(value).__str__ is object.__str__:
        return [_plain(item) for item in value]
    return str(value)  # a path, a port, a dtype


def sentences(*parts: str | None) -> str:
    """Several messages as one. Empty parts are left out."""
    kept = [part for part in parts if part]
    return Message(_SENTENCES, parts=kept) if len(kept) > 1 else next(iter(kept), "")


def recalled(code: str, values: Mapping[str, Any], english: str | None = None) -> Message:
    """A message that some release stored, in the `english` that it had then.

    Raises LookupError, TypeError or ValueError unless today's templates can say all of it.
    """
    if code != _SENTENCES:
        if f"{code.partition('.')[0]}.json" not in _topic_files():
            raise KeyError(code)
        if values.keys() != {name for _, name, _, _ in _template(code, "en") if name}:
            raise KeyError(code)
    _words(code, values, "zh")  # so that it cannot fail later, when it is shown
    return _made(english or _words(code, values, "en"), code, values)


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


def _formatted(value: Any, spec: str, language: Language) -> str:
    if spec in _FORMATS:
        return _FORMATS[spec](value)
    if "/" in spec:
        return spec.split("/")[value != 1]
    if isinstance(value, list):
        items = _shortened(value) if spec == "list" else value
        words = [_formatted(item, "", language) for item in items]
        has_commas = any(isinstance(x, Message) and ", " in x for x in items)
        return _JOINTS.get(spec, _SEMICOLON if has_commas else _COMMA)[language].join(words)
    text = format(worded(value, language), spec)
    is_readable = spec.endswith("g") and "e+0" in text  # 8,680 and not 8.68e+03
    return f"{float(text):,.0f}" if is_readable else text


def _words(code: str, values: Mapping[str, Any], language: Language) -> str:
    if code == _SENTENCES:
        return _SPACE[language].join(worded(part, language) for part in values["parts"])
    words = []
    for text, name, spec, conversion in _template(code, language):
        words.append(text)
        if name:
            value = repr(values[name]) if conversion == "r" else values[name]
            words.append(_formatted(value, spec or "", language))
    return "".join(words)


@cache
def _template(
    code: str, language: Language
) -> list[tuple[str, str | None, str | None, str | None]]:
    import string  # here and not above, as every command loads this module at its start

    topic, _, name = code.partition(".")
    return list(string.Formatter().parse(_topic(topic)[name][language]))


@cache
def _topic_files() -> list[str]:
    return os.listdir(CATALOGUE)


@cache
def _topic(name: str) -> dict[str, dict[str, str]]:
    import json

    with open(os.path.join(CATALOGUE, f"{name}.json"), "rb") as file:
        topic: dict[str, dict[str, str]] = json.load(file)
    return topic
