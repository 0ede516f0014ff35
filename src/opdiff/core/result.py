"""The result of a comparison. `report.json` holds these fields under these names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from opdiff.core.compact import Slotted, also_dataclass
from opdiff.core.device_run import DeviceRun
from opdiff.core.fix import Fix
from opdiff.core.plots import Plots
from opdiff.core.quality import LayerLoss, OutputQuality
from opdiff.core.stats import Stats
from opdiff.core.table import Table, TupleOnDemand

FORMAT_VERSION = 1

Verdict = Literal["agree", "diverge", "inconclusive"]
Status = Literal["agrees", "diverges", "not_compared"]
Direction = Literal["input", "output"]
Check = Literal["sound", "wrong", "unchecked"]
# The evidence, best first: replay of the original nodes, of the compiled operator, or of a gap in
# the dump; growth over the inputs' error; a tolerance alone; growth in statistics.
Basis = Literal["model", "operator", "span", "growth", "tolerance", "summary"]
REPLAYED: tuple[Basis, ...] = ("model", "operator", "span")
OpState = Literal["agrees", "culprit", "inherits", "excused", "not_compared"]
Skip = Literal[
    "not_dumped",
    "no_reference",
    "shape_mismatch",
    "damaged",
    "unsupported",
    "constant",  # this and the rest are expected to have no reference
    "quantised",
    "internal",
]


@also_dataclass
class TensorSource(NamedTuple):
    """Where one side's tensor is, and how it is stored."""

    path: str
    dtype: str
    layout: str
    address: int = 0


@dataclass(frozen=True, slots=True)
class TensorResult(Slotted):
    """One input or output. An operator with no tensors has one result, without a direction."""

    op: str
    direction: Direction | None
    slot: int
    status: Status
    reason: str  # why it diverges or was not compared; a remark, or nothing, if it agrees
    skip: Skip | None = None
    shape: tuple[int, ...] | None = None
    actual: TensorSource | None = None
    reference: TensorSource | None = None
    reference_name: str | None = None
    precision: str | None = None  # the coarsest upstream, which sets the tolerance
    tolerance: float | None = None  # for `stats.relative_error`
    stats: Stats | None = None
    own_error: float | None = None  # against the operator replayed on the device's own inputs
    floor: float | None = None  # what rounding alone does to that replay
    replayed_share: float | None = None  # of the elements: the part that those two describe
    custom: Mapping[str, str] | None = None  # the cells of metric plug-ins
    rule: str | None = None  # of an output: the one that gave its ruling

    @property
    def name(self) -> str:
        """As in the `TensorIndex` column."""
        return tensor_name(self.op, self.direction, self.slot)

    @property
    def error(self) -> float | None:
        """The relative error, an attention mask aside; inf where no finite figure describes it."""
        return None if self.stats is None else error_of(self.stats)


def tensor_name(op: str, direction: Direction | None, slot: int) -> str:
    return f"{op}:{direction}:{slot}" if direction else op


def error_of(stats: Stats) -> float:
    stats = stats.unmasked or stats
    if stats.nonfinite_mismatches or (error := stats.relative_error) is None:
        return math.inf if stats.differing else 0.0
    return error


@dataclass(frozen=True, slots=True)
class OpResult(Slotted):
    name: str
    type: str
    id: int
    group: int  # operators that stand for the same original nodes share one
    originals: tuple[str, ...]
    producers: tuple[str, ...]
    state: OpState
    check: Check | None = None  # None where nothing is computed, as for a constant
    basis: Basis | None = None
    parent: str | None = None  # the operator of the module call that this one ran within
    source: str | None = None  # the line of the user's code, as "file.py:12"
    # Of its worst output: the rule that gave `check`, and what that rule saw.
    rule: str | None = None
    excess: float | None = None  # its error over its allowance; None if no figure describes it
    standing: tuple[str, ...] = ()
    declined: str | None = None  # why it was not replayed


@dataclass(frozen=True)
class Remedy:
    advice: str
    flag: str | None = None  # for ATC
    file: str | None = None  # written into the output folder
    content: str | None = None


@dataclass(frozen=True)
class Finding:
    """An operator that introduced a difference, and what explains it."""

    op: str
    op_type: str
    originals: tuple[str, ...]
    tensor: str  # the `TensorResult.name` that shows it
    cause: str
    title: str  # the cause in words
    evidence: str
    remedy: Remedy
    error: float | None  # what the operator added, relative to the tensor's size
    effect: float | None  # the error at the model outputs that it reaches, where compared
    replayed: bool = False
    span: tuple[str, ...] = ()  # operators before it that could not be checked, and may be at fault
    rule: str | None = None  # that gave the ruling behind it


