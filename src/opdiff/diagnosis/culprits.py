"""A ruling as users see it: a finding, with the error that its operator added."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from opdiff.core.graph import Op
from opdiff.core.messages import Message
from opdiff.core.result import Finding, Remedy
from opdiff.diagnosis.evidence.replaying import is_mostly_own
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.ruling import Ruling
from opdiff.diagnosis.tolerance.levels import bounded

PRECISION_CAUSES = (
    "overflow",
    "hidden_overflow",
    "underflow",
    "cancellation",
    "level_scores",
    "constant",
)


class Culprit(NamedTuple):
    finding: Finding
    row: int  # that shows it
    ruling: Ruling | None = None

    def with_cause(self, cause: str, evidence: str) -> Culprit:
        title = Message(f"cause.{cause}")
        return self._replace(
            finding=replace(self.finding, cause=cause, title=title, evidence=evidence)
        )


def added_error(ruling: Ruling) -> float:
    """What the operator added to the whole tensor. A sample's figure is never used for it."""
    step, own = ruling.step, ruling.own
    is_measured = own and own.weight.is_wrong and not own.broken_rule
    if own and is_measured and (own.share == 1 or not is_mostly_own(step)):
        return own.error
    total = step.levels.error
    return math.sqrt(max(total**2 - step.inherited.error**2, 0)) or total


def finding_of(
    flow: Flow,
    ruling: Ruling,
    cause: str,
    evidence: str,
    error: float | None = None,
    op: Op | None = None,
) -> Finding:
    """The finding, with no remedy yet. `op` is the one to blame, if it is not the ruling's."""
    op = op or ruling.step.op
    return Finding(
        op=op.name,
        op_type=op.type,
        originals=tuple(dict.fromkeys(op.original_names)),
        tensor=flow.rows[flow.witness[ruling.step.port]].name,
        cause=cause,
        title=Message(f"cause.{cause}"),
        evidence=evidence,
        remedy=Remedy(""),
        error=bounded(error),
        effect=None,
        rule=ruling.rule,
    )
