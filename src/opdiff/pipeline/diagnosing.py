"""The diagnosis, in order: the precision, each operator, the results, then causes and remedies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from opdiff.causes import findings, habits
from opdiff.causes.effects import ranked
from opdiff.causes.readings import with_two_readings
from opdiff.causes.witnesses import Witnesses
from opdiff.core.precision import TF32
from opdiff.core.result import Comparison, ToCheck
from opdiff.core.run import Run
from opdiff.diagnosis import summaries
from opdiff.diagnosis.evidence import history
from opdiff.diagnosis.evidence.gathering import Gatherer
from opdiff.diagnosis.evidence.habits import Adopted, adopted_habit
from opdiff.diagnosis.evidence.hidden import Hidden, hidden_precision
from opdiff.diagnosis.evidence.replaying import Replayer
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.inquiry import Inquiry
from opdiff.diagnosis.judge import Judgement, judge
from opdiff.diagnosis.outputs.harm import Outlook
from opdiff.diagnosis.outputs.losses import Losses
from opdiff.diagnosis.outputs.of_run import RunOutputs
from opdiff.diagnosis.standing import Standing
from opdiff.diagnosis.steps import walk
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.diagnosis.verdict import concluded, takes_model
from opdiff.engine.workers import Workers
from opdiff.formats import calls
from opdiff.metrics.jobs import Outcome
from opdiff.pairing.plan import Plan
from opdiff.remedies.advice import with_remedies
from opdiff.remedies.mending import Build, Mending
from opdiff.remedies.next_dump import with_next_dump, with_suspects_dump
from opdiff.remedies.quantised_advice import amended, not_skipped, skipping
from opdiff.remedies.to_check import Situation, to_check, with_dump_file
from opdiff.remedies.toolchains import toolchain_of
from opdiff.remedies.torch_advice import advised
from opdiff.replay.protocol import Recorded

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model


def diagnose(
    plan: Plan,
    outcomes: Sequence[Outcome],
    runs: tuple[Run, Run],
    settings: Settings,
    model: Model | None = None,
    workers: Workers = Workers(),  # noqa: B008
    build: Build = Build(),  # noqa: B008
    recorded: Recorded | None = None,
    is_selected: bool = False,
) -> Comparison:
    """With `is_selected`, the user chose some operators, and the answer is about those alone."""
    if runs[0].is_later and history.trains(plan.graph):
        plan = replace(plan, has_history=True)
    recordings = None
    if recorded:
        from opdiff.diagnosis.recorded import differences

        recordings = differences.Recordings.of(*runs)
    with np.errstate(all="ignore"):  # NaN and overflow are what we are looking into
        if recordings:
            plan = differences.with_differences(plan, outcomes, recordings, settings.tolerance == 0)
        judged = _judged(plan, outcomes, runs[1], settings, model, workers, recorded)
        inquiry = _explained(*judged, runs, settings, model, build)
    if recordings:
        culprits = differences.as_one(inquiry.culprits, plan, recordings)
        inquiry = inquiry._replace(culprits=culprits)
    result = concluded(inquiry, runs, settings, model is not None, is_selected)
    result = differences.with_setup(result, recordings) if recordings else result
    situation = Situation(not model and takes_model(runs[0]), is_selected)
    return result.changed(to_check=_to_check(result, inquiry, runs, situation, build))


def _to_check(
    result: Comparison, inquiry: Inquiry, runs: tuple[Run, Run], situation: Situation, build: Build
) -> tuple[ToCheck, ...]:
    """What would check the unchecked operators, with the file that makes the next dump."""
    groups, flow = to_check(result, situation), inquiry.flow
    if result.verdict == "inconclusive" and (doubt := summaries.doubt(inquiry.rulings.values())):
        return with_suspects_dump(groups, doubt.suspects, flow, runs)
    is_acl = groups and flow.graph.name and (build.toolchain or toolchain_of(flow.graph)) == "atc"
    return with_dump_file(groups, flow.graph) if is_acl else groups


def _judged(
    plan: Plan,
    outcomes: Sequence[Outcome],
    reference: Run,
    settings: Settings,
    model: Model | None,
    workers: Workers,
    recorded: Recorded | None,
) -> tuple[Judgement, Hidden | None, Adopted | None]:
    """The first question: is an operator wrong?"""
    flow = Flow(plan, outcomes, settings)
    steps = walk(flow)
    replayer_of = partial(Replayer, model=model, workers=workers, recorded=recorded)
    hidden = None if settings.precision else hidden_precision(steps, replayer_of(flow))
    if hidden:
        flow = Flow(hidden.added_to(plan), outcomes, settings)
        steps = walk(flow)
    if recorded:
        steps = [step.of_module(recorded.traits_of(step.op, step.port.slot)) for step in steps]
    replayer = replayer_of(flow)
    gatherer = Gatherer(steps, replayer, Witnesses(flow, reference).confirm)
    if adopted := None if recorded else adopted_habit(flow, steps, replayer.found):
        flow = Flow(adopted.added_to(flow.plan), outcomes, settings)
        steps, replayer = walk(flow), replayer_of(flow, habit=adopted.habit)
        gatherer = Gatherer(steps, replayer, Witnesses(flow, reference).confirm)
        if hidden and hidden.precision == TF32:
            hidden = None  # the constants explain why the products were that far off
    return judge(flow, steps, gatherer), hidden, adopted


def _explained(
    judgement: Judgement,
    hidden: Hidden | None,
    adopted: Adopted | None,
    runs: tuple[Run, Run],
    settings: Settings,
    model: Model | None,
    build: Build,
) -> Inquiry:
    """The second question, whether the results are right. Then why not, and what to do."""
    (flow, rulings, _, standings), (actual, reference) = judgement, runs
    culprits = [*with_two_readings(findings.faults(judgement, reference), flow, model)]
    outputs = RunOutputs(flow, reference, model, settings.output_kinds)
    outlook = Outlook(judgement, model, outputs)
    mending = Mending(flow, build, [each.finding for each in culprits])
    # A habit answers for the results that it reaches, in place of each operator that shows it.
    reached = adopted.reached if adopted else ()
    harms = [each for each in outlook.harms.values() if each.result.op not in reached]
    lossy = [each for each in outlook.lossy if each[0].op not in reached]
    spoiling, harmless = habits.of_constants(judgement, adopted, outlook.spoiled)
    culprits += findings.harmful(judgement, harms, reference, lambda: mending.confirmed)
    listed = ranked(culprits, flow, model, rulings.values())
    losses = Losses(flow, rulings, model, is_traced=bool(lossy))
    costly = losses.costliest(lossy) + spoiling
    culprits, listed = culprits + costly, listed + [each.finding for each in costly]
    standings.mark((x for each in listed for x in (each.op, *each.span)), Standing.AFTER_FAULT)

    skip = skipping(listed, losses.layers, mending, settings.output_kinds)
    blamed = amended(with_remedies(listed, flow.graph, mending), flow, skip)
    blamed = habits.with_sums_as_one(blamed, flow)
    excused = with_remedies(harmless + history.as_one(findings.excused(judgement)), flow.graph)
    if actual.framework == calls.FRAMEWORK:
        blamed, excused = advised(blamed, actual, mending), advised(excused, actual, mending)
    return Inquiry(
        flow=flow,
        hidden=hidden,
        rulings=rulings,
        standings=standings,
        culprits=with_next_dump(blamed, flow, runs),
        excused=not_skipped(excused, flow, skip),
        accused={each.row: each.finding.evidence for each in culprits} | outlook.spoiled,
        blind_spot=outlook.blind_spot,
        located=outputs.located,
        outputs=outputs.qualities,
        model_outputs=outputs.named,
        losses=tuple(each for each in losses.layers if each.op not in reached),
    )
