"""Listing folders and walking trees of them."""

import os
import re
from collections.abc import Iterator, Sequence

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.messages import Message

_CHOICES_SHOWN = 20


def list_folder(path: str) -> tuple[list[str], list[str]]:
    """The names of a folder's files and of its subfolders."""
    files: list[str] = []
    folders: list[str] = []
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                (folders if is_folder else files).append(entry.name)
    except OSError as error:
        raise OpdiffError(Message("formats.bad_path", path=path, cause=error.strerror)) from error
    return files, folders


def walk(root: PathLike) -> Iterator[tuple[str, list[str], list[str]]]:
    """As os.walk, but in numeric order, through links, and past hidden folders."""
    pending, seen = [os.fspath(root)], set()
    while pending:
        path = pending.pop()
        files, folders = list_folder(path)
        status = os.stat(path)
        identity = (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
        if identity in seen:
            continue
        seen.add(identity)
        yield path, files, folders
        visible = sorted((name for name in folders if name[0] != "."), key=numeric_order)
        pending += [os.path.join(path, name) for name in reversed(visible)]


def numeric_order(name: str) -> str:
    """A sort key by which step 9 comes before step 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(32), name)


def choices(paths: Sequence[PathLike]) -> str:
    """Paths for a message, one to a line."""
    shown = list(paths[:_CHOICES_SHOWN])
    if rest := paths[_CHOICES_SHOWN:]:
        shown.append(Message("formats.more_choices", count=len(rest)))
    return Message("formats.choices", paths=shown)
