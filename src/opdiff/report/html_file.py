"""report.html: the files of `page/` and one result's data, joined into one offline page."""

from __future__ import annotations

import hashlib
import re
from base64 import b64encode
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from opdiff.core.result import Comparison
from opdiff.core.series import Series
from opdiff.report import json_file, page_data

PAGE = Path(__file__).with_name("page")
_COMMON = ("dom.js", "language.js", "shell.js", "answer.js")
_CHARTS = ("vendor/uPlot.iife.min.js", "charts.js")
_OF_SERIES = ("series_curve.js", "series.js")
_VIEWS = (
    "model.js",
    "results.js",
    "device.js",
    "checks.js",
    "curve.js",
    "floors.js",
    "dataflow.js",
    "modules.js",
    "suspects.js",
    "table.js",
    "comparison.js",
)


def page(result: Comparison | Series) -> bytes:
    return b"".join(pieces(result))


def pieces(result: Comparison | Series) -> Iterator[bytes]:
    if isinstance(result, Series):
        data, script = page_data.of_series(result), _joined(*_COMMON, *_CHARTS, *_OF_SERIES)
        style = _joined("vendor/uPlot.min.css", "page.css", "series.css")
    else:
        data, script = page_data.of_comparison(result), _joined(*_COMMON, *_CHARTS, *_VIEWS)
        style = _joined("vendor/uPlot.min.css", "page.css", "comparison.css")
    parts = {
        b"chinese": _joined("zh.json"),
        b"style": style,
        b"script": script,
        b"script_hash": b64encode(hashlib.sha256(script).digest()),
        b"licences": b"<!-- uPlot:\n" + _joined("vendor/LICENSE") + b"-->",
    }
    for number, piece in enumerate(re.split(rb"\{\{(\w+)\}\}", _joined("page.html"))):
        if piece == b"data":
            # Without a "<", no name can end the element that holds it.
            text = json_file.streamed(data, page_data.in_both_languages)
            yield from (each.replace(b"<", rb"\u003c") for each in text)
        else:
            yield parts[piece] if number % 2 else piece


@cache
def _joined(*names: str) -> bytes:
    """With LF line ends however they were checked out: a browser hashes the script so."""
    return b"\n".join((PAGE / name).read_bytes() for name in names).replace(b"\r\n", b"\n")
