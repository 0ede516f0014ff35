"""result_{time}.csv, also as for HDF5 files, and mapping_{time}.csv, in the vendor's columns."""

from __future__ import annotations

import csv
import io
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import compress, islice
from operator import itemgetter
from typing import NamedTuple

from opdiff.compat import columns
from opdiff.compat.columns import NOT_COMPUTED
from opdiff.core.dtypes import FLOAT16
from opdiff.core.graph import Graph
from opdiff.core.layouts import show
from opdiff.core.result import Comparison, OpResult, Skip, TensorResult, TensorSource, tensor_name
from opdiff.core.run import mangle
from opdiff.core.stats import Stats
from opdiff.core.table import Table, map_shared

_FORMULA_STARTS = frozenset("=+-@%\t\r")
_TOGETHER = 512  # rows
_Member = tuple[str, Sequence[str]]  # an operator of a group: its name and originals
_NOTHING = TensorSource("", NOT_COMPUTED, "")


class Columns(NamedTuple):
    metrics: Sequence[str] = columns.METRICS
    legacy: bool = False
    sequence: bool = False  # OpSequence
    overflow: bool = False
    addresses: tuple[bool, bool] = (True, False)  # of each side; .npy files have none
    reference_graph: Graph | None = None  # whose operators then stand for the original nodes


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


def results(result: Comparison, layout: Columns) -> Iterator[bytes]:
    lines = _result_lines(result, layout)
    while part := list(islice(lines, _TOGETHER)):
        yield "\r\n".join([*part, ""]).encode("utf-8", "backslashreplace")


def mapping(
    tensors: Iterable[Mapped], graph: Graph, groups: Mapping[str, int], layout: Columns
) -> str:
    shown = [True, layout.sequence, not layout.legacy, *[True] * 5]
    sides = columns.sides(layout.legacy)
    header = ["Index", "OpSequence", "OpType", *sides, "TensorIndex"]
    rows: list[Sequence[object]] = [[*header, *(f"{side}Path" for side in sides)]]
    members: dict[int, list[_Member]] = {}
    for op in graph.ops.values():
        members.setdefault(groups[op.name], []).append((op.name, op.original_names))
    compiled = _compiled_into(layout.reference_graph)
    names = {group: _group_names(each, compiled) for group, each in members.items()}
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
        why = tensor.reason if _has_failed(tensor.stats, tensor.skip, tensor.custom) else ""
        rows.append([*described, *_cells(metrics, tensor.stats, tensor.custom), text(why)])
    return table(rows)


def metric_lines(tensor: TensorResult) -> str:
    metrics = list(dict.fromkeys((*columns.METRICS, *(tensor.custom or ()))))
    cells = _cells(metrics, tensor.stats, tensor.custom)
    return "".join(f"{metric}: {cell}\n" for metric, cell in zip(metrics, cells, strict=True))


def _optional(cell: str | None) -> str:
    return text(cell) if cell else NOT_COMPUTED


def _quoted(cell: str) -> str:
    """As `csv` does it, which takes most of the time of a long table."""
    if "," in cell or '"' in cell or "\n" in cell or "\r" in cell:
        return '"' + cell.replace('"', '""') + '"'
    return cell


def _compiled_into(reference_graph: Graph | None) -> dict[str, list[str]]:
    compiled: dict[str, list[str]] = {}
    for op in reference_graph.ops.values() if reference_graph else ():
        for node in op.original_names:
            compiled.setdefault(node, []).append(op.name)
    return compiled


def _group_names(members: Iterable[_Member], compiled: Mapping[str, list[str]]) -> tuple[str, str]:
    """A group's compiled and original names."""
    ours: list[str] = []
    theirs: list[str] = []
    seen: set[str] = set()
    for name, originals in members:  # an operator's own repeats stay, as in the vendor's
        ours.append(name)
        theirs += [node for node in originals if node not in seen] if seen else originals
        seen.update(originals)
    if compiled:
        theirs = [*dict.fromkeys(x for node in theirs for x in compiled.get(node, [node]))]
    return text(",".join(ours)), text(",".join(theirs) or "*")


