"""A habit of the device is one finding, however many operators show it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opdiff.core.messages import Message, sentences
from opdiff.core.result import Finding
from opdiff.diagnosis.culprits import Culprit, finding_of
from opdiff.diagnosis.evidence.habits import Adopted
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.judge import Judgement

NARROW_SUMS = "accumulator"


def of_constants(
    judgement: Judgement, adopted: Adopted | None, spoiled: Mapping[int, str]
) -> tuple[list[Culprit], list[Finding]]:
    """How constants are stored: a culprit if it reaches a spoiled result, or else an excuse."""
    if not adopted:
        return [], []
    flow, port = judgement.flow, adopted.cleared[0].port
    finding = finding_of(flow, judgement.rulings[port], "narrow_constants", _evidence(adopted))
    finding = replace(finding, replayed=True)
    for number, reason in spoiled.items():
        if (result := flow.readings[number].op) in adopted.reached:
            harm = Message("finding.spoiled", result=result, reason=reason)
            finding = replace(finding, evidence=sentences(finding.evidence, harm))
            return [Culprit(finding, flow.witness[port])], []
    return [], [finding]


def _evidence(adopted: Adopted) -> str:
    constants, weights = adopted.habit
    names = list(dict.fromkeys(step.op.name for step in adopted.cleared))
    return sentences(
        Message(f"habit.int8_by_{weights}") if weights else "",
        Message("habit.floats", precision=constants.name) if constants else "",
        Message("habit.clears", count=len(names), names=names),
    )


def with_sums_as_one(culprits: Sequence[Finding], flow: Flow) -> list[Finding]:
    """The culprits, in which the earliest operator with 16-bit sums stands for all of them."""
    sums = [each for each in culprits if each.cause == NARROW_SUMS]
    if not sums[1:]:
        return list(culprits)
    names = sorted((each.op for each in sums), key=flow.position.__getitem__)
    first = next(each for each in sums if each.op == names[0])
    evidence = sentences(first.evidence, Message("habit.sums", count=len(names), names=names))
    one = replace(first, evidence=evidence, remedy=sums[0].remedy)
    return [one if x is sums[0] else x for x in culprits if x is sums[0] or x.cause != NARROW_SUMS]
