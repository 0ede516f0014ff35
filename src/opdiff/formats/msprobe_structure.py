"""The files beside dump.json: which call ran within which, and from what line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opdiff.core.calls import mirrored
from opdiff.core.run import OpRecord
from opdiff.formats.documents import read_json

CONSTRUCT, STACK = "construct.json", "stack.json"
_FRAME = re.compile(r"File (.{1,4096}?), line (\d{1,9}), in ")
_NOT_THE_MODEL = re.compile(r"/(?:torch|torch_npu|mindspore|msprobe)/|/transformers/utils/")


def parents(folder: Path) -> dict[str, str]:
    found = {}
    for name, parent in _entries(folder / CONSTRUCT):
        if isinstance(parent, list) and parent:  # Megatron's runs add the micro-step
            parent = parent[0]
        if isinstance(parent, str) and parent:
            found[name] = parent
    return found


def sources(folder: Path) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for key, entry in _entries(folder / STACK):
        match entry:
            case [list(names), list(frames)]:
                found |= dict.fromkeys(map(str, names), _line(frames))
            case list(frames):  # the old form
                found[key] = _line(frames)
    return found


def with_backward_parents(records: list[OpRecord]) -> list[OpRecord]:
    """A module's backward hook can fire before its children's, so the forward nesting is used.

    A parameter's gradient belongs to the backward call that is next, or else to the last.
    """
    forward = {x.name: x for x in records if x.call and x.call.phase == "forward"}
    backward = [(n, x, x.call) for n, x in enumerate(records) if x.call and x.name not in forward]
    enclosing = {call.module: x.name for _, x, call in backward if call.phase == "backward"}
    for place, record, call in reversed(backward):
        if call.phase == "parameters_grad":
            records[place] = record._replace(parent=enclosing.get(call.module))
            continue
        enclosing[call.module] = record.name
        if twin := forward.get(mirrored(record.name, "backward", "forward")):
            parent = twin.parent and mirrored(twin.parent, "forward", "backward")
            records[place] = record._replace(parent=parent, source=twin.source)
    return records


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    # msprobe creates these files empty, and fills them when the step ends.
    document = read_json(path) if path.is_file() and path.stat().st_size else None
    return iter(document.items() if isinstance(document, dict) else ())


def _line(frames: list[Any]) -> str | None:
    """The innermost frame of the model's own code."""
    found = (_FRAME.match(frame) for frame in frames if isinstance(frame, str))
    return next((f"{x[1]}:{x[2]}" for x in found if x and not _NOT_THE_MODEL.search(x[1])), None)
