"""Reading users' text, and writing results so that nothing is lost or left half-written."""

import filecmp
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opdiff.core import limits
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message

PathLike = str | os.PathLike[str]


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
    return Path(path)


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    draft = folder / f".opdiff-{os.urandom(8).hex()}.part"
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


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which becomes `path` once complete.

    A different file of that name is kept, under its time.
    """
    with _draft(path.parent) as draft:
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


def publish_timed(folder: Path, pattern: str, content: str | bytes) -> Path:
    """Write a new file whose name is `pattern` with the first free second for `{time}`."""
    with _draft(folder) as draft:
        draft.write_bytes(_as_bytes(content))
        now = time.time()
        names = (folder / pattern.replace("{time}", stamp(now + n)) for n in itertools.count())
        return next(path for path in names if _claim(draft, path))


def set_aside(path: Path) -> None:
    """Move an earlier result out of the way, to a name that holds its time."""
    written = stamp(path.lstat().st_mtime)
    stem = os.fsdecode(os.fsencode(path.stem)[:200])
    # Renaming first makes this run the file's only owner.
    moved = path.with_name(f"{stem}_{written}_{os.urandom(4).hex()}{path.suffix}")
    path.rename(moved)
    if _claim(moved, path.with_name(f"{stem}_{written}{path.suffix}")):
        moved.unlink(missing_ok=True)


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
