"""report.html: the files of `page/` and one result's data, joined into one offline page."""

from __future__ import annotations

import hashlib
import re
from base64 import b64encode
from functools import cache
from pathlib import Path

from opdiff.core.result import Comparison
from opdiff.core.series import Series
from opdiff.report import json_file, page_data

PAGE = Path(__file__).with_name("page")
_COMMON = ("dom.js", "language.js", "shell.js", "answer.js")
_CHARTS = ("vendor/uPlot.iife.min.js", "charts.js")
_VIEWS = (
    "model.js",
    "results.js",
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
    if isinstance(result, Series):
        data, script = page_data.of_series(result), _joined(*_COMMON, "series.js")
        style, licences = _joined("page.css", "series.css"), b""
    else:
        data, script = page_data.of_comparison(result), _joined(*_COMMON, *_CHARTS, *_VIEWS)
        style = _joined("vendor/uPlot.min.css", "page.css", "comparison.css")
        licences = b"<!-- uPlot:\n" + _joined("vendor/LICENSE") + b"-->"
    parts = {
        # Without a "<", no name can end the element that holds it.
        b"data": json_file.dumps(data, page_data.in_both_languages).replace(b"<", rb"\u003c"),
        b"chinese": _joined("zh.json"),
        b"style": style,
        b"script": script,
        b"script_hash": b64encode(hashlib.sha256(script).digest()),
        b"licences": licences,
    }
    return re.sub(rb"\{\{(\w+)\}\}", lambda found: parts[found[1]], _joined("page.html"))


@cache
def _joined(*names: str) -> bytes:
    """With LF line ends however they were checked out: a browser hashes the script so."""
    return b"\n".join((PAGE / name).read_bytes() for name in names).replace(b"\r\n", b"\n")
