"""Reading users' text, and writing results so that nothing is lost or left half-written."""

import filecmp
import itertools
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from opdiff.core import limits
from opdiff.core.drafts import clear_abandoned, draft_in
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message

PathLike = str | os.PathLike[str]

_HANDLE = re.compile(r"(?:/dev|/proc/[0-9]+)/fd/([0-9]{1,9})")
_MOST_LINKS = 40
_WORTH_RESERVING = 1 << 18  # bytes
_KEEP_SIZE = 1  # fallocate's flag


def stamp(seconds: float | None = None) -> str:
    """Local time as result files spell it."""
    return time.strftime("%Y%m%d%H%M%S", time.localtime(seconds))


def check_size(path: PathLike, limit: int) -> None:
    if (size := os.path.getsize(path)) > limit:
        raise OpdiffError(
            Message("core.too_large", path=path, size=size, limit=limit // limits.MIB)
        )


def read_text(path: PathLike, limit: int = limits.TEXT_BYTES) -> str:
    """A UTF-8 file, without its BOM and with LF line ends."""
    try:
        check_size(path, limit)
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise OpdiffError(Message("core.not_utf8", path=path, at=error.start)) from error
    except OSError as error:
        raise OpdiffError(Message("core.unreadable", path=path, cause=error.strerror)) from error


def output_folder(path: PathLike) -> Path:
    """Create a folder for results. Tensors can be confidential, so only its owner may read it."""
    try:
        Path(path).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OpdiffError(
            Message("core.bad_output_folder", path=path, cause=error.strerror)
        ) from error
    check_writable(path)
    clear_abandoned(Path(path))
    return Path(path)


def check_writable(folder: PathLike) -> None:
    """Refuse a read-only output folder before the work whose results it could not keep."""
    if os.path.isdir(folder) and not os.access(folder, os.W_OK | os.X_OK):
        raise OpdiffError(Message("files.read_only", folder=folder))


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which becomes `path` once complete.

    A different file of that name is kept, under its time.
    """
    with draft_in(path.parent) as draft:
        yield draft
        while not _claim(draft, path):
            with suppress(FileNotFoundError):  # another run may move it first
                if path.is_file() and filecmp.cmp(draft, path, shallow=False):
                    return
                set_aside(path)


def publish(path: Path, content: str | bytes) -> Path:
    with publishing(path) as draft:
        draft.write_bytes(_as_bytes(content))
    return path


def publish_named(path: PathLike, content: str | bytes) -> Path:
    """Write a file whose name the user chose. A link, a pipe or a device stays what it is."""
    if os.path.isdir(path):
        raise OpdiffError(Message("rebuild.is_folder", path=path))
    if file := named_file(path):
        publish(output_folder(file.parent) / file.name, content)
        return Path(path)
    try:
        # Opened anew, a redirected /dev/stdout would be written over by what is printed later.
        handle = _own_handle(path)
        with open(path if handle is None else os.dup(handle), "wb") as stream:
            stream.write(_as_bytes(content))
    except OSError as error:
        raise OpdiffError(Message("files.stream", path=path, cause=error.strerror)) from error
    return Path(path)


def named_file(path: PathLike) -> Path | None:
    """The ordinary file, new or not, that a name leads to. None for a stream or a device."""
    if _own_handle(path) is not None or (os.path.exists(path) and not os.path.isfile(path)):
        return None
    return Path(os.path.realpath(path) if os.path.islink(path) else path)


def _own_handle(path: PathLike) -> int | None:
    """The open file that a name such as /dev/stdout or /dev/fd/3 stands for."""
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(path)
        if found := _HANDLE.fullmatch(os.path.join(os.path.realpath(folder), name)):
            return int(found[1])
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return None


def publish_timed(folder: Path, pattern: str, content: str | bytes) -> Path:
    """Write a new file whose name is `pattern` with the first free second for `{time}`."""
    with drafting_timed(folder, pattern) as (draft, named):
        draft.write_bytes(_as_bytes(content))
        return named()


@contextmanager
def drafting_timed(folder: Path, pattern: str) -> Iterator[tuple[Path, Callable[[], Path]]]:
    """Yield a draft to write, and what gives it its name once it is complete."""

    def named() -> Path:
        now = time.time()
        names = (folder / pattern.replace("{time}", stamp(now + n)) for n in itertools.count())
        return next(path for path in names if _claim(draft, path))

    with draft_in(folder) as draft:
        yield draft, named


def write_pieces(draft: Path, pieces: Iterable[bytes]) -> None:
    # Truncating makes ext4 write the file out as it is closed, so an empty draft is spared that.
    with draft.open("ab") as file:
        if file.tell():
            file.truncate(0)
        file.writelines(pieces)


def reserve(file: BinaryIO, size: int) -> None:
    """Say that `size` more bytes will follow. ext4 then writes them a third faster.

    `os.posix_fallocate` would write every block where the file system cannot reserve them.
    """
    if sys.platform == "linux" and size >= _WORTH_RESERVING:
        import ctypes

        span = map(ctypes.c_int64, (file.tell(), size))
        ctypes.CDLL(None).fallocate(file.fileno(), _KEEP_SIZE, *span)


def set_aside(path: Path) -> Path:
    """Move an earlier result out of the way, to a name that holds its time."""
    status = path.lstat()
    if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
        raise OpdiffError(Message("files.special", path=path))
    written = stamp(status.st_mtime)
    stem = os.fsdecode(os.fsencode(path.stem)[:200])
    # Renaming first makes this run the file's only owner.
    moved = path.with_name(f"{stem}_{written}_{os.urandom(4).hex()}{path.suffix}")
    try:
        path.rename(moved)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise OpdiffError(Message("files.stays", path=path, cause=error.strerror)) from error
    if not _claim(moved, plainer := path.with_name(f"{stem}_{written}{path.suffix}")):
        return moved
    moved.unlink(missing_ok=True)
    return plainer


def vacated(path: Path) -> Path:
    """`path`, once whatever was there has been set aside."""
    if os.path.lexists(path):
        set_aside(path)
    return path


def _claim(source: Path, target: Path) -> bool:
    """Give `source` the name `target` unless that is taken. A link does so atomically."""
    try:
        os.link(source, target, follow_symlinks=False)
    except FileExistsError:
        return False
    except (OSError, NotImplementedError):  # FAT and some network shares have no links
        if os.path.lexists(target):
            return False
        source.rename(target)
    return True


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
