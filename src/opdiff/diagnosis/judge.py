"""One pass along the dataflow, which puts each output to the rules and follows up their answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opdiff.core.graph import Port
from opdiff.core.optypes import Trait
from opdiff.core.result import REPLAYED
from opdiff.diagnosis.evidence import symptoms, tolerated
from opdiff.diagnosis.evidence.gathering import Gatherer
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.rules import ruling_on
from opdiff.diagnosis.ruling import CHOICES, MISPLACED, ROUNDING, Ruling
from opdiff.diagnosis.standing import Standing, Standings
from opdiff.diagnosis.steps import Step


class Judgement(NamedTuple):
    flow: Flow
    rulings: dict[Port | None, Ruling]  # on each dumped output
    others: list[Ruling]  # on what is no output's error: symptoms, and an input from nowhere
    standings: Standings


def judge(flow: Flow, steps: Sequence[Step], gatherer: Gatherer) -> Judgement:
    hearing = _Hearing(flow, gatherer)
    others = [ruling_on(step, evidence) for step, evidence in symptoms.shown_by(flow)]
    hearing.standings.mark([each.step.op.name for each in others], Standing.AFTER_FAULT)
    for step in steps:
        hearing.rule_on(step)
    if step_from_nowhere := hearing.first_unexplained_input():
        others.append(ruling_on(step_from_nowhere, tolerated.evidence_of(flow, step_from_nowhere)))
        hearing.standings.mark([step_from_nowhere.op.name], Standing.AFTER_FAULT)
    return Judgement(flow, hearing.rulings, others, hearing.standings)


class _Hearing:
    def __init__(self, flow: Flow, gatherer: Gatherer) -> None:
        self._flow, self._gatherer = flow, gatherer
        self.rulings: dict[Port | None, Ruling] = {}
        self.standings = Standings(flow)
        self._wrong: set[str] = set()
        self._misled: set[Port | None] = set()  # outputs of which one side holds another tensor
        self._filtered: Step | None = None  # the last step from whose inputs those were taken

    def rule_on(self, step: Step) -> None:
        if self._misled:
            step = self._without_misled_inputs(step)
        standing = self._standing_of(step)
        ruling = ruling_on(step, self._gatherer.evidence_of(step, standing), standing)
        if ruling.check == "wrong" and step.span:
            ruling = ruling._replace(step=self._gatherer.narrowed(step))
        self.rulings[step.port] = ruling
        if ruling.check == "wrong" or ruling.excuse or standing & Standing.AFTER_CHOICE:
            self._follow_up(ruling)

    def first_unexplained_input(self) -> Step | None:
        """The first diverging input that no dumped operator is known to have made."""
        flow = self._flow
        orphans = [x for x in flow.readings.values() if x.divergence and x.row.port is None]
        if not orphans:
            return None
        excused = flow.descendants(x.step.op.name for x in self.rulings.values() if x.excuse)
        for reading in sorted(orphans, key=lambda x: flow.position[x.op]):
            if reading.op not in excused and not self.standings[reading.op] & Standing.AFTER_FAULT:
                port = flow.port_for(reading.number)
                return Step(flow.graph.ops[reading.op], port, reading, (), Trait.INPUT)
        return None

    def _standing_of(self, step: Step) -> Standing:
        op, standings = step.op, self.standings
        standing = standings[op.name] & _ALONG_EDGES
        earlier = (self.rulings.get(each.row.port) for each in step.diverging_inputs)
        if not all(ruling and ruling.excused_as in ROUNDING for ruling in earlier):
            standing |= Standing.INHERITS
        if self._misled and not self._misled.isdisjoint(op.inputs):
            standing |= Standing.WRONG_REFERENCE
        if self._wrong:
            is_shared = any(standings[name] & Standing.IN_WRONG_GAP for name in step.span)
            if is_shared and op.name not in self._wrong:
                standing |= Standing.IN_WRONG_GAP
            if not self._wrong.isdisjoint(self._gatherer.differentiated(op)):
                standing |= Standing.WRONG_FORWARD
        return standing

    def _follow_up(self, ruling: Ruling) -> None:
        """Pass on what a ruling means for the operators after it."""
        name, mark = ruling.step.op.name, self.standings.mark
        if ruling.check == "wrong" and name not in self._wrong:
            self._wrong.add(name)
            mark([name, *ruling.gap], Standing.AFTER_FAULT)
            mark(ruling.gap, Standing.IN_WRONG_GAP)
            if ruling.step.is_module and not ruling.step.reading:  # it is in the next one's gap
                mark([name], Standing.IN_WRONG_GAP)
        elif ruling.excused_as in CHOICES:
            mark([name], Standing.AFTER_CHOICE)
        elif ruling.excused_as == "drift":
            mark([name], Standing.AFTER_DRIFT)
        elif ruling.excused_as in MISPLACED:
            self._misled.add(ruling.step.port)
        is_changed = self.standings[name] & Standing.AFTER_CHOICE and ruling.step.diverges
        if is_changed and not _is_vouched_for(ruling):
            mark([name], Standing.UNVOUCHED)

    def _without_misled_inputs(self, step: Step) -> Step:
        """The step without inputs whose error means nothing. An operator's outputs share them."""
        if not self._filtered or self._filtered.op is not step.op:
            kept = [x for x in step.inputs if x.row.port not in self._misled]
            self._filtered = step.with_inputs(kept)
        return step._replace(inputs=self._filtered.inputs, intake=self._filtered.intake)


_ALONG_EDGES = (
    Standing.AFTER_FAULT | Standing.AFTER_CHOICE | Standing.AFTER_DRIFT | Standing.UNVOUCHED
)


def _is_vouched_for(ruling: Ruling) -> bool:
    """Whether it is known to be right without the reference."""
    return ruling.basis in REPLAYED or (ruling.check == "sound" and ruling.excused_as in CHOICES)