def _op_cells(
    ops: Table[OpResult], layout: Columns, by_files: bool
) -> Callable[[str], tuple[str, ...]]:
    """From an operator's name to its group, id and type, and its group's names on both sides."""
    names, types, ids, groups, originals = (
        list(ops.columns[x]) for x in ("name", "type", "id", "group", "originals")
    )
    place = {name: n for n, name in enumerate(names)}
    by_group = sorted(sorted(place.values(), key=ids.__getitem__), key=groups.__getitem__)
    starts = [groups[n] for n in by_group]
    compiled, spelled_type = _compiled_into(layout.reference_graph), cache(_type_cell)

    @lru_cache(1)  # a group's rows follow each other
    def named(group: int) -> tuple[str, str]:
        own = by_group[bisect_left(starts, group) : bisect_right(starts, group)]
        if by_files:
            members: list[_Member] = [(x := mangle(names[n]), [x]) for n in own]
        else:
            members = [(names[n], originals[n]) for n in own]
        ours, theirs = _group_names(members, compiled)
        return _quoted(ours), _quoted(theirs)

    @lru_cache(1)
    def cells(name: str) -> tuple[str, ...]:
        n = place[name]
        return str(groups[n]), str(ids[n]), spelled_type(types[n]), *named(groups[n])

    return cells


def _type_cell(kind: str) -> str:
    return _quoted(_optional(kind))


def _result_lines(result: Comparison, layout: Columns) -> Iterator[str]:
    left, right = columns.sides(layout.legacy)
    # Older releases had no type, dtype, address or shape columns.
    modern = not layout.legacy
    shown = [True, layout.sequence, modern, True, modern, modern and layout.addresses[0]]
    shown += [True, modern, modern and layout.addresses[1], True, modern, layout.overflow]
    pick = itemgetter(*compress(range(len(shown)), shown))
    header = ["Index", "OpSequence", "OpType", left, "DataType", "Address"]
    header += [right, "DataType", "Address", "TensorIndex", "Shape", "OverFlow"]
    yield ",".join(map(_quoted, [*pick(header), *map(text, layout.metrics), "CompareFailReason"]))

    metrics = tuple(layout.metrics)

    def figures(stats: Stats | None, custom: Mapping[str, str] | None = None) -> str:
        return ",".join([*map(_quoted, _cells(metrics, stats, custom)), ""])

    # Two device runs without a graph go by their files' names, on both sides.
    by_files = result.graph is None and all(layout.addresses)
    op_cells, tensors = _op_cells(result.op_table, layout, by_files), result.tensor_table
    spelled_shape = cache(lambda shape: NOT_COMPUTED if shape is None else _quoted(show(shape)))
    no_figures = figures(None)
    rows = zip(
        tensors.values("op", "direction", "slot", "skip", "reason", "shape"),
        tensors.values("actual", "reference", "stats", "custom"),
        map_shared(figures, tensors.columns["stats"]),  # copies share their statistics
        strict=True,
    )
    for (op, direction, slot, skip, reason, shape), (actual, reference, stats, custom), own in rows:
        group, number, kind, ours, theirs = op_cells(op)
        if result.graph is None and not reference:  # the operator is on one side only
            ours, theirs = ("*", theirs) if skip == "not_dumped" else (ours, "*")
        _, our_dtype, _, our_address = actual or _NOTHING
        _, their_dtype, _, their_address = reference or _NOTHING
        index = tensor_name(mangle(op) if by_files else op, direction, slot)
        row = (
            group, number, kind,
            ours, our_dtype, str(our_address or NOT_COMPUTED),
            theirs, their_dtype, str(their_address or NOT_COMPUTED),
            _quoted(text(index)) if direction else NOT_COMPUTED,
            spelled_shape(shape), layout.overflow and _overflow(stats, our_dtype),
        )  # fmt: skip
        own = figures(stats, custom) if custom else own or no_figures
        why = _quoted(text(reason)) if reason and _has_failed(stats, skip, custom) else ""
        yield f"{','.join(pick(row))},{own}{why}"


def _cells(
    metrics: Sequence[str], stats: Stats | None, custom: Mapping[str, str] | None
) -> list[str]:
    cells = columns.cells(stats)
    if metrics == columns.METRICS and not custom:
        return cells
    known = dict(zip(columns.METRICS, cells, strict=True))
    for metric, value in custom.items() if custom else ():
        known[metric] = value if _is_number(value) else text(value)
    return [known.get(metric, NOT_COMPUTED) for metric in metrics]


def _is_number(value: str) -> bool:
    try:
        float(value)
    except ValueError:
        return False
    return True


def _has_failed(stats: Stats | None, skip: Skip | None, custom: Mapping[str, str] | None) -> bool:
    """Scripts take any reason for a failed comparison, so a mere divergence gives none."""
    if skip or custom or not stats:
        return True
    return not (stats.summarised or stats.cosine is not None) or stats.finite != stats.count


def _overflow(stats: Stats | None, dtype: str) -> str:
    return columns.overflows(stats) if stats and dtype == FLOAT16.name else NOT_COMPUTED
