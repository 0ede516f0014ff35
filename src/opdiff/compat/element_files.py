"""A single operator's summary, detail and top-N tables, in the vendor's columns."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from opdiff.compat.columns import headline, number, overflows, sides
from opdiff.core.dtypes import Array, widened
from opdiff.core.elements import ElementComparison, Elements
from opdiff.core.layouts import Shape
from opdiff.core.messages import Language, Message, worded

if TYPE_CHECKING:
    import polars as pl

UNDEFINED = "-"
_TABLE_ENTRIES = 1 << 16
_FILES_SHOWN = 8


class ElementColumns(NamedTuple):
    shape: Shape
    axes: str
    legacy: bool = False

    @property
    def header(self) -> list[str]:
        if self.legacy:
            return ["Index", self.axes, "Left", "Right", "RelativeError", "AbsoluteError"]
        return ["Index", self.axes, "NPUDump", "GroundTruth", "AbsoluteError", "RelativeError"]

    def values(self, elements: Elements) -> list[Array]:
        errors = [elements.absolute, elements.relative]
        return [elements.actual, elements.reference, *errors[:: -1 if self.legacy else 1]]

    def cells(self, elements: Elements | None) -> list[list[str]]:
        """The header and a few rows."""
        if elements is None:
            return [self.header]
        places = zip(*np.unravel_index(elements.position, self.shape or (1,)), strict=True)
        columns = [[*map(str, elements.position)], [" ".join(map(str, x)) for x in places]]
        for column in self.values(elements):
            nan = UNDEFINED if column is elements.relative else "NaN"
            columns.append([str(value).replace("nan", nan) for value in _printable(column)])
        return [self.header, *map(list, zip(*columns, strict=True))]

    def frame(self, elements: Elements) -> pl.DataFrame:
        """Consecutive elements, as rows of a detail file."""
        import polars as pl

        columns = [pl.Series(elements.position), _coordinates(elements.position, self.shape)]
        for column in self.values(elements):
            if column.dtype == np.float16:  # looking text up is twice as quick as making it
                columns.append(_every_half().gather(column.view(np.uint16).astype(np.int64)))
                continue
            series = pl.Series(_printable(column))
            columns.append(series.fill_nan(None) if column is elements.relative else series)
        return pl.DataFrame(dict(zip("abcdef", columns, strict=True)))


def append(rows: pl.DataFrame, file: BinaryIO) -> None:
    rows.write_csv(file, include_header=False, null_value=UNDEFINED, quote_style="never")


def axis_names(shape: Shape, letters: str) -> str:
    """Scripts expect N C H W over four coordinates, even where the axes have no stated meaning."""
    if not shape:
        return "ID"
    letters = letters or "NCHW"
    return " ".join(letters if len(letters) == len(shape) else (f"D{i}" for i in range(len(shape))))


def summary(result: ElementComparison, legacy: bool) -> str:
    left, right = sides(legacy)
    lines = {
        "TotalCount": str(math.prod(result.tensor.shape)),
        left: " ".join(result.ops),
        right: " ".join(result.originals),
        "Format": result.axes,
    }
    for kind, found in (("Absolute", result.absolute), ("Relative", result.relative)):
        lines[f"Min{kind}Error"] = number(found.low) if found else UNDEFINED
        lines[f"Max{kind}Error"] = number(found.high) if found else UNDEFINED
    return "".join(f"{key}:{' '.join(value.splitlines())}\n" for key, value in lines.items())


def top_file(table: ElementColumns, worst: Elements | None) -> str:
    return "".join(f"{','.join(row)}\n" for row in table.cells(worst))


def screen(
    result: ElementComparison, legacy: bool, with_overflow: bool, language: Language = "en"
) -> str:
    tensor = result.tensor
    table = ElementColumns(tensor.shape, result.axes, legacy)
    lines = [headline(tensor)]
    if with_overflow:
        lines.append(Message("compat.reaches_limit", answer=overflows(tensor.stats)))
    lines += ["", Message("compat.largest_absolute"), _aligned(table.cells(result.worst_absolute))]
    lines += ["", Message("compat.largest_relative"), _aligned(table.cells(result.worst_relative))]
    paths = list(tensor.files.values())
    if len(paths) > _FILES_SHOWN:
        paths[2:-3] = [Message("compat.more_files", count=len(paths) - 5)]
    lines += ["", *(Message("cli.note", note=note) for note in result.notes)]
    lines += [Message("cli.wrote", path=path) for path in paths]
    return "\n".join(worded(line, language) for line in lines)


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _printable(column: Array) -> Array:
    """Numbers are written in the fewest digits that keep their value, so none is rounded to 0."""
    if column.dtype.kind in "bc":
        return column.astype(str)
    return widened(column)


def _coordinates(position: Array, shape: Shape) -> pl.Series:
    """Of consecutive positions. Looking up the inner axes' text is far quicker than making it."""
    split = next(i for i in range(len(shape) + 1) if math.prod(shape[i:]) <= _TABLE_ENTRIES)
    outer, inner = shape[:split], shape[split:]
    if not (outer and inner):
        return _spelled(position, shape or (1,))
    row, start = divmod(int(position[0]), length := math.prod(inner))
    rows, places = np.divmod(np.arange(start, start + position.size), length)
    heads = _spelled(np.arange(row, row + int(rows[-1]) + 1), outer) + " "
    return heads.gather(rows) + _all(inner).gather(places)


@lru_cache(maxsize=1)
def _every_half() -> pl.Series:
    import polars as pl

    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    text = pl.DataFrame({"a": _printable(halves)}).write_csv(include_header=False)
    return pl.Series(text.split())


@lru_cache(maxsize=1)
def _all(shape: Shape) -> pl.Series:
    return _spelled(np.arange(math.prod(shape)), shape)


def _spelled(position: Array, shape: Shape) -> pl.Series:
    import polars as pl

    axes = map(pl.Series, np.unravel_index(position, shape))
    return pl.select(pl.concat_str(*axes, separator=" ")).to_series()
