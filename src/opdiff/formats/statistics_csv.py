"""CANN's statistics mode: a CSV file in place of each operator's dump."""

import csv
import math
import os
from collections.abc import Iterable, Iterator, Mapping

from opdiff.core import limits
from opdiff.core.dtypes import BY_GE_NAME
from opdiff.core.errors import OpdiffError
from opdiff.core.files import read_text
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run
from opdiff.core.summaries import Summary, no_values
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import names
from opdiff.formats.dump import form_of, spelled_layout, unreadable
from opdiff.formats.names import Listed

_ROLE = "input/output"
_NEEDED = (_ROLE, "index", "data type", "shape")


def list_files(folder: str, files: Iterable[str]) -> Iterator[Listed]:
    for file in files:
        path = os.path.join(folder, file)
        real = names.real_name(path) if file.partition(".")[0].isdigit() else file
        name = names.parse(real[:-4]) if real.lower().endswith(".csv") else None
        if name and name.kind == "device":
            yield Listed(name.timestamp, path, name)


def read_run(path: str, files: Iterable[Listed]) -> Run:
    newest = {file.name.op: file for file in sorted(files)}
    return Run(path, [read_op(file) for file in sorted(newest.values())], is_device=True)


def read_op(file: Listed) -> OpRecord:
    timestamp, path, name = file
    sides: dict[str, dict[int, Tensor | Unreadable]] = {"input": {}, "output": {}}
    try:
        for row in _rows(path):
            role, slot = row[_ROLE].lower(), int(row["index"])
            if role not in sides or not 0 <= slot < limits.HEADER_ENTRIES:
                raise ValueError(f"{row[_ROLE]},{slot}")
            sides[role][slot] = _tensor(path, (role, slot), row)
        if not any(sides.values()):
            raise OpdiffError(Message("statistics.no_rows", path=path))
    except OpdiffError as error:
        return OpRecord(name.op, name.type, path, timestamp, {}, {}, damage=error.message)
    except (ValueError, csv.Error) as error:
        damage = Message("statistics.damaged", path=path, cause=str(error))
        return OpRecord(name.op, name.type, path, timestamp, {}, {}, damage=damage)
    return OpRecord(name.op, name.type, path, timestamp, sides["input"], sides["output"])


def _rows(path: str) -> Iterator[dict[str, str]]:
    """Which statistics there are, and in what order, depends on the release and the settings."""
    *whole, rest = read_text(path, limits.HEADER_BYTES).split("\n")
    if rest.strip():  # a number that was cut short is still a number
        raise OpdiffError(Message("statistics.unended", path=path))
    lines = csv.reader(whole)
    rows = (row for line in lines if any(row := [cell.strip() for cell in line]))
    header = [cell.lower() for cell in next(rows, [])]
    if lacking := [column for column in _NEEDED if column not in header]:
        raise OpdiffError(Message("statistics.header", path=path, columns=lacking))
    for row in rows:
        if len(row) < len(header) or any(row[len(header) :]):
            raise OpdiffError(Message("statistics.cells", path=path, line=lines.line_num))
        yield dict(zip(header, row, strict=False))


def _tensor(path: str, label: tuple[str, int], row: Mapping[str, str]) -> Tensor | Unreadable:
    def figure(column: str) -> float | None:
        return None if row.get(column, "-") in ("", "-", "NA") else float(row[column])

    shape = [int(extent) for extent in row["shape"].lower().split("x") if extent not in ("", "-")]
    layout = spelled_layout(row.get("format", "")) or "ND"
    form = form_of(BY_GE_NAME.get(row["data type"].upper()), shape, layout)
    if isinstance(form, Unreadable):
        return unreadable(path, label, *form)
    if not form.nbytes:  # an empty tensor's line repeats the figures of the line before it
        return Tensor(path, 0, form.dtype, form.shape, layout)
    if figure("count") == 0:
        return unreadable(path, label, Message("formats.no_values"), False)
    top, low = figure("max value"), figure("min value")
    if figure("nan count"):  # the extremes leave NaN out
        top = low = math.nan
    elif top is None or low is None:
        return unreadable(path, label, Message("formats.no_values"), False)
    else:
        top = math.inf if figure("positive inf count") else top
        low = -math.inf if figure("negative inf count") else low
    summary = Summary(top, low, figure("avg value"), figure("l2norm"))
    return Tensor(path, 0, form.dtype, form.shape, layout, fetch=no_values, summary=summary)
