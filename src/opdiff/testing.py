"""An assertion for test suites, whose failure message is the diagnosis."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opdiff.api.compare import compare
from opdiff.cli.console import printable
from opdiff.core.files import PathLike
from opdiff.core.graph import Graph
from opdiff.core.messages import Message
from opdiff.core.options import Keywords
from opdiff.core.result import Comparison
from opdiff.engine.workers import Progress
from opdiff.report import terminal

if TYPE_CHECKING:
    from typing_extensions import Unpack


def assert_agrees(
    actual: PathLike | Comparison,
    reference: PathLike | None = None,
    graph: PathLike | Graph | None = None,
    out: PathLike | None = None,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> Comparison:
    """Compare as `opdiff.compare` does, or take its result, and fail unless the runs agree.

    An inconclusive comparison fails too.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if not isinstance(actual, Comparison):
        actual = compare(
            actual,
            reference,
            graph,
            out,
            jobs=jobs,
            scheduler=scheduler,
            progress=progress,
            **options,
        )
    elif any((reference, graph, out, jobs, scheduler, progress, options)):
        raise TypeError(Message("checks.finished"))
    if actual.verdict != "agree":
        raise AssertionError(printable(terminal.screen(actual)))
    return actual
