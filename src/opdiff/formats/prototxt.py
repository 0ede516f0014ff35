"""Caffe's network text, read without a schema so that edits leave every other byte alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opdiff.core import limits
from opdiff.core.errors import DamagedFile, OpdiffError
from opdiff.core.files import PathLike, check_size
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.formats.escapes import unescaped

_TOKEN = re.compile(
    r"""(?P<skip>[\s,;\ufeff]+|\#[^\r\n]*)
      | (?P<text>"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*')
      | (?P<word>[^\s,;\#"'{}<>\[\]:]+)
      | (?P<mark>.)""",
    re.VERBOSE,
)
_CLOSERS = {"{": "}", "<": ">"}
_FILE_BYTES = 16 * limits.MIB  # the deepest published networks take under 1 MiB

Span = tuple[int, int]


class Field(NamedTuple):
    """`key: text`, or `key { fields }`. The span is the text's, or the whole block's."""

    key: str
    span: Span
    text: str = ""
    fields: tuple[Field, ...] = ()

    def each(self, *keys: str) -> list[Field]:
        """The fields found by following `keys` down from here."""
        found = [self]
        for key in keys:
            found = [inner for outer in found for inner in outer.fields if inner.key == key]
        return found

    def texts(self, *keys: str) -> list[str]:
        return [field.text for field in self.each(*keys)]


class LayerText(NamedTuple):
    name: str
    type: str
    bottoms: list[Field]
    tops: list[Field]
    block: Field

    @property
    def only_trains(self) -> bool:
        included = self.block.texts("include", "phase")
        return set(included) == {"TRAIN"} or "TEST" in self.block.texts("exclude", "phase")


@dataclass(frozen=True)
class NetworkText:
    path: str
    source: str  # bytes that are not UTF-8, as in GBK comments, are kept as surrogates
    root: Field
    layers: list[LayerText]

    def edited(self, edits: Iterable[tuple[Span, str]], part: Span | None = None) -> bytes:
        """The file, or a part of it, with each span replaced."""
        pieces, (done, last) = [], part or self.root.span
        for (start, end), text in sorted(edits):
            pieces += [self.source[done:start], text]
            done = end
        return _encoded("".join([*pieces, self.source[done:last]]))

    def wiring(self) -> Iterator[tuple[LayerText, list[Port]]]:
        """Each layer that runs at inference, with the last writer of each of its bottoms."""
        writers = {name: Port(name, 0) for name in self.root.texts("input")}
        for layer in self.layers:
            if layer.only_trains:
                continue
            for bottom in layer.bottoms:
                if bottom.text not in writers:
                    raise OpdiffError(
                        Message(
                            "prototxt.unwritten_blob",
                            path=self.path,
                            layer=layer.name,
                            blob=bottom.text,
                        )
                    )
            yield layer, [writers[bottom.text] for bottom in layer.bottoms]
            writers |= {top.text: Port(layer.name, slot) for slot, top in enumerate(layer.tops)}


def read_network(path: PathLike) -> NetworkText:
    return parse_network(_content(path), str(path))


def read_fields(path: PathLike) -> Field:
    """Any file in protobuf's text form."""
    return _parsed(_content(path), str(path))[1]


def _content(path: PathLike) -> bytes:
    try:
        check_size(path, _FILE_BYTES)
        return Path(path).read_bytes()
    except OSError as error:
        raise OpdiffError(Message("core.unreadable", path=path, cause=error.strerror)) from error


def _parsed(content: bytes, path: str) -> tuple[str, Field]:
    if b"\0" in content:
        raise DamagedFile(Message("prototxt.not_utf8", path=path))
    source = content.decode("utf-8", "surrogateescape")
    return source, Field("", (0, len(source)), fields=_FieldParser(source, path).fields("", 0))


def parse_network(content: bytes, path: str) -> NetworkText:
    source, root = _parsed(content, path)
    layers = [
        LayerText(
            "".join(block.texts("name")[-1:]),
            "".join(block.texts("type")[-1:]),
            block.each("bottom"),
            block.each("top"),
            block,
        )
        for block in root.fields
        if block.key in ("layer", "layers")
    ]
    if not any(layer.tops for layer in layers):
        raise OpdiffError(Message("prototxt.no_layers", path=path))
    return NetworkText(path, source, root, layers)


class _FieldParser:
    def __init__(self, source: str, path: str) -> None:
        self._source, self._path = source, path
        self._tokens = (token for token in _TOKEN.finditer(source) if token.lastgroup != "skip")
        self._kind, self._token, self._span = "", "", (0, 0)
        self._advance()

    def fields(self, closer: str, depth: int) -> tuple[Field, ...]:
        if depth > limits.NESTING:
            raise self._error(Message("prototxt.less_nesting", limit=limits.NESTING))
        found = []
        while self._token != closer:
            if self._kind != "word":
                raise self._error(
                    Message("prototxt.field_or_closer", closer=closer)
                    if closer
                    else Message("prototxt.field")
                )
            key, start = self._token, self._span[0]
            self._advance()
            has_colon = self._skip(":")
            if self._skip("["):
                while not self._skip("]"):
                    found.append(self._value(key, self._span[0], depth))
            elif has_colon or self._token in _CLOSERS:
                found.append(self._value(key, start, depth))
            else:
                raise self._error(Message("prototxt.colon_or_brace", key=key[:40]))
        return tuple(found)

    def _value(self, key: str, key_start: int, depth: int) -> Field:
        kind, token, (start, end) = self._kind, self._token, self._span
        if kind not in ("word", "text") and token not in _CLOSERS:
            raise self._error(Message("prototxt.value", key=key[:40]))
        self._advance()
        if kind == "word":
            return Field(key, (start, end), token)
        if kind == "text":
            parts = [token]
            while self._kind == "text":  # adjacent strings join
                parts.append(self._token)
                end = self._span[1]
                self._advance()
            return Field(key, (start, end), "".join(map(_unquoted, parts)))
        fields = self.fields(_CLOSERS[token], depth + 1)
        end = self._span[1]
        self._advance()
        return Field(key, (key_start, end), fields=fields)

    def _skip(self, mark: str) -> bool:
        if found := self._token == mark:
            self._advance()
        return found

    def _advance(self) -> None:
        if token := next(self._tokens, None):
            self._kind, self._token, self._span = str(token.lastgroup), token[0], token.span()
        else:
            self._kind, self._token = "", ""

    def _error(self, expected: str) -> DamagedFile:
        line = self._source.count("\n", 0, self._span[0]) + 1
        found = self._token[:40] or Message("prototxt.end")
        return DamagedFile(
            Message(
                "prototxt.unexpected", path=self._path, line=line, expected=expected, found=found
            )
        )


def _unquoted(token: str) -> str:
    return unescaped(_encoded(token[1:-1])).decode("utf-8", "surrogateescape")


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
