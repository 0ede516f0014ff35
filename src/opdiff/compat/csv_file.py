"""result_{time}.csv, also as for HDF5 files, and mapping_{time}.csv, in the vendor's columns."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import compress, groupby, islice
from operator import itemgetter
from typing import NamedTuple

from opdiff.compat import columns
from opdiff.compat.columns import NOT_COMPUTED
from opdiff.core.dtypes import FLOAT16
from opdiff.core.graph import Graph
from opdiff.core.layouts import show
from opdiff.core.result import Comparison, Source, TensorResult
from opdiff.core.run import mangle

_FORMULA_STARTS = frozenset("=+-@%\t\r")
_NEAR = 1024  # rows
_NOTHING = Source("", NOT_COMPUTED, "")


class Columns(NamedTuple):
    metrics: Sequence[str] = tuple(columns.METRICS)
    legacy: bool = False
    sequence: bool = False  # OpSequence
    overflow: bool = False
    addresses: tuple[bool, bool] = (True, False)  # of each side; .npy files have none
    reference_graph: Graph | None = None  # whose operators then stand for the original nodes

    @property
    def sides(self) -> tuple[str, str]:
        return ("LeftOp", "RightOp") if self.legacy else ("NPUDump", "GroundTruth")


class Mapped(NamedTuple):
    """A tensor's file and its reference's. An operator that was not dumped has only `op`."""

    op: str
    name: str | None
    actual: str | None
    reference: str | None


class Hdf5Row(NamedTuple):
    """A tensor of an HDF5 file, and its dataset on each side."""

    order: int
    type: str
    actual: str | None
    reference: str | None
    tensor: TensorResult


def text(cell: str) -> str:
    """Spreadsheets run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip(" ")[:1] in _FORMULA_STARTS else cell


def table(rows: Iterable[Sequence[object]]) -> str:
    out = io.StringIO()
    csv.writer(out).writerows(rows)
    return out.getvalue()


def results(result: Comparison, layout: Columns) -> bytes:
    """Encoded in parts, as the whole table's text would be held three times."""
    rows, out = _result_rows(result, layout), io.BytesIO()
    while part := table(islice(rows, _NEAR)):
        out.write(part.encode("utf-8", "backslashreplace"))
    return out.getvalue()


def mapping(
    tensors: Iterable[Mapped], graph: Graph, groups: Mapping[str, int], layout: Columns
) -> str:
    shown = [True, layout.sequence, not layout.legacy, *[True] * 5]
    header = ["Index", "OpSequence", "OpType", *layout.sides, "TensorIndex"]
    rows: list[Sequence[object]] = [[*header, *(f"{side}Path" for side in layout.sides)]]
    members = ((groups[x.name], x.name, x.original_names) for x in graph.ops.values())
    names = _group_names(members, layout.reference_graph)
    for name, index, *paths in tensors:
        op, group = graph.ops[name], groups[name]
        texts = [_optional(x) for x in (index, *(x and os.path.abspath(x) for x in paths))]
        rows.append([group, op.id, _optional(op.type), *names[group], *texts])
    return table([*compress(row, shown)] for row in rows)


def calls(tensors: Iterable[Hdf5Row], metrics: Sequence[str]) -> str:
    header = ["Index", "NPUDump", "NPUDumpPath", "GroundTruthPath", "DataType", "Shape"]
    rows: list[Sequence[object]] = [[*header, *map(text, metrics), "CompareFailReason"]]
    for order, *names, tensor in tensors:
        shape = NOT_COMPUTED if tensor.shape is None else show(tensor.shape)
        described = [order, *map(_optional, names), (tensor.actual or _NOTHING).dtype, shape]
        rows.append([*described, *(_cell(x, tensor) for x in metrics), text(failure(tensor))])
    return table(rows)


def metric_lines(tensor: TensorResult) -> str:
    metrics = dict.fromkeys((*columns.METRICS, *(tensor.custom or ())))
    return "".join(f"{metric}: {_cell(metric, tensor)}\n" for metric in metrics)


def _optional(cell: str | None) -> str:
    return text(cell) if cell else NOT_COMPUTED


