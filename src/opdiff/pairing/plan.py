"""What pairing decides: a row for every tensor, with its reference or the reason it has none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from opdiff.core.graph import Graph, Port
from opdiff.core.view import View

if TYPE_CHECKING:
    from opdiff.core.result import Direction, Skip
    from opdiff.pairing.in_model import InModel


class Unpaired(Exception):
    """Why one tensor cannot be compared."""

    def __init__(self, skip: Skip, reason: str) -> None:
        self.skip, self.reason = skip, reason


class Row(NamedTuple):
    op: str
    direction: Direction | None
    slot: int
    port: Port | None = None  # the output that this is, or is a consumer's copy of
    actual: View | None = None  # even without a reference, for replay and for overwritten memory
    reference: View | None = None  # of the same shape, unless `skip` says otherwise
    origin: Port | None = None  # the reference's name
    skip: Skip | None = None
    reason: str = ""
    precision: str = "exact"
    paired_by_origin: bool = False  # through its producer, not as the same slot of a twin operator

    @property
    def name(self) -> str:
        """Of a row that holds a tensor, as in `TensorResult.name`."""
        return f"{self.op}:{self.direction}:{self.slot}"


class Difference(NamedTuple):
    """Two calls that were not asked to do the same, such as with another epsilon."""

    row: int
    cause: str
    evidence: str
    error: float | None = None


@dataclass(frozen=True)
class Plan:
    graph: Graph  # every operator that has rows
    rows: Sequence[Row]  # by group, then by operator, inputs first
    groups: Mapping[str, int]
    outputs: Sequence[Port]  # the model's
    constants: frozenset[str]
    coded: frozenset[Port]  # quantised tensors
    quantised: frozenset[str]  # the operators that make or read them
    edges_guessed: bool  # without a graph, addresses suggest the dataflow and bytes must confirm it
    absent: tuple[str, ...]  # results that only the reference computed
    notes: tuple[str, ...] = ()
    is_cut: bool = False  # only the start of some tensors is compared
    differences: tuple[Difference, ...] = ()  # that the records state, whatever the values are
    doubts: tuple[str, ...] = ()  # why two ports cannot be said to agree, whatever was compared
    is_ported: bool = False  # two recordings of different code, paired by their values
    is_alone: bool = False  # one run, set beside itself
    has_history: bool = False  # a later step of a training run, whose weights have drifted
    against_codes: bool = False  # the reference is quantised too, so it has the same losses
    unlisted: int = 0  # tensors that were compared, cannot matter, and have no row
    reference_graph: Graph | None = None  # that the reference was compiled to
    removed: tuple[str, ...] = ()  # the reference's nodes that no compiled operator stands for
    in_model: InModel | None = None  # where the edges are guessed
    # By operator: the precision of its arithmetic, where the values show it and the dtypes do not.
    inferred: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_bare(self) -> bool:
        """Whether no graph of the device's own says which conversions it made."""
        return self.edges_guessed or not self.graph.name
