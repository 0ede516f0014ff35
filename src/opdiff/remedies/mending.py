"""Which nodes must stay in float32: as the dataflow suggests, and as emulation confirms."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from opdiff.core.graph import Graph, Op
from opdiff.core.quality import OutputKind
from opdiff.core.result import Finding
from opdiff.diagnosis.culprits import PRECISION_CAUSES
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.inserted import past_inserted
from opdiff.formats import acl_config
from opdiff.pairing.summarised import has_values

_NARROW = ("float16", "bfloat16")


class Trial(NamedTuple):
    precision: str
    makes_inf: bool  # the chip does not saturate
    wide: Collection[str]  # nodes that the device already ran in float32
    suspects: Collection[str]


class SkipTrial(NamedTuple):
    """The layers that a device quantised."""

    costs: Mapping[str, float]
    ranges: Mapping[str, tuple[float, float]]  # of each layer's input, where the dumps show it
    kinds: Mapping[str, OutputKind]


class SkipList(NamedTuple):
    layers: tuple[str, ...]
    floats: tuple[str, ...]  # that the device did not quantise either
    error_before: float  # of the outputs, in emulation
    error_after: float


class Build(NamedTuple):
    """What is known of how the user compiles the model."""

    toolchain: str | None = None
    # The nodes that, beside the wide ones, restore the results in emulation. None if none do, or
    # if emulation does not spoil them.
    confirm: Callable[[Trial], Sequence[str] | None] | None = None
    # The same for layers to leave unquantised.
    skip: Callable[[SkipTrial], SkipList | None] | None = None


class Mending:
    def __init__(self, flow: Flow, build: Build, faults: Sequence[Finding]) -> None:
        self.flow, self.build, self._faults = flow, build, faults

    @cached_property
    def precision(self) -> str | None:
        """The narrow float type that the device works in, if it does."""
        used = {reading.tolerance.precision for reading in self.flow.readings.values()}
        return next((name for name in _NARROW if name in used), None)

    @cached_property
    def wide(self) -> list[Op]:
        """A new list takes the place of the user's, so it must hold these too."""
        flow = self.flow
        stored = {x.op: flow.stored_precision(x) for x in flow.witness if x.slot == 0}
        if self.precision not in stored.values():
            return []  # the narrow type is hidden, and nothing shows what is wide
        ops = (flow.graph.ops[name] for name, kind in stored.items() if kind == "float32")
        return [op for op in ops if flow.computes(op)]

    @cached_property
    def confirmed(self) -> Sequence[str] | None:
        if not (self.build.confirm and self.precision) or self.flow.plan.quantised:
            return None
        makes_inf = any(
            x.stats.actual.inf > x.stats.reference.inf for x in self.flow.readings.values()
        )
        suspects = nodes_of(self.suggested(filter(self.can_help, self._faults)))
        return self.build.confirm(Trial(self.precision, makes_inf, nodes_of(self.wide), suspects))

    @cached_property
    def is_quantised(self) -> bool:
        precisions = (reading.tolerance.precision for reading in self.flow.readings.values())
        return bool(self.flow.plan.quantised) or any(x in ("int8", "float8") for x in precisions)

    @cached_property
    def has_statistics(self) -> bool:
        return any(reading.stats.summarised for reading in self.flow.readings.values())

    def is_wide(self, finding: Finding) -> bool:
        """Whether the culprit, and all that comes before it, already runs in float32 or better."""
        readings = filter(None, map(self.flow.reading, self.flow.ports.get(finding.op, ())))
        precisions = {reading.tolerance.precision for reading in readings}
        return precisions <= {"exact", "float64", "float32"} if precisions else not self.precision

    def can_help(self, finding: Finding) -> bool:
        """Whether a wider type could cure it."""
        if finding.cause not in PRECISION_CAUSES or not self.precision or self.is_wide(finding):
            return False
        if finding.cause != "constant":
            return finding.op not in self.flow.plan.quantised
        op = self.flow.graph.ops[finding.op]
        return any(self._is_out_of_range(op, slot) for slot in self.flow.input_slots(op))

    def suggested(self, findings: Iterable[Finding]) -> list[Op]:
        graph = self.flow.graph
        return [graph.ops[name] for finding in findings for name in _to_keep(finding, graph)]

    def _is_out_of_range(self, op: Op, slot: int) -> bool:
        """A constant that was too large or too small for its dtype. Any other is just wrong."""
        number = self.flow.input_row(op, slot)
        row = None if number is None else self.flow.rows[number]
        if not (row and row.actual and row.port and row.port.op in self.flow.plan.constants):
            return False
        dtype = row.actual.tensor.dtype
        if dtype.name != "float16" or row.skip == "damaged" or not has_values(row):
            return False
        return not dtype.least_normal < abs(row.actual.read()).max(initial=0) < dtype.largest


def nodes_of(ops: Iterable[Op]) -> list[str]:
    return list(dict.fromkeys(name for op in ops for name in op.original_names))


def _to_keep(finding: Finding, graph: Graph) -> list[str]:
    """A narrow tensor is only avoided if its producer and its consumers are both wide."""
    names = [*finding.span, finding.op]
    if finding.cause in ("overflow", "underflow", "level_scores"):
        names += past_inserted(graph, finding.op, graph.consumers.__getitem__)
    if finding.cause in ("underflow", "cancellation") or graph.ops[finding.op].originals == ():
        names += past_inserted(graph, finding.op, lambda x: (y.op for y in graph.ops[x].inputs))
    return [name for name in names if acl_config.runs_on_device(graph.ops[name])]
