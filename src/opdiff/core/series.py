"""The result of comparing two trees of runs: many steps, ranks and graphs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opdiff.core.result import Finding, Verdict, Viewable


@dataclass(frozen=True, slots=True)
class Cell:
    """One graph at one step on one rank."""

    rank: int
    graph: str
    step: int
    verdict: Verdict
    summary: str
    op: str | None  # the first culprit
    cause: str | None
    error: float | None  # the largest relative error of any tensor
    folder: str  # of its own reports, relative to the output folder; empty if it has none
    unseen: int = 0  # operators that the reference has, and whose error no dump would show
    has_page: bool = True  # in a long series, a pair that agrees has only its report.json


@dataclass(frozen=True, repr=False)
class Series(Viewable):
    verdict: Verdict
    summary: str
    first: Cell | None  # where the runs first part
    culprits: tuple[Finding, ...]  # of that cell
    notes: tuple[str, ...]
    actual: str
    reference: str
    cells: tuple[Cell, ...]  # by step, then graph, then rank
    files: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        return f"<Series {self.verdict}: {self.summary}>"