@dataclass(frozen=True)
class Coverage:
    activations: int  # distinct dumped tensors that should have a reference
    compared: int  # of those
    skipped: Mapping[Skip, int]  # rows not compared, by reason

    @property
    def share(self) -> float:
        return self.compared / self.activations if self.activations else 0.0


@dataclass(frozen=True)
class Certainty:
    """How well the operators that compute were checked."""

    checked: Mapping[Basis, int]
    unchecked: int
    sampled: int  # of those replayed, only in part
    smallest_fault: float | None  # the relative error that would show, in a typical operator
    smallest_fault_anywhere: float | None  # and in the least sensitive of those checked
    unseen: tuple[str, ...]  # operators that the reference has, and whose error no dump would show


@dataclass(frozen=True)
class ToCheck:
    """Unchecked operators, and what would check them."""

    remedy: Remedy
    ops: tuple[str, ...]


@dataclass(frozen=True)
class ModelOutput:
    name: str  # the model's own, where that is known
    tensor: str  # the `TensorResult.name` that holds it


@dataclass(frozen=True)
class Moment:
    """Where one pair of runs lies in two trees of many."""

    step: int
    graph: str
    rank: int


class Viewable:
    """What notebooks ask of a result. These are core's only calls upward, made on demand."""

    def _repr_html_(self: Any) -> str:
        from opdiff.report import notebook

        return notebook.shown(self)

    def to_frame(self: Any, library: Literal["polars", "pandas"] = "polars") -> Any:
        """A data frame with a row for each tensor or, of a series, for each cell."""
        from opdiff.report import notebook

        return notebook.frame(self, library)


@dataclass(frozen=True, repr=False)
class Comparison(Viewable):
    """`ops` and `tensors` are made on first use. Reports read the tables, and never make them."""

    __slots__ = ()  # so that orjson asks for each field, and does not take what `vars` holds

    verdict: Verdict
    summary: str
    culprits: tuple[Finding, ...]  # best first
    excused: tuple[Finding, ...]  # differences that are no fault
    notes: tuple[str, ...]
    coverage: Coverage
    actual: str
    reference: str
    graph: str | None
    ops: tuple[OpResult, ...]  # in execution order
    tensors: tuple[TensorResult, ...]  # in the CSV's order
    files: Mapping[str, str] = field(default_factory=dict, compare=False)  # written, by kind
    plots: tuple[Plots, ...] = ()  # of the culprits' tensors, and of the last wrong output
    certainty: Certainty | None = None  # None in a report of 0.1.0
    moment: Moment | None = None
    removed: tuple[str, ...] = ()  # the reference's nodes that no compiled operator stands for
    outputs: tuple[OutputQuality, ...] = ()  # those whose kind is known
    losses: tuple[LayerLoss, ...] = ()  # of the quantised layers, the costliest first
    to_check: tuple[ToCheck, ...] = ()  # every unchecked operator is in one
    model_outputs: tuple[ModelOutput, ...] = ()  # those that were compared
    device: DeviceRun | None = None  # only of `opdiff run` and `opdiff fix`
    fix: Fix | None = None  # the rest of such a report is about the model before the mends

    def __repr__(self) -> str:
        return f"<Comparison {self.verdict}: {self.summary}>"

    @property
    def op_table(self) -> Table[OpResult]:
        return _table(OpResult, vars(self)["ops"])

    @property
    def tensor_table(self) -> Table[TensorResult]:
        return _table(TensorResult, vars(self)["tensors"])

    def changed(self, **changes: Any) -> Comparison:
        """As `dataclasses.replace`, which would make `ops` and `tensors`."""
        held = vars(self)
        return Comparison(**{name: held[name] for name in self.__dataclass_fields__} | changes)

    def tensor(self, name: str) -> TensorResult:
        """The result named `op:output:0`, or the like."""
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, TensorResult]:
        return {tensor.name: tensor for tensor in reversed(self.tensors)}


for _name in ("ops", "tensors"):
    setattr(Comparison, _name, TupleOnDemand(_name))


def _table(kind: type, items: Any) -> Any:
    return items if isinstance(items, Table) else Table.of(kind, items)
