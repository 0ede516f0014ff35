"""Remembering a finished task's result, for as long as nothing that it depends on changes."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from opdiff.core.files import PathLike, set_aside


def fingerprint(paths: Iterable[PathLike], settings: object) -> str:
    """Changes with the settings, and with any file at or below the paths.

    The change time moves on every write, even if the modification time is put back.
    """
    digest = hashlib.sha256(ascii(settings).encode())
    for path in paths:
        for file in _files(os.path.abspath(path), set()):
            try:
                status = os.stat(file)
                state: object = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            except OSError as error:
                state = error.errno
            digest.update(ascii((file, state)).encode())
    return digest.hexdigest()


def _files(path: str, seen: set[str]) -> Iterator[str]:
    try:
        with os.scandir(path) as listing:
            entries = sorted(
                (x.path, os.path.isdir(x) if x.is_symlink() else x.is_dir()) for x in listing
            )
    except OSError:  # a file, or nothing
        yield path
        return
    for entry, is_folder in entries:
        if not is_folder:
            yield entry
        elif (real := os.path.realpath(entry)) not in seen and not entry.endswith("__pycache__"):
            seen.add(real)  # links can form a loop
            yield from _files(entry, seen)


def recalled(journal: Path) -> dict[str, Any]:
    """The latest entry of each name. A line that a killed run left unfinished is passed over."""
    entries = {}
    with suppress(OSError):
        for line in journal.read_bytes().splitlines() if journal.is_file() else ():
            with suppress(ValueError, TypeError):
                name, entry = json.loads(line)
                entries[name] = entry
    return entries


@contextmanager
def remembering(journal: Path) -> Iterator[Callable[[str, object], None]]:
    """One file for all tasks: a file each would take longer to create than a small task takes."""
    if os.path.lexists(journal) and (journal.is_symlink() or not journal.is_file()):
        set_aside(journal)
    with open(journal, "ab", 0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:

        def remember(name: str, entry: object) -> None:
            file.write(f"\n{json.dumps([name, entry])}".encode())

        yield remember
