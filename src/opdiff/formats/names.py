"""What file names say, and mapping.csv, which holds the names too long for a file."""

import os
import re
from functools import lru_cache
from pathlib import Path
from sys import intern
from typing import Literal, NamedTuple

from opdiff.core.errors import OpdiffError
from opdiff.core.files import read_text
from opdiff.core.run import mangle

MAPPING = "mapping.csv"
NAME_BYTES = 255

Kind = Literal["device", "mindspore", "reference", "quant", "simulator", "overflow"]
_SUFFIXES: dict[str, Kind] = {
    "npy": "reference",
    "pb": "reference",
    "quant": "quant",
    "dump": "simulator",
}

_N = r"([0-9]{1,20})"
# type.name.task[.stream].time[.task type.context.thread.device]
_DEVICE = re.compile(rf"([^.]+)\.(.+?)\.{_N}(?:\.{_N})?\.{_N}(?:\.[0-4]\.{_N}\.{_N}\.[0-9]+)?")
_REFERENCE = re.compile(rf"(.+)\.{_N}\.{_N}\.[A-Za-z]+")
_MINDSPORE = re.compile(
    rf"([^.]+)\.(.+?)\.{_N}(?:\.{_N})?\.{_N}\.(input|output)\.{_N}\.([A-Z]\w*)(?:\.\w+)?\.(?i:npy)"
)
_HASHED = re.compile(r"[0-9]{8,20}\.npy|[0-9]{15,20}")
_MAPPING_LINE = re.compile(r'^[ "]*([^\s",;]+)[ "]*[,;\t](.*)', re.MULTILINE)


class FileName(NamedTuple):
    kind: Kind
    op: str
    timestamp: int
    slot: int = 0  # of a file that holds one tensor
    type: str = ""
    task: int = 0
    stream: int | None = None
    context: int | None = None
    thread: int | None = None
    is_input: bool = False
    layout: str = "ND"


class Listed(NamedTuple):
    timestamp: int  # first, so that files sort oldest first
    path: str
    name: FileName


def parse(name: str) -> FileName | None:
    """None for a stray file."""
    if name[:1] == ".":  # macOS leaves "._NAME" beside each file that it copies
        return None
    if not name.isascii():  # devices write UTF-8, whatever this machine's locale is
        name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    if name[-1:].isdigit():
        return _parse_device(name)
    kind = _SUFFIXES.get(name.rpartition(".")[2].lower())
    if kind and (found := _REFERENCE.fullmatch(name)):
        return FileName(kind, found[1], int(found[3]), int(found[2]))
    if kind and (found := _MINDSPORE.fullmatch(name)):
        op_type, op, _, _, time, role, slot, layout = found.groups()
        layout, is_input = "ND" if layout == "DefaultFormat" else layout, role == "input"
        return FileName(
            "mindspore", op, int(time), int(slot), op_type, is_input=is_input, layout=layout
        )
    return None


def _parse_device(name: str) -> FileName | None:
    found = _DEVICE.fullmatch(name)
    if not found or found[1] == "exception_info":
        return None
    op_type, op, task, stream, time, context, thread = found.groups()
    return FileName(
        "overflow" if op_type == "Opdebug" else "device",
        op,
        int(time),
        0,
        intern(op_type),
        int(task),
        int(stream) if stream else None,
        int(context) if context else None,
        int(thread) if thread else None,
    )


def looks_hashed(name: str) -> bool:
    return _HASHED.fullmatch(name) is not None


def read_mapping(folder: str) -> dict[str, str]:
    """The real name of each renamed file. Real names are only ever parsed, never opened."""
    path = os.path.join(folder, MAPPING)
    if not os.path.isfile(path):
        return {}
    status = os.stat(path)
    return _mapping(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=4)
def _mapping(path: str, version: tuple[int, ...]) -> dict[str, str]:
    return {short: name.strip(' \t",;') for short, name in _MAPPING_LINE.findall(read_text(path))}


def real_name(path: str) -> str:
    """The name that a file would have, were it not too long."""
    folder, name = os.path.split(path)
    try:
        return name if parse(name) else read_mapping(folder).get(name, name)
    except OpdiffError:
        return name  # one file is readable without its name


def dump_name(op_type: str, op_name: str, task: int, timestamp: int, stream: int = 0) -> str:
    """The name under which CANN dumps an operator."""
    return f"{mangle(op_type)}.{mangle(op_name)}.{task}.{stream}.{timestamp}"


def reference_name(op_name: str, slot: int, timestamp: int) -> str:
    return f"{mangle(op_name)}.{slot}.{timestamp}.npy"


def fitting_path(folder: Path, name: str) -> Path:
    """Where to write the file `name`. As on a device, a long name is hashed and listed."""
    if len(os.fsencode(name)) < NAME_BYTES and name.isprintable():
        return folder / name
    import hashlib

    digest = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8], "little")
    short = f"{digest:020}{'.npy' if name.endswith('.npy') else ''}"
    list_in_mapping(folder, short, name)
    return folder / short


def list_in_mapping(folder: Path, short: str, name: str) -> None:
    """Append to mapping.csv, in one write, so that concurrent writers lose nothing."""
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    one_line = " ".join(name.splitlines())
    with open(os.open(folder / MAPPING, flags, 0o600), "a+b", buffering=0) as file:
        file.seek(max(0, file.tell() - 1))
        start = "" if file.read(1) in (b"", b"\n") else "\n"
        file.write(f"{start}{short},{one_line}\n".encode("utf-8", "backslashreplace"))
