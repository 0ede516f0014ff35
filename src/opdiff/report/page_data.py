"""What the page's scripts are given. Long lists go by column, which keeps large reports small.

`column()` in page/dom.js reads the three kinds: a list, `_coded` values and `_floats`.
"""

from __future__ import annotations

import math
from array import array
from base64 import b64encode
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any

from opdiff import __version__
from opdiff.core import thresholds
from opdiff.core.messages import Message, worded
from opdiff.core.result import Comparison, TensorResult, TensorSource, error_of
from opdiff.core.series import NOT_FINITE, Series
from opdiff.core.stats import Stats
from opdiff.core.table import Table, map_shared
from opdiff.report.labels import label


def of_comparison(result: Comparison) -> dict[str, Any]:
    """For `json_file.streamed`, so that only one column is held at a time."""
    ops, tensors = result.op_table, result.tensor_table
    place = {name: number for number, name in enumerate(ops.columns["name"])}
    return {
        **_answer(result),
        "labels": _labels(ops.values("name", "originals")),
        "graph": result.graph,
        "coverage": result.coverage,
        "excused": result.excused,
        "plots": result.plots,
        "certainty": result.certainty,
        "floorsAllowed": thresholds.FLOORS,
        "outputs": [each.words for each in result.outputs],
        "losses": result.losses,
        "toCheck": [(x.remedy, [place[name] for name in x.ops]) for x in result.to_check],
        "modelOutputs": result.model_outputs,
        "device": result.device,
        "fix": result.fix,
        "moment": result.moment,
        "removed": result.removed,
        "ops": lambda: {
            "name": iter(place),
            **_coded_columns(
                ops, "type", "state", "parent", "source", "check", "basis", "declined"
            ),
            "originals": (None if x == (op,) else x for op, x in ops.values("name", "originals")),
            "producers": ([place[name] for name in names] for names in ops.columns["producers"]),
        },
        "tensors": partial(_tensors, tensors, place),
    }


def _tensors(tensors: Table[TensorResult], place: Mapping[str, int]) -> dict[str, Any]:
    columns, stats = tensors.columns, tensors.columns["stats"]
    return {
        "op": map(place.__getitem__, columns["op"]),
        **_coded_columns(tensors, "direction"),
        "slot": iter(columns["slot"]),
        **_coded_columns(tensors, "status", "skip", "reason", "shape"),
        "actual": partial(_storage, columns["actual"]),
        "reference": partial(_storage, columns["reference"]),
        "referenceName": partial(_coded, columns["reference_name"]),
        **_coded_columns(tensors, "tolerance"),
        "error": partial(_floats, map_shared(error_of, stats)),
        "ownError": partial(_floats, columns["own_error"]),
        "floor": partial(_floats, columns["floor"]),
        "share": partial(_floats, columns["replayed_share"]),
        "cosine": partial(_floats, map_shared(partial(_figure, "cosine"), stats)),
        "maxError": partial(_floats, map_shared(partial(_figure, "max_abs_error"), stats)),
    }


def _figure(name: str, stats: Stats) -> Any:
    """The finite part's figures would make a broken tensor look sound."""
    return None if stats.nonfinite_mismatches else getattr(stats.unmasked or stats, name)


def of_series(series: Series) -> dict[str, Any]:
    cells = series.cells
    fields = ("rank", "graph", "step", "verdict", "summary", "op", "has_page")
    return {
        **_answer(series),
        "labels": _labels((each.op, each.originals) for each in series.culprits),
        "first": series.first,
        "onset": series.onset,
        "cells": {
            **{name: _coded([getattr(cell, name) for cell in cells]) for name in fields},
            **{
                name: _floats(
                    math.inf if x == NOT_FINITE else x for x in map(attrgetter(name), cells)
                )
                for name in ("error", "typical_error", "loss", "reference_loss")
            },
            "folder": [cell.folder for cell in cells],
        },
    }


def in_both_languages(message: Message) -> dict[str, str]:
    """What `said()` in page/language.js chooses from."""
    return {"en": str(message), "zh": worded(message, "zh")}


def _answer(result: Comparison | Series) -> dict[str, Any]:
    fields = ("verdict", "summary", "culprits", "notes", "actual", "reference")
    return {"version": __version__, **{name: getattr(result, name) for name in fields}}


def _labels(named: Iterable[tuple[str, Sequence[str]]]) -> list[tuple[str, str]]:
    return [(name, short) for name, nodes in named if (short := label(name, nodes)) != name]


def _storage(sources: Iterable[TensorSource | None]) -> dict[str, Any]:
    return _coded(x and (x.dtype, x.layout) for x in sources)


def _coded_columns(table: Table[Any], *names: str) -> dict[str, Any]:
    return {name: partial(_coded, table.columns[name]) for name in names}


def _coded(values: Iterable[Hashable]) -> dict[str, Any]:
    known: dict[Hashable, int] = defaultdict(count().__next__)
    codes = list(map(known.__getitem__, values))
    if len(known) == 1:
        return {"value": next(iter(known)), "length": len(codes)}
    return {"values": list(known), "codes": codes}


def _floats(values: Iterable[float | None]) -> str:
    """As float32 bytes, which are short and can hold inf. NaN stands for None."""
    return b64encode(array("f", [math.nan if x is None else x for x in values])).decode()
