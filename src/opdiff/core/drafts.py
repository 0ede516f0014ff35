"""Files that are still being written, and clearing those that a killed run left behind.

A writer holds a shared lock on the folder, which the system releases however the writer ends.
"""

import os
import re
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
    with _locked(folder, alone=False):
        try:
            draft.touch(0o600, exist_ok=False)
            yield draft
        except OSError as error:
            raise OpdiffError(
                Message("core.unwritable", folder=folder, cause=error.strerror or error)
            ) from error
        finally:
            with suppress(OSError):
                draft.unlink()


def clear_abandoned(folder: Path) -> None:
    with suppress(OSError):  # they only waste room
        drafts = list(filter(None, map(_NAME.fullmatch, os.listdir(folder))))
        if not drafts:
            return
        with _locked(folder, alone=True) as is_alone:
            for name in drafts:
                path = folder / name[0]
                is_old = time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS
                if is_alone and (is_old or name[1] == _HOST):
                    path.unlink()


@contextmanager
def _locked(folder: Path, alone: bool) -> Iterator[bool]:
    """Whether the lock was had. It is never waited for: `flock FOLDER opdiff` holds it too."""
    with ExitStack() as stack:
        is_held = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                handle = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                is_held = True
        yield is_held
