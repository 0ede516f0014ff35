"""A result in a notebook: the page in a frame, and the rows as a data frame."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from opdiff.core.messages import Language, Message, worded
from opdiff.core.result import Comparison
from opdiff.core.series import Cell, Series
from opdiff.report import html_file

_LARGEST_PAGE = 2 << 20  # bytes; a notebook saves every output that it shows
_METRICS = (
    "cosine",
    "max_abs_error",
    "mean_abs_error",
    "rms_error",
    "max_relative_error",
    "mean_relative_error",
    "accumulated_relative_error",
    "kl_divergence",
    "nonfinite_mismatches",
)


def shown(result: Comparison | Series, language: Language = "en") -> str:
    """The verdict stands outside the frame, which an untrusted notebook drops."""
    summary = html.escape(worded(result.summary, language))
    verdict = f"<p><b>{result.verdict.upper()}</b>: {summary}</p>"
    if len(page := html_file.page(result)) > _LARGEST_PAGE:
        advice = worded(Message("screen.too_large"), language)
        return f"{verdict}<p>{advice}</p>"
    return (
        f'{verdict}<iframe sandbox="allow-scripts" title="opdiff report" '
        f'style="width:100%;height:720px;border:0" srcdoc="{html.escape(page.decode())}"></iframe>'
    )


def frame(result: Comparison | Series, library: str) -> Any:
    columns = _cells(result) if isinstance(result, Series) else _tensors(result)
    return import_module(library).DataFrame(columns)


def _cells(series: Series) -> dict[str, list[Any]]:
    return _columns(series.cells, [field.name for field in dataclasses.fields(Cell)])


def _tensors(result: Comparison) -> dict[str, list[Any]]:
    tensors, by_name = result.tensors, {op.name: op for op in result.ops}
    return {
        **_columns(tensors, ("name", "op")),
        "op_type": [by_name[x.op].type for x in tensors],
        "op_state": [by_name[x.op].state for x in tensors],
        **_columns(tensors, ("direction", "slot", "status", "skip", "reason", "shape")),
        **_columns([x.actual for x in tensors], ("dtype", "layout")),
        **_columns(tensors, ("reference_name", "error", "own_error", "tolerance")),
        **_columns(tensors, ("floor", "replayed_share")),
        **_columns([by_name[x.op] for x in tensors], ("check", "basis")),
        **_columns([x.stats for x in tensors], _METRICS),
    }


def _columns(rows: Sequence[Any], names: Sequence[str]) -> dict[str, list[Any]]:
    return {name: [row and getattr(row, name) for row in rows] for name in names}