def _group_names(
    ops: Iterable[tuple[int, str, Sequence[str]]], reference_graph: Graph | None
) -> dict[int, tuple[str, str]]:
    """Each group's compiled and original names, from its operators' (group, name, originals)."""
    compiled: dict[str, list[str]] = {}
    for op in reference_graph.ops.values() if reference_graph else ():
        for node in op.original_names:
            compiled.setdefault(node, []).append(op.name)
    names = {}
    for group, members in groupby(sorted(ops, key=itemgetter(0)), itemgetter(0)):
        ours, theirs, seen = [], [], set[str]()
        for _, name, originals in members:  # an operator's own repeats stay, as in the vendor's
            ours.append(name)
            theirs += [node for node in originals if node not in seen]
            seen.update(originals)
        if compiled:
            theirs = [*dict.fromkeys(x for node in theirs for x in compiled.get(node, [node]))]
        names[group] = text(",".join(ours)), text(",".join(theirs) or "*")
    return names


def _result_rows(result: Comparison, layout: Columns) -> Iterator[Sequence[object]]:
    left, right = layout.sides
    # Older releases had no type, dtype, address or shape columns.
    modern = not layout.legacy
    shown = [True, layout.sequence, modern, True, modern, modern and layout.addresses[0]]
    shown += [True, modern, modern and layout.addresses[1], True, modern, layout.overflow]
    pick = itemgetter(*compress(range(len(shown)), shown))
    header = ["Index", "OpSequence", "OpType", left, "DataType", "Address"]
    header += [right, "DataType", "Address", "TensorIndex", "Shape", "OverFlow"]
    yield [*pick(header), *map(text, layout.metrics), "CompareFailReason"]

    ops = {op.name: op for op in sorted(result.ops, key=lambda op: op.id)}
    # Two device runs without a graph go by their files' names, on both sides.
    by_files = result.graph is None and all(layout.addresses)
    members = (
        (op.group, mangle(op.name), [mangle(op.name)])
        if by_files
        else (op.group, op.name, op.originals)
        for op in ops.values()
    )
    names = _group_names(members, layout.reference_graph)
    spelled_shape, spelled_type = cache(show), cache(_optional)
    cells: dict[int, list[str]] = {}  # copies share their statistics
    for tensor in result.tensors:
        op = ops[tensor.op]
        ours, theirs = names[op.group]
        if result.graph is None and not tensor.reference:  # the operator is on one side only
            ours, theirs = ("*", theirs) if tensor.skip == "not_dumped" else (ours, "*")
        actual, reference = tensor.actual or _NOTHING, tensor.reference or _NOTHING
        index = mangle(tensor.name) if by_files else tensor.name
        row = (
            op.group, op.id, spelled_type(op.type),
            ours, actual.dtype, actual.address or NOT_COMPUTED,
            theirs, reference.dtype, reference.address or NOT_COMPUTED,
            text(index) if tensor.direction else NOT_COMPUTED,
            NOT_COMPUTED if tensor.shape is None else spelled_shape(tensor.shape),
            layout.overflow and _overflow(tensor),
        )  # fmt: skip
        key = id(tensor.stats)
        if tensor.custom or key not in cells:
            if len(cells) > _NEAR:
                cells.clear()
            cells[key] = _cells(layout.metrics, tensor)
        yield [*pick(row), *cells[key], text(failure(tensor))]


def _cells(metrics: Sequence[str], tensor: TensorResult) -> list[str]:
    stats = tensor.stats
    if stats and not (stats.nonfinite_mismatches or stats.summarised or tensor.custom):  # most rows
        return [
            columns.METRICS[x](stats) if x in columns.METRICS else NOT_COMPUTED for x in metrics
        ]
    return [_cell(metric, tensor) for metric in metrics]


def _cell(metric: str, tensor: TensorResult) -> str:
    if tensor.custom and metric in tensor.custom:
        value = tensor.custom[metric]
        return value if _is_number(value) else text(value)
    return columns.cell(metric, tensor.stats) if metric in columns.METRICS else NOT_COMPUTED


def _is_number(value: str) -> bool:
    try:
        float(value)
    except ValueError:
        return False
    return True


def failure(tensor: TensorResult) -> str:
    """Scripts take any reason for a failed comparison, so a mere divergence gives none."""
    stats = tensor.stats
    is_plain = (
        stats and (stats.summarised or stats.cosine is not None) and stats.finite == stats.count
    )
    return "" if is_plain and not tensor.skip and not tensor.custom else tensor.reason


def _overflow(tensor: TensorResult) -> str:
    if not (tensor.stats and tensor.actual and tensor.actual.dtype == FLOAT16.name):
        return NOT_COMPUTED
    return columns.overflows(tensor.stats)
