"""What the page's scripts are given. Long lists go by column, which keeps large reports small.

`column()` in page/dom.js reads the three kinds: a list, `_coded` values and `_floats`.
"""

from __future__ import annotations

import math
from array import array
from base64 import b64encode
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from opdiff import __version__
from opdiff.core import thresholds
from opdiff.core.messages import Message, worded
from opdiff.core.result import Comparison, Source
from opdiff.core.series import Series
from opdiff.report.labels import label


def of_comparison(result: Comparison) -> dict[str, Any]:
    ops, tensors = result.ops, result.tensors
    place = {op.name: number for number, op in enumerate(ops)}
    # The finite part's figures would make a broken tensor look sound.
    stats = [
        (x.stats.unmasked or x.stats) if x.stats and not x.stats.nonfinite_mismatches else None
        for x in tensors
    ]
    return {
        **_answer(result),
        "labels": _labels((op.name, op.originals) for op in ops),
        "graph": result.graph,
        "coverage": result.coverage,
        "excused": result.excused,
        "plots": result.plots,
        "certainty": result.certainty,
        "floorsAllowed": thresholds.FLOORS,
        "outputs": [each.words for each in result.outputs],
        "losses": result.losses,
        "moment": result.moment,
        "removed": result.removed,
        "ops": {
            "name": list(place),
            "type": _coded([op.type for op in ops]),
            "state": _coded([op.state for op in ops]),
            "parent": _coded([op.parent for op in ops]),
            "source": _coded([op.source for op in ops]),
            "check": _coded([op.check for op in ops]),
            "basis": _coded([op.basis for op in ops]),
            "originals": [None if op.originals == (op.name,) else op.originals for op in ops],
            "producers": [[place[name] for name in op.producers] for op in ops],
        },
        "tensors": {
            "op": [place[x.op] for x in tensors],
            "direction": _coded([x.direction for x in tensors]),
            "slot": [x.slot for x in tensors],
            "status": _coded([x.status for x in tensors]),
            "skip": _coded([x.skip for x in tensors]),
            "reason": _coded([x.reason for x in tensors]),
            "shape": _coded([x.shape for x in tensors]),
            "actual": _storage([x.actual for x in tensors]),
            "reference": _storage([x.reference for x in tensors]),
            "referenceName": _coded([x.reference_name for x in tensors]),
            "tolerance": _coded([x.tolerance for x in tensors]),
            "error": _floats([x.error for x in tensors]),
            "ownError": _floats([x.own_error for x in tensors]),
            "floor": _floats([x.floor for x in tensors]),
            "share": _floats([x.replayed_share for x in tensors]),
            "cosine": _floats([x.cosine if x else None for x in stats]),
            "maxError": _floats([x.max_abs_error if x else None for x in stats]),
        },
    }


def of_series(series: Series) -> dict[str, Any]:
    cells = series.cells
    fields = ("rank", "graph", "step", "verdict", "summary", "op", "has_page")
    return {
        **_answer(series),
        "labels": _labels((each.op, each.originals) for each in series.culprits),
        "first": series.first,
        "cells": {
            **{name: _coded([getattr(cell, name) for cell in cells]) for name in fields},
            "error": _floats([cell.error for cell in cells]),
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


def _storage(sources: Sequence[Source | None]) -> dict[str, Any]:
    return _coded([x and (x.dtype, x.layout) for x in sources])


def _coded(values: Sequence[Hashable]) -> dict[str, Any]:
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    if len(codes) == 1:
        return {"value": values[0], "length": len(values)}
    return {"values": list(codes), "codes": list(map(codes.__getitem__, values))}


def _floats(values: Sequence[float | None]) -> str:
    """As float32 bytes, which are short and can hold inf. NaN stands for None."""
    return b64encode(array("f", [math.nan if x is None else x for x in values])).decode()
