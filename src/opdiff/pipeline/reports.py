"""Writing all the files of one comparison. Those of a large one are written side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from opdiff.compat import tables
from opdiff.core.files import drafting_timed, publishing, write_pieces
from opdiff.core.options import Options
from opdiff.core.result import Comparison
from opdiff.engine.workers import Workers
from opdiff.pairing.planning import Planned
from opdiff.report import html_file, json_file, writing

_WORTH_A_PROCESS = 2000  # tensors


def write_reports(
    result: Comparison,
    folder: Path,
    planned: Planned,
    options: Options,
    metrics: list[str],
    pool: Workers,
) -> dict[str, Path]:
    files = {"html": folder / "report.html", "json": folder / "report.json"}
    with ExitStack() as drafts:
        # With two processes, the second writes report.json, which takes as long as the others.
        contents: dict[Path, Callable[[], Iterable[bytes]]] = {
            drafts.enter_context(publishing(files["html"])): partial(html_file.pieces, result),
            drafts.enter_context(publishing(files["json"])): partial(json_file.pieces, result),
        }
        if table := tables.result_table(result, planned, options, metrics):
            draft, name_table = drafts.enter_context(drafting_timed(folder, tables.NAME))
            contents[draft] = table
        writers = pool if len(result.tensor_table) > _WORTH_A_PROCESS else Workers()
        list(writers.run_in_python([partial(_fill, *each) for each in contents.items()], 1))
        if table:
            files["csv"] = name_table()
    files |= tables.write_others(result, folder, planned, options, metrics)
    return files | writing.write_remedies(result, folder)


def _fill(draft: Path, content: Callable[[], Iterable[bytes]]) -> None:
    write_pieces(draft, content())
