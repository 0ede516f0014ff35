"""The result of comparing two trees of runs: many steps, ranks and graphs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opdiff.core.result import Finding, Verdict, Viewable

NOT_FINITE = 1e6  # stands for the error of NaN or inf, which JSON cannot hold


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
    typical_error: float | None = None  # the median over its tensors, which the page plots
    loss: float | None = None  # these two only in a watched training run
    reference_loss: float | None = None


@dataclass(frozen=True)
class Onset:
    """Where the error starts to rise. That need not be a fault: two healthy runs drift apart."""

    step: int
    graph: str
    rank: int
    is_sudden: bool
    op: str | None  # the operator or module that shows it first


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
    onset: Onset | None = None

    def __repr__(self) -> str:
        return f"<Series {self.verdict}: {self.summary}>"
