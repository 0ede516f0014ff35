"""JSON documents from strangers: parsed, then checked piece by piece as they are used."""

from typing import Any, TypeVar

import orjson

from opdiff.core.errors import DamagedFile
from opdiff.core.files import PathLike, read_text
from opdiff.core.messages import Message

_T = TypeVar("_T")


def read_json(path: PathLike) -> Any:
    try:
        return orjson.loads(read_text(path))
    except orjson.JSONDecodeError as error:
        raise DamagedFile(
            Message("formats.not_json", path=path, line=error.lineno, cause=error.msg)
        ) from error


def checked(value: object, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise DamagedFile(
            Message("formats.wrong_type", what=what, kind=Message(f"json_type.{kind.__name__}"))
        )
    return value
