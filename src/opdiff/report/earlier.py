"""An earlier run's answer must not pass for this run's, even if this one fails or is killed.

It is set aside before the slow imports, so this module imports only the standard library at first.
"""

from __future__ import annotations

import filecmp
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, named_file, read_text, set_aside

# What each of our files has near its start. The user's own file of that name stays for now.
_MARKS = {
    "report.json": b'"opdiff_version"',
    "report.html": b"<title>opdiff</title>",
    "advisor_summary.txt": b"Detection Type: ",
}
_JUNIT_MARK = b'<testsuites name="opdiff"'
_START_BYTES = 1024


@contextmanager
def superseding(
    out: PathLike | None, junit: PathLike | None, remedies: Callable[[], Iterable[str]] = tuple
) -> Iterator[None]:
    """Set the earlier answer aside now. A file that this run writes again unchanged is kept once.

    `remedies` gives the names that remedy files can have.
    """
    earlier: list[Path] = []
    if junit and (file := named_file(junit)) and has_mark(file, _JUNIT_MARK):
        earlier.append(file)
    if out is not None and os.path.isdir(out):
        earlier += [Path(out, x) for x, mark in _MARKS.items() if has_mark(Path(out, x), mark)]
    moved = _moved(earlier)
    if out is not None and (report := moved.get(Path(out, "report.json"))):
        moved |= _moved(_unedited(report, remedies()))
    yield
    for path, kept in moved.items():
        with suppress(OSError):
            if filecmp.cmp(path, kept, shallow=False):
                kept.unlink()


def _moved(paths: Iterable[Path]) -> dict[Path, Path]:
    moved = {}
    for path in paths:
        with suppress(FileNotFoundError):  # another run may move it first
            moved[path] = set_aside(path)
    return moved


def has_mark(path: Path, mark: bytes) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return mark in file.read(_START_BYTES)
    return False


def _unedited(report: Path, names: Iterable[str]) -> list[Path]:
    """Remedy files as the earlier run wrote them. Those that the user wrote or edited stay."""
    from opdiff.report import json_file

    present = [path for name in names if (path := report.parent / name).is_file()]
    unedited = []
    with suppress(OpdiffError, OSError):
        if present:
            written = {finding.remedy.content for finding in json_file.load(report).culprits}
            for path in present:
                with suppress(OpdiffError):
                    unedited += [path] if read_text(path) in written else []
    return unedited
