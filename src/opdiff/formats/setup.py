"""opdiff_setup.json: what a PyTorch recording holds beside its manifest. Older ones lack it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from opdiff.core.calls import unwrapped
from opdiff.core.errors import DamagedFile, OpdiffError
from opdiff.core.files import PathLike, publish
from opdiff.core.messages import Message
from opdiff.core.setup import Compilation, Miscompiled, Setup
from opdiff.core.tensor import Unreadable
from opdiff.formats.documents import checked, read_json
from opdiff.formats.loose import read_npy

NAME = "opdiff_setup.json"
_STATE = "optimizer_state"
# By weight and key, as it was before the step: a tensor or a number.
OptimiserState = Mapping[str, Mapping[str, Any]]


def write_setup(folder: Path, setup: Setup, state: OptimiserState) -> Path:
    faults = [each._asdict() for each in setup.compilation.faults]
    compilation = setup.compilation._asdict() | {"faults": faults}
    document = {"settings": setup.settings, "compilation": compilation, _STATE: state}
    return publish(folder / NAME, orjson.dumps(document, option=orjson.OPT_APPEND_NEWLINE))


def read_setup(folder: PathLike) -> Setup:
    with _document(folder) as document:
        found = checked(document.get("compilation", {}), dict, "compilation")
        tried, untried = (checked(found.get(key, 0), int, key) for key in ("tried", "untried"))
        faults = tuple(map(_fault, checked(found.get("faults", []), list, "faults")))
        settings = checked(document.get("settings", {}), dict, "settings")
        return Setup(settings, Compilation(tried, untried, faults))


def read_state(folder: PathLike) -> OptimiserState:
    with _document(folder) as document:
        if _STATE not in document:
            raise OpdiffError(Message("training.no_state", path=folder))
        return {
            unwrapped(name): {k: _value(folder, x) for k, x in checked(state, dict, name).items()}
            for name, state in checked(document[_STATE], dict, _STATE).items()
        }


@contextmanager
def _document(folder: PathLike) -> Iterator[dict[str, Any]]:
    path = Path(folder, NAME)
    document = read_json(path) if path.is_file() else {}
    try:
        yield checked(document, dict, NAME)
    except DamagedFile as error:
        raise DamagedFile(Message("manifest.damaged", path=path, error=error)) from error


def _fault(entry: object) -> Miscompiled:
    fault = checked(entry, dict, "faults[]")
    module, kind = (checked(fault.get(key), str, key) for key in ("module", "type"))
    error = None if fault.get("error") is None else checked(fault["error"], float, "error")
    return Miscompiled(module, kind, error, fault.get("is_backward") is True)


def _value(folder: PathLike, entry: object) -> object:
    if not isinstance(entry, dict):
        return entry
    found = read_npy(Path(folder), checked(entry.get("file"), str, "file"))
    if isinstance(found, Unreadable):
        raise OpdiffError(found.reason)
    return found
