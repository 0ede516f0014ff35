"""The run's verdict, and how sure it is."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

from opdiff.core import thresholds
from opdiff.core.codes import coding_of
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait, traits
from opdiff.core.result import (
    REPLAYED,
    Basis,
    Certainty,
    Comparison,
    Coverage,
    OpResult,
    TensorResult,
    Verdict,
)
from opdiff.core.run import Run
from opdiff.core.table import Table, field_of
from opdiff.core.tensor import Tensor
from opdiff.diagnosis import gaps, summaries
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.inquiry import Inquiry
from opdiff.diagnosis.listing import coverage_of, op_results, tensor_results
from opdiff.diagnosis.outputs.locating import Located
from opdiff.diagnosis.ruling import CHOICES
from opdiff.diagnosis.standing import Standing
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import capped
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.formats import calls
from opdiff.metrics.summarised import summary_of


def concluded(
    inquiry: Inquiry, runs: tuple[Run, Run], settings: Settings, has_model: bool, is_selected: bool
) -> Comparison:
    actual, reference, plan = *runs, inquiry.flow.plan
    tensors = tensor_results(inquiry)
    ops, coverage = op_results(inquiry, tensors, actual), coverage_of(inquiry.flow, tensors)
    certainty = _certainty(inquiry, ops, reference)

    damage = gaps.damage_before(inquiry.culprits, tensors)

    can_use_model = not has_model and takes_model(actual)
    give_model = Message("verdict.give_model") if can_use_model else ""

    verdict: Verdict
    if summary := _divergence(inquiry, tensors, damage, give_model):
        verdict = "diverge"
    elif summary := _obstacle(inquiry, tensors, coverage, runs, settings, give_model):
        verdict = "inconclusive"
    elif inquiry.located.lacking and not is_selected:
        verdict, summary = "inconclusive", _lacking_outputs(inquiry.located)
    else:
        verdict, summary = "agree", _agreement(inquiry, certainty, reference, is_selected)
    notes = [*plan.notes, *_notes(inquiry, certainty, reference, has_model)]
    if verdict != "agree" and "summary" in certainty.checked:  # an agreement says so itself
        notes.insert(0, Message("unchecked.estimates"))
    return Comparison(
        verdict=verdict,
        summary=summary,
        culprits=tuple(map(gaps.with_copy_first, inquiry.culprits, damage)),
        excused=tuple(inquiry.excused),
        notes=tuple(dict.fromkeys(notes)),
        coverage=coverage,
        actual=actual.path,
        reference=reference.path,
        graph=plan.graph.path or None,
        ops=cast(Any, ops),  # which reads as a tuple
        tensors=cast(Any, tensors),
        certainty=certainty,
        removed=plan.removed,
        outputs=inquiry.outputs,
        losses=inquiry.losses,
        model_outputs=inquiry.model_outputs,
    )


def takes_model(actual: Run) -> bool:
    """Whether --model can serve this run. It replays no statistics, and no PyTorch calls."""
    first = actual.ops[0] if actual.ops else None
    tensors = (*first.inputs.values(), *first.outputs.values()) if first else ()
    has_statistics = any(isinstance(x, Tensor) and x.summary for x in tensors)
    return not (has_statistics or (first and first.call) or actual.framework == calls.FRAMEWORK)


def _certainty(inquiry: Inquiry, ops: Table[OpResult], reference: Run) -> Certainty:
    flow = inquiry.flow
    idle = {op.name for op in flow.graph.order if not flow.computes(op)}
    checks = Counter(
        (a, b) for name, a, b in ops.values("name", "check", "basis") if name not in idle
    )
    checked: Counter[Basis] = Counter()
    for (check, basis), count in checks.items():
        if check != "unchecked":
            checked[basis or "tolerance"] += count
    rulings = [x for x in inquiry.rulings.values() if x.step.op.name not in idle]
    # Moving data is exact, and would make the typical operator look better checked than it is.
    sizes = sorted(
        size
        for x in rulings
        if (size := x.evidence.smallest_fault)
        and size < math.inf
        and not x.step.traits & Trait.MOVES
    )
    return Certainty(
        checked=dict(checked),
        unchecked=sum(count for (check, _), count in checks.items() if check == "unchecked"),
        sampled=len({x.step.op.name for x in rulings if x.own and x.own.share < 1}),
        smallest_fault=sizes[len(sizes) // 2] if sizes else None,
        smallest_fault_anywhere=sizes[-1] if sizes else None,
        unseen=tuple(flow.unseen(reference)),
    )


def _divergence(
    inquiry: Inquiry,
    tensors: Table[TensorResult],
    damage: Sequence[TensorResult | None],
    give_model: str,
) -> str | None:
    if inquiry.culprits:
        first, more = inquiry.culprits[0], len(inquiry.culprits) - 1
        others = Message("verdict.further", count=more) if more else ""
        if damage[0]:
            advice = Message("gaps.copy_again", op=damage[0].op)
            return sentences(Message("gaps.headline", op=first.op), advice, others)
        if first.span:
            return sentences(Message("gaps.diverges", op=first.op, title=first.title), others)
        return sentences(Message("verdict.diverges", op=first.op, title=first.title), others)
    if inquiry.accused:  # a spoiled result, for which no operator is to blame
        number, reason = next(iter(inquiry.accused.items()))
        stray_result = Message("verdict.stray", tensor=tensors[number].name, reason=reason)
        return sentences(stray_result, give_model)
    stray = next(tensors.where("status", "diverges"), None)
    return Message("verdict.stray", tensor=stray.name, reason=stray.reason) if stray else None


def _obstacle(
    inquiry: Inquiry,
    tensors: Table[TensorResult],
    coverage: Coverage,
    runs: tuple[Run, Run],
    settings: Settings,
    give_model: str,
) -> str | None:
    """Why a run in which nothing diverges still cannot be said to agree."""
    flow, reference = inquiry.flow, runs[1]
    look_closer = sentences(Message("verdict.dump_all"), give_model)
    if tensor := next(tensors.where("skip", "damaged", "shape_mismatch"), None):
        if (
            tensor.skip == "shape_mismatch"
            and traits(flow.graph.ops[tensor.op].type) & Trait.CHOOSES
        ):
            blind = Message("verdict.blind", op=tensor.op, reason=Message("verdict.other_count"))
            return sentences(blind, look_closer)
        unreadable = Message("verdict.unreadable", tensor=tensor.name, reason=tensor.reason)
        return sentences(unreadable, _further_damage(tensors, tensor))
    if flow.plan.is_alone:
        return sentences(Message("verdict.alone"), give_model)
    if not coverage.compared:
        ours = [name for name in flow.ports if name not in flow.plan.constants]
        return Message(
            "verdict.unpaired", ours=ours[:6], theirs=[x.name for x in reference.ops[:6]]
        )
    if reason := _uncompared_output(inquiry, tensors) or _unjudged_nan(flow):
        return reason
    if flow.plan.doubts:
        return flow.plan.doubts[0]
    if absent := flow.plan.absent:
        return Message("verdict.absent", names=absent)
    if (hiding := inquiry.blind_spot) and hiding.excuse:
        blind = Message("verdict.blind", op=hiding.step.op.name, reason=hiding.excuse.evidence)
        return sentences(blind, look_closer)
    if coverage.share < settings.min_coverage:
        counts = coverage.compared, coverage.activations
        return Message(
            "verdict.coverage", some=counts[0], all=counts[1], least=settings.min_coverage
        )
    if inquiry.hidden and inquiry.hidden.doubted:
        op, precision = inquiry.hidden.doubted, inquiry.hidden.precision
        return sentences(
            Message("verdict.doubted_precision", op=op, precision=precision), give_model
        )
    other_bits = summaries.first_other_bits(flow)
    if shared_nan := summaries.shared_nan(flow):
        return sentences(other_bits, shared_nan)
    if doubt := summaries.doubt(inquiry.rulings.values()):
        return sentences(other_bits, doubt.words)
    return other_bits and sentences(other_bits, Message("summaries.only_bits"))


def _further_damage(tensors: Table[TensorResult], named: TensorResult) -> str:
    names = [*dict.fromkeys(x.op for x in tensors.where("skip", "damaged") if x.op != named.op)]
    return Message("unchecked.more_damaged", count=len(names), names=names) if names else ""


def _uncompared_output(inquiry: Inquiry, tensors: Table[TensorResult]) -> str | None:
    flow, outputs = inquiry.flow, set(inquiry.flow.plan.outputs)
    rows = [(flow.rows[n], n) for n, x in enumerate(field_of(flow.rows, "port")) if x in outputs]
    skips, reasons = tensors.columns["skip"], tensors.columns["reason"]
    settled = {row.port for row, number in rows if not skips[number]}
    for row, number in rows:
        assert row.port
        is_folded = row.port.op in flow.plan.constants and not row.reference
        is_changed = inquiry.standings[row.port.op] & Standing.AFTER_CHOICE
        is_chosen = is_changed and skips[number] == "internal" and row.reference
        if row.port not in settled and not (is_folded or is_chosen):
            return Message("verdict.output_not_compared", output=row.port, reason=reasons[number])
    return None


def _lacking_outputs(located: Located) -> str:
    names = located.lacking
    said = Message(
        "verdict.lacks_last" if located.is_guess else "verdict.lacks_outputs", names=names
    )
    return sentences(said, Message("verdict.dump_outputs"))


def _unjudged_nan(flow: Flow) -> str | None:
    """A sentence on the first tensor that holds NaN and has no reference.

    No reference is needed to see that NaN is bad news.
    """
    lacking = {n for n, skip in enumerate(field_of(flow.rows, "skip")) if skip == "no_reference"}
    for row in map(flow.rows.__getitem__, filter(lacking.__contains__, flow.witness.values())):
        view = row.actual
        if view and view.tensor.dtype.kind == "float" and math.isnan(summary_of(view).max or 0):
            return Message("verdict.nan_without_reference", output=row.port)
    return None


def _agreement(inquiry: Inquiry, certainty: Certainty, reference: Run, is_selected: bool) -> str:
    flow, plan = inquiry.flow, inquiry.flow.plan
    is_part = is_selected or plan.is_cut
    has_outputs = bool(plan.outputs and inquiry.located.readings) and not plan.edges_guessed
    is_whole = has_outputs and not (is_part or certainty.unseen)
    replayed = sum(certainty.checked.get(basis, 0) for basis in REPLAYED)
    weak = sum(certainty.checked.values()) - replayed
    headline = Message("verdict.model_agrees" if is_whole else "verdict.tensors_agree")
    parts: list[str] = [Message("verdict.part_agrees") if is_part else headline]
    if choices := [each.op for each in inquiry.excused if each.cause in CHOICES]:
        parts.append(Message("verdict.choices", names=choices))
    if certainty.unseen and not is_selected:
        parts.append(Message("verdict.unseen", count=len(certainty.unseen), names=certainty.unseen))
    parts.append(
        Message("verdict.evidence", replayed=replayed, weak=weak, unchecked=certainty.unchecked)
    )
    if certainty.sampled:
        parts.append(Message("verdict.on_samples", count=certainty.sampled))
    if certainty.smallest_fault:
        typical, anywhere = certainty.smallest_fault, certainty.smallest_fault_anywhere
        parts.append(Message("verdict.smallest_fault", typical=typical, anywhere=anywhere))
        if certainty.unchecked:
            parts.append(Message("unchecked.any_size", count=certainty.unchecked))
    if in_gaps := certainty.checked.get("span"):
        parts.append(Message("verdict.in_gaps", count=in_gaps))
    parts.append(summaries.reach(flow) or "")
    if is_whole and replayed and not (weak or certainty.unchecked):
        is_fed = reference.inputs_from_device
        parts.append(Message("verdict.look_around") if is_fed else Message("verdict.look_after"))
    return sentences(*parts)


def _notes(inquiry: Inquiry, certainty: Certainty, reference: Run, has_model: bool) -> list[str]:
    notes = _fitted_scales(inquiry.flow)
    if inquiry.culprits and (other_bits := summaries.first_other_bits(inquiry.flow)):
        notes.append(other_bits)
    if inquiry.hidden:
        notes.append(Message("verdict.hidden_precision", precision=inquiry.hidden.precision))
    if reference.inputs_from_device:
        notes.append(Message("verdict.inputs_from_device"))
    is_used = inquiry.blind_spot or not certainty.checked.keys().isdisjoint(("model", "span"))
    if has_model and not is_used:
        notes.append(Message("verdict.model_unused"))
    if hidden := _likeliest_second_fault(inquiry):
        before, after = capped(hidden.inherited.error), capped(hidden.levels.error)
        notes.append(
            Message("unchecked.second_fault", op=hidden.op.name, before=before, after=after)
        )
    if certainty.sampled and inquiry.culprits:
        notes.append(Message("verdict.sampled", count=certainty.sampled))
    return notes


def _likeliest_second_fault(inquiry: Inquiry) -> Step | None:
    """The first operator that a culprit's error hides, and that makes much more of it."""
    rulings = inquiry.rulings.values() if inquiry.culprits else ()
    hidden = (x.step for x in rulings if x.rule == "hidden_by_fault")
    growth = thresholds.GRADUAL_GROWTH
    grown = (x for x in hidden if x.diverges and x.levels.error > growth * x.inherited.error)
    return next(grown, None)


def _fitted_scales(flow: Flow) -> list[str]:
    shown = (flow.rows[flow.witness[x]].actual for x in flow.plan.coded if x in flow.witness)
    count = sum(x is not None and x.provenance == "fitted" for x in set(map(coding_of, shown)))
    return [Message("quantisation.fitted", count=count)] if count else []
