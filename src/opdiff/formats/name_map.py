"""msprobe's mapping files, in YAML: the actual side's names on the left."""

from __future__ import annotations

import re
from typing import NamedTuple

from opdiff.core import limits
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, read_text
from opdiff.core.messages import Message

_TENSOR = re.compile(r"\.(?:input|output|parameters)\.[\w.]+$")
_CALL = re.compile(r"\.(?:forward|backward|parameters_grad)(?:\.\d+)?$")
_BYTES = 16 * limits.MIB


class NameMap(NamedTuple):
    parts: dict[str, str]  # of modules' names: msprobe's -cm
    calls: dict[str, str]  # -dm
    children: dict[str, dict[str, str]]  # by the parent's class: -lm


def read_name_map(path: PathLike) -> NameMap:
    """Each entry's form says which kind it is, so one file may hold all three."""
    found = NameMap({}, {}, {})
    for key, value in _document(path).items():
        if isinstance(value, dict):
            # Of a list of several children, the first stands for all.
            firsts = {k: x[0] if isinstance(x, list) and x else x for k, x in value.items()}
            found.children[key] = {k: _name(path, k, x) for k, x in firsts.items()}
        elif _CALL.search(call := _TENSOR.sub("", key)):
            found.calls[call] = _TENSOR.sub("", _name(path, key, value))
        else:
            found.parts[key] = _name(path, key, value)
    return found


def _document(path: PathLike) -> dict[str, object]:
    import yaml

    try:
        # This loader makes only strings, lists and dicts, so a child called "0" or "on" stays one.
        document = yaml.load(read_text(path, _BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise OpdiffError(Message("calls.not_yaml", path=path, cause=str(error))) from error
    if not isinstance(document, dict):
        raise OpdiffError(Message("calls.not_a_map", path=path))
    return document


def _name(path: PathLike, key: str, value: object) -> str:
    if not (key and value and isinstance(value, str)):
        raise OpdiffError(Message("calls.bad_entry", path=path, key=key))
    return value
