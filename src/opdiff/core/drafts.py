"""Files that are still being written, and clearing those that a killed run left behind.

A writer holds a shared lock on the folder, which the system releases however the writer ends.
"""

import os
import re
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message

_NAME = re.compile(r"\.opdiff-([0-9a-f]{8})[0-9a-f]{8,16}\.part")
_HOST = f"{zlib.crc32(os.fsencode(os.uname().nodename if hasattr(os, 'uname') else '')):08x}"
_ABANDONED_SECONDS = 3600  # another machine's lock does not show here, so its drafts go by age


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A new, empty file that only its owner can read. It is gone afterwards."""
    draft = folder / f".opdiff-{_HOST}{os.urandom(8).hex()}.part"
    lock = _lock(folder, alone=False)
    try:
        os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        yield draft
    except OSError as error:
        raise OpdiffError(
            Message("core.unwritable", folder=folder, cause=error.strerror or error)
        ) from error
    finally:
        with suppress(OSError):
            os.unlink(draft)
        if lock is not None:
            os.close(lock)


def clear_abandoned(folder: Path) -> None:
    with suppress(OSError):  # they only waste room
        drafts = list(filter(None, map(_NAME.fullmatch, os.listdir(folder))))
        if not drafts or (lock := _lock(folder, alone=True)) is None:
            return
        try:
            for name in drafts:
                path = folder / name[0]
                if name[1] == _HOST or time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        finally:
            os.close(lock)


def _lock(folder: Path, alone: bool) -> int | None:
    """The handle that holds it, if it was had. No waiting: `flock FOLDER opdiff` holds it too."""
    if sys.platform == "win32":
        return None
    import fcntl

    handle = None
    try:
        handle = os.open(folder, os.O_RDONLY)
        fcntl.flock(handle, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError:
        if handle is not None:
            os.close(handle)
        return None
    return handle
