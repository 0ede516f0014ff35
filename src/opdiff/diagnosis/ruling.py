"""What the rules are given about one output, and what they answer."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from opdiff.core.result import Basis, Check
from opdiff.diagnosis.standing import Standing
from opdiff.diagnosis.steps import Step

if TYPE_CHECKING:
    from opdiff.diagnosis.evidence.norms import Shift
    from opdiff.replay.own_error import OwnError

# Kinds of excuse, by what follows from them.
MISPLACED = ("wrong_reference", "saved_elsewhere")  # one side holds another tensor
CHOICES = ("tie", "random")  # the reference no longer says what is right
MEANINGLESS = (*MISPLACED, "zero_sum")  # the error says nothing of the run
ROUNDING = ("amplified", "zero_sum", "unusual", "drift")  # the next operators are still checked


class Symptom(NamedTuple):
    """A fault that the files show by themselves, with no allowance to set it against."""

    cause: str
    words: str
    error: float | None = None


class Draw(NamedTuple):
    """A random operator, whose other numbers would explain a result."""

    op: str
    is_this_op: bool  # and not one in the gap before it


class Evidence(NamedTuple):
    """What the best way of measuring found about one output. It decides nothing."""

    basis: Basis | None = None  # None if nothing could be measured
    excess: float = 0.0  # its error over its allowance; above 1 is too much
    smallest_fault: float | None = None  # the relative error that would have been too much
    may_accuse: bool = True  # a replay whose meaning nothing confirms can only acquit
    has_tie: bool = False  # a close choice that went the other way would explain it
    has_drifted: bool = False  # it is a weight that earlier steps of training have moved
    draw: Draw | None = None
    mix_up: str | None = None  # the proof that its reference holds another tensor's values
    other_point: str | None = None  # the proof that the device saved it at another point
    is_unsupported: bool = False  # it is marginal, and nothing else bears it out
    symptom: Symptom | None = None
    own: OwnError | None = None  # the figures of a replay
    shift: Shift | None = None  # the figures of a norm in a statistics dump, if it moved too far
    is_suspect: bool = False  # such a norm moved more than usual, but not too far
    declined: str | None = None  # why there is no replay


NO_EVIDENCE = Evidence()


class Excuse(NamedTuple):
    """Why an output differs, through no fault of its operator."""

    cause: str
    evidence: str


class Ruling(NamedTuple):
    step: Step
    check: Check
    evidence: Evidence = NO_EVIDENCE  # that it rests on
    excuse: Excuse | None = None
    rule: str = ""
    standing: Standing = Standing.CLEAR
    declined: str | None = None

    @property
    def basis(self) -> Basis | None:
        return self.evidence.basis

    @property
    def own(self) -> OwnError | None:
        return self.evidence.own

    @property
    def excused_as(self) -> str | None:
        return self.excuse.cause if self.excuse else None

    @property
    def gap(self) -> tuple[str, ...]:
        """The undumped operators that were judged together with this one."""
        return () if self.basis in ("model", "operator") else self.step.span
