"""Rulings to findings: each culprit with its cause, and each difference that is no fault."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Finding, Remedy
from opdiff.core.run import Run
from opdiff.diagnosis.attribution import Ruling
from opdiff.diagnosis.evidence.replaying import is_mostly_own
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.outputs.harm import Harm, does_harm
from opdiff.diagnosis.tolerance.levels import bounded
from opdiff.remedies.mending import PRECISION_CAUSES, Mending

_NAMED = 20  # culprits whose cause is searched for; a run with more has one fault in common


class Culprit(NamedTuple):
    finding: Finding
    row: int  # that shows it
    ruling: Ruling | None = None


def faults(flow: Flow, rulings: Iterable[Ruling], reference: Run) -> list[Culprit]:
    """One for each wrong operator, for its most wrong output."""
    worst: dict[str, Ruling] = {}
    for ruling in (each for each in rulings if each.check == "wrong"):
        name = ruling.step.op.name
        worst[name] = max(worst.get(name, ruling), ruling, key=added_error)
    if not worst:
        return []
    from opdiff.causes.naming import name_cause  # a healthy run never loads the causes

    found: list[Culprit] = []
    pooled: set[str] = set()
    for name, ruling in worst.items():
        if name in pooled:
            continue
        cause, evidence = name_cause(flow, ruling, reference, search=len(found) < _NAMED)
        if cause in ("biased_rounding", "offset", "scale") and _leans_alike(ruling, ruling):
            peers = [x for x in worst.values() if _leans_alike(x, ruling)]
            pooled.update(x.step.op.name for x in peers)
            evidence = sentences(evidence, _drift(peers))
        found.append(_culprit(flow, ruling, cause, evidence, added_error(ruling)))
    return found


def _leans_alike(ruling: Ruling, first: Ruling) -> bool:
    """Operators of one type that all round one way are one finding."""
    ours, theirs = ruling.own, first.own
    if not (ours and theirs and ruling.step.op.type == first.step.op.type):
        return False
    is_slight = ours.error <= thresholds.FLOORS * ours.step
    return is_slight and np.dot(ours.weight.leaning, theirs.weight.leaning) > 0


def _drift(peers: Sequence[Ruling]) -> str:
    if len(peers) < 2:
        return ""
    names, kind = [x.step.op.name for x in peers], peers[0].step.op.type
    drift = sum(map(added_error, peers))
    return Message("finding.pooled", count=len(peers), type=kind, names=names, drift=drift)


def harmful(
    flow: Flow,
    harms: Sequence[Harm],
    reference: Run,
    mending: Mending | None = None,
    rulings: Iterable[Ruling] = (),
) -> list[Culprit]:
    if not harms:
        return []
    from opdiff.causes.naming import name_harm

    found = []
    for harm in harms:
        steepest, rounder = harm.steepest, harm.rounder
        cause, evidence = name_harm(flow, steepest, reference)
        if mending and cause in PRECISION_CAUSES and mending.confirmed:
            rounder = _confirmed_rounder(flow, harm, set(mending.confirmed), rulings)
        if rounder is not harm.rounder:
            cause, evidence = name_harm(flow, steepest := rounder, reference)
        spoiled = Message("finding.spoiled", result=harm.result.op, reason=harm.reason)
        error = steepest.step.levels.error
        found.append(_culprit(flow, rounder, cause, sentences(evidence, spoiled), error))
    return list({each.finding.op: each for each in found}.values())


def _confirmed_rounder(
    flow: Flow, harm: Harm, needed: set[str], rulings: Iterable[Ruling]
) -> Ruling:
    """Of the operators that must stay wide: the suspected one, or the one that adds the most."""
    before = flow.ancestors([harm.result.op])
    ops = (x for x in rulings if x.step.op.name in before and x.step.reading)
    listed = [x for x in ops if not needed.isdisjoint(x.step.op.original_names)]
    if any(x.step.op.name == harm.rounder.step.op.name for x in listed):
        return harm.rounder
    harming = (x for x in listed if does_harm(x, harm.result))
    return max(harming, key=added_error, default=harm.rounder)


def excused(flow: Flow, rulings: Iterable[Ruling], harmed: set[str]) -> list[Finding]:
    """Conversions and the like only pass an excused difference on, so they are not listed."""
    found: dict[str, Finding] = {}
    for step, excuse in ((x.step, x.excuse) for x in rulings if x.excuse):
        is_passed_on = step.has_diverging_input or step.op.originals == () or step.op.name in harmed
        if excuse.cause != "amplified" or not is_passed_on:
            found[step.op.name] = finding(flow, flow.witness[step.port], step.op.name, *excuse)
    return list(found.values())


def added_error(ruling: Ruling) -> float:
    """What the operator added to the whole tensor. A sample's figure is never used for it."""
    step, own = ruling.step, ruling.own
    is_measured = own and own.weight.is_wrong and not own.broken_rule
    if own and is_measured and (own.share == 1 or not is_mostly_own(step)):
        return own.error
    total = step.levels.error
    return math.sqrt(max(total**2 - step.inherited.error**2, 0)) or total


def finding(
    flow: Flow, number: int, name: str, cause: str, evidence: str, error: float | None = None
) -> Finding:
    op, row = flow.graph.ops[name], flow.rows[number]
    return Finding(
        op=name,
        op_type=op.type,
        originals=tuple(dict.fromkeys(op.original_names)),
        tensor=row.name,
        cause=cause,
        title=Message(f"cause.{cause}"),
        evidence=evidence,
        remedy=Remedy(""),
        error=bounded(error),
        effect=None,
    )


def _culprit(flow: Flow, ruling: Ruling, cause: str, evidence: str, error: float) -> Culprit:
    step, number = ruling.step, flow.witness[ruling.step.port]
    if span := ruling.gap:
        evidence = sentences(evidence, Message("finding.span", names=span))
    found = finding(flow, number, step.op.name, cause, evidence, error)
    return Culprit(replace(found, replayed=ruling.own is not None, span=span), number, ruling)
