"""The diagnosis, in order: the precision, each operator, the results, then causes and remedies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from opdiff.causes import findings
from opdiff.causes.effects import ranked
from opdiff.causes.findings import Culprit
from opdiff.core.graph import Port
from opdiff.core.optypes import Trait
from opdiff.core.quality import LayerLoss, OutputQuality
from opdiff.core.result import Finding
from opdiff.core.run import Run
from opdiff.diagnosis.attribution import Attribution, Ruling
from opdiff.diagnosis.evidence.alone import births
from opdiff.diagnosis.evidence.overwritten import overwritten_inputs
from opdiff.diagnosis.evidence.replaying import Replayer
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.outputs.harm import Results
from opdiff.diagnosis.outputs.losses import Losses
from opdiff.diagnosis.outputs.of_run import measured_outputs
from opdiff.diagnosis.steps import Step, walk
from opdiff.diagnosis.tolerance.hidden import Hidden, hidden_precision
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.engine.workers import Workers
from opdiff.formats import calls
from opdiff.metrics.jobs import Outcome
from opdiff.pairing.plan import Plan
from opdiff.remedies.advice import with_remedies
from opdiff.remedies.mending import Build, Mending
from opdiff.remedies.next_dump import with_next_dump
from opdiff.remedies.quantised_advice import amended
from opdiff.remedies.torch_advice import advised
from opdiff.replay.protocol import Recorded

if TYPE_CHECKING:
    from opdiff.replay.model import Model


class Inquiry(NamedTuple):
    flow: Flow
    hidden: Hidden | None
    rulings: Mapping[Port | None, Ruling]
    culprits: Sequence[Finding]  # best first
    excused: Sequence[Finding]
    accused: Mapping[int, str]  # the rows that show a culprit or a spoiled result, with the reason
    after_culprit: set[str]  # operators
    after_choice: set[str]
    blind_spot: Ruling | None
    outputs: tuple[OutputQuality, ...]
    losses: tuple[LayerLoss, ...]


def inquire(
    plan: Plan,
    outcomes: Sequence[Outcome],
    runs: tuple[Run, Run],
    settings: Settings,
    model: Model | None,
    workers: Workers,
    build: Build,
    recorded: Recorded | None,
) -> Inquiry:
    flow, (actual, reference) = Flow(plan, outcomes, settings), runs
    steps = walk(flow)
    replayer = partial(Replayer, model=model, workers=workers, recorded=recorded)
    hidden = None if settings.precision else hidden_precision(steps, replayer(flow))
    if hidden:
        flow = Flow(plan, outcomes, hidden.added_to(settings))
        steps = walk(flow)
    if recorded:
        steps = [x._replace(traits=x.traits | recorded.traits_of(x.op, x.port.slot)) for x in steps]

    culprits = [*_overwritten(flow), *_stated(flow), *(births(flow) if plan.is_alone else ())]
    attribution = Attribution(flow, replayer(flow).own_errors(steps), recorded)
    attribution.rule_on(steps, [each.finding.op for each in culprits])
    rulings, readers = attribution.rulings, {each.finding.op for each in culprits}
    # An overwritten input explains its reader's error, unless replay shows more.
    standing = [x for x in rulings.values() if x.own or x.step.op.name not in readers]
    culprits += findings.faults(flow, [*standing, *_foreign_input(attribution)], reference)

    outputs = measured_outputs(flow, model, settings.output_kinds)
    outlook = Results(attribution, model, outputs).outlook()
    mending = Mending(flow, build, [each.finding for each in culprits])
    culprits += findings.harmful(flow, outlook.harms, reference, mending, rulings.values())
    listed = ranked(culprits, flow, model, rulings.values())
    losses = Losses(flow, rulings, model, is_traced=bool(outlook.lossy))
    costly = losses.costliest(outlook.lossy)
    culprits, listed = culprits + costly, listed + [each.finding for each in costly]
    after_culprit = flow.descendants(x for each, _, _ in culprits for x in (each.op, *each.span))
    blamed = amended(with_remedies(listed, flow.graph, mending), flow)
    excused = with_remedies(findings.excused(flow, rulings.values(), after_culprit), flow.graph)
    if actual.framework == calls.FRAMEWORK:
        blamed, excused = advised(blamed, actual), advised(excused, actual)
    return Inquiry(
        flow=flow,
        hidden=hidden,
        rulings=rulings,
        culprits=with_next_dump(blamed, flow, runs),
        excused=excused,
        accused={each.row: each.finding.evidence for each in culprits} | outlook.spoiled,
        after_culprit=after_culprit,
        after_choice=attribution.after_choice,
        blind_spot=outlook.blind_spot,
        outputs=tuple(each.quality for each in outputs.values() if each.quality),
        losses=tuple(losses.layers),
    )


def _overwritten(flow: Flow) -> list[Culprit]:
    found = []
    for number, evidence, change in overwritten_inputs(flow):
        op, error = flow.rows[number].op, Levels.of(change).error
        finding = findings.finding(flow, number, op, "overwritten", evidence, error)
        found.append(Culprit(finding, number))
    return found


def _stated(flow: Flow) -> list[Culprit]:
    return [
        Culprit(findings.finding(flow, row, flow.rows[row].op, cause, evidence), row)
        for row, cause, evidence in flow.plan.differences
    ]


def _foreign_input(attribution: Attribution) -> list[Ruling]:
    """The first diverging input that no dumped operator is known to have made."""
    flow = attribution.flow
    orphans = [x for x in flow.readings.values() if x.divergence and x.row.port is None]
    if not orphans:
        return []
    reached = flow.descendants(x.step.op.name for x in attribution.rulings.values() if x.excuse)
    orphans = [x for x in orphans if x.op not in reached and x.op not in attribution.after_fault]
    found = []
    for reading in sorted(orphans, key=lambda x: flow.position[x.op])[:1]:
        op, port = flow.graph.ops[reading.op], flow.port_for_input(reading)
        found.append(Ruling(Step(op, port, reading, (), Trait.INPUT), "wrong", "tolerance"))
        flow.spread([op.name], attribution.after_fault)
    return found
