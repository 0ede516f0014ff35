"""Writing a comparison's files. Fixed names mean the latest run; earlier files keep their time."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from opdiff.core.files import PathLike, publish, publish_named, publishing, write_pieces
from opdiff.core.options import Options
from opdiff.core.result import Comparison
from opdiff.core.series import Series
from opdiff.report import html_file, json_file

Result = TypeVar("Result", Comparison, Series)


def write_remedies(result: Comparison, folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for remedy in [x.remedy for x in result.culprits] + [x.remedy for x in result.to_check]:
        if remedy.file and remedy.content and remedy.file not in files:
            files[remedy.file] = publish(folder / remedy.file, remedy.content)
    return files


def write_series(series: Series, folder: Path, options: Options) -> Series:
    return finished(series, write_whole(series, folder), options)


def write_junit(result: Comparison | Series, path: PathLike) -> Path:
    from opdiff.report import junit

    return publish_named(path, junit.document(result))


def write_whole(result: Comparison | Series, folder: Path) -> dict[str, Path]:
    return {
        "html": publish(folder / "report.html", html_file.page(result)),
        "json": write_json(result, folder),
    }


def write_json(result: Comparison | Series, folder: Path) -> Path:
    path = folder / "report.json"
    with publishing(path) as draft:
        write_pieces(draft, json_file.pieces(result))
    return path


def finished(result: Result, files: dict[str, Path], options: Options) -> Result:
    if options.junit:
        files["junit"] = write_junit(result, options.junit)
    paths = {kind: str(path) for kind, path in files.items()}
    return (
        replace(result, files=paths) if isinstance(result, Series) else result.changed(files=paths)
    )


def linked(series: Series, home: Path, folder: Path) -> Series:
    """The series as seen from `folder`, when its cells' reports stay under `home`."""
    way = Path(os.path.relpath(home.resolve(), folder.resolve())).as_posix()
    if way == ".":
        return series
    cells = [replace(x, folder=x.folder and f"{way}/{x.folder}") for x in series.cells]
    return replace(series, cells=tuple(cells))
