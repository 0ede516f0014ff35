"""The containers that hold tensors, told apart by content. A new one is a module and a row here."""

import os
import re
from collections.abc import Callable
from functools import cache
from importlib import import_module

from opdiff.core.compact import make
from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.formats.dump import Dump, OpenFile, damaged

# The first whose pattern a file begins with reads it. Each module has `read(source) -> Dump`.
_STARTS = {
    "npy": r"\x93NUMPY",
    "nano": r".{8}ZZZZ",
    "v2": r".{4}\0{4}",  # a header's length
    "v1": r"[\x0a\x10\x1a\x22]",  # the tag of one of DumpData's first fields
}
_START = re.compile("|".join(f"(?P<{n}>{s})" for n, s in _STARTS.items()).encode(), re.DOTALL)
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_MODELS = (".onnx", ".prototxt", ".caffemodel", ".keras")
_GRAPHS = (".om", ".json")
_HEAD_BYTES = 2048
# Without O_NONBLOCK, a named pipe would hang the run.
_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


def read_dump(path: str, thread: int | None = None) -> Dump:
    """Read a file's header. Raises DamagedFile, which names the file and the cause.

    `thread` is the FFTS+ thread in the file's name, on which a slice's shapes depend.
    """
    try:
        descriptor = os.open(path, _FLAGS)
        try:
            head = os.read(descriptor, _HEAD_BYTES)
            size = len(head) if len(head) < _HEAD_BYTES else os.lseek(descriptor, 0, os.SEEK_END)
            if size < 8:
                raise DamagedFile(Message("formats.too_short", size=size))
            if not (start := _START.match(head)):
                raise DamagedFile(Message("formats.unknown_start"))
            return _reader(start.lastgroup)(make(OpenFile, (path, descriptor, size, head, thread)))
        finally:
            os.close(descriptor)
    except OSError as error:
        raise DamagedFile(Message("core.unreadable", path=path, cause=error.strerror)) from error
    except DamagedFile as error:
        file = os.path.basename(path)
        raise DamagedFile(other_file(file) or damaged(file, error)) from error


def other_file(path: str) -> str | None:
    """What to do with a file that newcomers give in place of tensors, going by its name."""
    name = path.lower()
    if name.endswith(_ARCHIVES):
        return Message("formats.archive", file=path)
    if name.endswith(_MODELS):
        return Message("formats.model", file=path)
    return Message("formats.graph", file=path) if name.endswith(_GRAPHS) else None


@cache
def _reader(module: str) -> Callable[[OpenFile], Dump]:
    return import_module(f"opdiff.formats.{module}").read  # arrays alone need no protobuf
