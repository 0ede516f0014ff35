"""What a replay back end is given, and what it gives back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.graph import Op, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.view import View
from opdiff.replay.rounding import EXACT, Rounding

if TYPE_CHECKING:
    from opdiff.core.result import Basis
    from opdiff.replay.program import Program


class Declined(Exception):
    """A replay cannot be made. No other exception leaves weaker evidence in its place."""

    def __init__(self, reason: Message) -> None:
        super().__init__(reason)
        self.reason = reason  # `report.json` keeps


class Dumped(NamedTuple):
    """A tensor of the device, and what the reference has in its place."""

    actual: View
    reference: View | None
    origin: Port | None  # the original model's name for it
    is_constant: bool = False


class Site(NamedTuple):
    """One output of one compiled operator."""

    op: Op
    slot: int
    result: Dumped
    inputs: Sequence[Dumped | None]  # by slot
    sources: Mapping[Port, Dumped]  # by origin: the run's tensors, the operator's own copies first
    has_span: bool = False  # operators just before it were not dumped
    is_in_large_run: bool = False  # its samples should be small
    assumes_inputs: bool = False  # the reference's stand in for model inputs that were not dumped
    ration: float = math.inf  # the most that a model's nodes may cost


class Contract(Protocol):
    """What indices must satisfy, where more than one answer can be right."""

    @property
    def scores(self) -> Array: ...

    def broken_by(self, indices: Array, slack: Array, step: float) -> str | None:
        """The rule that `indices` break, if each score may be off by its `slack`."""


class Replay(Protocol):
    """The computation behind one output: a `Program`, or one that was dropped to save memory."""

    def found(self) -> Program:
        """Raises Declined."""

    @property
    def basis(self) -> Basis: ...

    @property
    def traits(self) -> Trait:
        """Those of everything that it computes. MOVES only if that is all it does."""

    @property
    def is_guess(self) -> bool:
        """Whether its meaning was guessed, and counts only once the reference confirms it."""

    def sample(self, centre: Sequence[int]) -> Box:
        """A part of the result around `centre` that is cheap to compute."""

    def parts(self) -> Iterator[Box]:
        """The whole result, in parts that fit in memory."""

    def run(self, box: Box, rounding: Rounding = EXACT) -> Array:
        """A part of the result. Raises Declined."""

    def contract(self, rounding: Rounding = EXACT) -> Contract | None:
        """For a result that is indices."""

    def on_reference(self) -> Replay | None:
        """The same computation on the reference's inputs, if it has them all."""


class Backend(Protocol):
    def replays(self, site: Site) -> Iterator[Program]:
        """The ways to compute this output, the likeliest first. Raises Declined if it has none."""


class Recorded(Backend, Protocol):
    """The back end of a PyTorch recording, whose operators are modules of any code."""

    def traits_of(self, op: Op, slot: int) -> Trait:
        """Those of the code behind one output, which its type's name does not tell."""

    def differentiated(self, op: Op) -> list[str]:
        """The forward operators whose code a gradient comes from."""
