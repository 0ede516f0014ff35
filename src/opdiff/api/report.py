"""`opdiff report`: the views of a result, from its report.json alone."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder, publish, publish_named
from opdiff.core.messages import Message
from opdiff.core.result import Comparison
from opdiff.core.series import Series
from opdiff.remedies.to_check import Situation, to_check
from opdiff.report import html_file, json_file
from opdiff.report.earlier import superseding
from opdiff.report.model_explorer import node_data
from opdiff.report.writing import linked, write_junit


def load_report(path: PathLike) -> Comparison | Series:
    """The result that a report.json holds. `path` may be its folder."""
    return _with_advice(json_file.load(_source(path)))


def rebuild_report(
    path: PathLike,
    out: PathLike | None = None,
    *,
    junit: PathLike | None = None,
    model_explorer: PathLike | None = None,
) -> Comparison | Series:
    """Write the page of a report.json, beside it or into `out`, and the other files named."""
    with superseding(None, junit):
        return _rebuilt(_source(path), out, junit, model_explorer)


def _rebuilt(
    source: Path, out: PathLike | None, junit: PathLike | None, model_explorer: PathLike | None
) -> Comparison | Series:
    result = shown = load_report(source)
    folder = source.parent if out is None else output_folder(out)
    files = {}
    if isinstance(result, Series):
        if model_explorer:
            raise OpdiffError(Message("rebuild.many_steps", source=source))
        shown = linked(result, source.parent, folder)
    elif model_explorer:
        files["model_explorer"] = publish_named(model_explorer, node_data(result))
    if junit:
        files["junit"] = write_junit(result, junit)
    files["html"] = publish(folder / f"{source.stem}.html", html_file.page(shown))
    return replace(result, files={kind: str(file) for kind, file in files.items()})


def _with_advice(result: Comparison | Series) -> Comparison | Series:
    """The result with `to_check`, which reports before 0.3.0 do not hold."""
    if isinstance(result, Series) or result.to_check or not result.certainty:
        return result
    bases = result.certainty.checked.keys()
    can_give_model = bases.isdisjoint(("model", "span", "summary"))
    return result.changed(to_check=to_check(result, Situation(can_give_model)))


def _source(path: PathLike) -> Path:
    return Path(path, "report.json") if os.path.isdir(path) else Path(path)
