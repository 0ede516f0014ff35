"""Rulings to findings: each culprit with its cause, and each difference that is no fault."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from opdiff.causes.habits import NARROW_SUMS
from opdiff.causes.witnesses import lean_alike
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Finding
from opdiff.core.run import Run
from opdiff.diagnosis.culprits import PRECISION_CAUSES, Culprit, added_error, finding_of
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.judge import Judgement
from opdiff.diagnosis.outputs.harm import Harm
from opdiff.diagnosis.outputs.suspects import does_harm, is_rounding
from opdiff.diagnosis.ruling import Ruling
from opdiff.diagnosis.standing import Standing

_FRUITLESS = 2  # culprits of one type with no reason found, after which costly questions stop
_NAMED = 20  # culprits whose cause is searched for; a run with more has one fault in common


def faults(judgement: Judgement, reference: Run) -> list[Culprit]:
    """A culprit for each symptom, then one for each wrong operator."""
    flow, shown, others = judgement.flow, [], []
    for ruling in judgement.others:
        if symptom := ruling.evidence.symptom:
            shown.append(
                Culprit(finding_of(flow, ruling, *symptom), flow.witness[ruling.step.port])
            )
        else:
            others.append(ruling)
    # An overwritten input explains its reader's error, unless replay shows more.
    explained = {each.finding.op for each in shown}
    rulings = (x for x in judgement.rulings.values() if x.own or x.step.op.name not in explained)
    return shown + _wrong_operators(flow, [*rulings, *others], reference)


def _wrong_operators(flow: Flow, rulings: Iterable[Ruling], reference: Run) -> list[Culprit]:
    """One culprit for each, with the cause of its most wrong output."""
    worst: dict[str, Ruling] = {}
    for ruling in (each for each in rulings if each.check == "wrong"):
        name = ruling.step.op.name
        worst[name] = max(worst.get(name, ruling), ruling, key=added_error)
    if not worst:
        return []
    from opdiff.causes.asking import SYMPTOMS  # a healthy run never loads the causes
    from opdiff.causes.naming import name_cause

    found: list[Culprit] = []
    pooled: set[str] = set()
    with_sums = 0
    fruitless: Counter[str] = Counter()  # by type
    for name, ruling in worst.items():
        if name in pooled:
            continue
        # Operators that share the device's narrow sums are one culprit, and use up no search.
        if with_sums and (shared := _narrow_sums(flow, ruling)):
            found.append(_culprit(flow, ruling, NARROW_SUMS, shared, added_error(ruling)))
            with_sums += 1
            continue
        is_searched = len(found) - with_sums < _NAMED
        is_brief = fruitless[ruling.step.op.type] >= _FRUITLESS
        cause, evidence, _, node, *_ = name_cause(
            flow, ruling.step, ruling.evidence, reference, is_searched, is_brief
        )
        fruitless[ruling.step.op.type] += cause in (*SYMPTOMS, "unknown")
        with_sums += cause == NARROW_SUMS
        if cause in ("biased_rounding", "offset", "scale") and _leans_alike(ruling, ruling):
            peers = [x for x in worst.values() if _leans_alike(x, ruling)]
            pooled.update(x.step.op.name for x in peers)
            evidence = sentences(evidence, _drift(peers))
        found.append(_culprit(flow, ruling, cause, evidence, added_error(ruling), node))
    return found


def _narrow_sums(flow: Flow, ruling: Ruling) -> str | None:
    """The evidence that 16-bit sums explain the operator's error, if they do."""
    from opdiff.replay.variants.search import matches

    own, view = ruling.own, flow.rows[flow.witness[ruling.step.port]].actual
    if not (own and view):
        return None
    fit = next(matches(own.replay, view, own.arithmetic, own.weight.worst, only_sums=True), None)
    return fit and Message("habit.sums_fit", change=fit.change, error=fit.left)


def _leans_alike(ruling: Ruling, first: Ruling) -> bool:
    """Whether both are of one type, and round the same way. Such operators are one finding."""
    ours, theirs = ruling.own, first.own
    is_alike = ruling.step.op.type == first.step.op.type
    return bool(is_alike and ours and theirs and lean_alike(ours, theirs))


def _drift(peers: Sequence[Ruling]) -> str:
    if len(peers) < 2:
        return ""
    names, kind = [x.step.op.name for x in peers], peers[0].step.op.type
    drift = sum(map(added_error, peers))
    return Message("finding.pooled", count=len(peers), type=kind, names=names, drift=drift)


def harmful(
    judgement: Judgement,
    harms: Collection[Harm],
    reference: Run,
    must_stay_wide: Callable[[], Sequence[str] | None],
) -> list[Culprit]:
    """The sound operators whose precision spoils a result."""
    if not harms:
        return []
    from opdiff.causes.naming import name_harm

    flow, found = judgement.flow, []
    for harm in harms:
        steepest, rounder = harm.steepest, harm.rounder
        if harm.ties:
            cause, evidence = "level_scores", harm.ties
        else:
            cause, evidence = name_harm(flow, steepest, reference)
        if cause in PRECISION_CAUSES and not harm.ties and (nodes := must_stay_wide()):
            rounder = _confirmed_rounder(flow, harm, set(nodes), judgement.rulings.values())
        if rounder is not harm.rounder:
            cause, evidence = name_harm(flow, steepest := rounder, reference)
        if cause == "cancellation" and not is_rounding(flow, steepest):
            reason = Message("finding.not_rounding", op=steepest.step.op.name)
            cause, evidence = "unknown", reason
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


def excused(judgement: Judgement) -> list[Finding]:
    """The differences that are no fault, less those that an operator only passes on."""
    found: dict[str, Finding] = {}
    for ruling in judgement.rulings.values():
        if excuse := ruling.excuse:
            step, op = ruling.step, ruling.step.op
            is_harmed = judgement.standings[op.name] & Standing.AFTER_FAULT
            is_passed_on = step.has_diverging_input or op.originals == () or is_harmed
            if excuse.cause != "amplified" or not is_passed_on:
                found[op.name] = finding_of(judgement.flow, ruling, *excuse)
    return list(found.values())


def _culprit(
    flow: Flow, ruling: Ruling, cause: str, evidence: str, error: float, node: str | None = None
) -> Culprit:
    """In a gap, the culprit is the operator whose `node` a test singled out, or else the gap."""
    ops = (ruling.step.op, *map(flow.graph.ops.__getitem__, ruling.gap))
    singled_out = next((op for op in ops if node in op.original_names), None)
    if span := () if singled_out else ruling.gap:
        evidence = sentences(evidence, Message("finding.span", names=span))
    found = finding_of(flow, ruling, cause, evidence, error, singled_out)
    found = replace(found, replayed=ruling.own is not None, span=span)
    return Culprit(found, flow.witness[ruling.step.port], ruling)
