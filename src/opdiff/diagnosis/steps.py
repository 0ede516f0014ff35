"""Each dumped output beside what went into it, in execution order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opdiff.core.compact import make
from opdiff.core.graph import Op, Port
from opdiff.core.optypes import Trait, traits, traits_of_any
from opdiff.diagnosis.flow import WIDE, Flow, Reading
from opdiff.diagnosis.levels import NO_ERROR, Levels

_Intake = tuple[Sequence[Reading], Sequence[Reading], Levels, float]  # a Step's last fields


class Step(NamedTuple):
    op: Op
    port: Port
    reading: Reading | None  # None without a reference
    span: tuple[str, ...]  # the unmeasured operators between `inputs` and `op`
    traits: Trait  # of the operator, the nodes fused into it, and its span
    # These are found once, as an operator may have thousands of inputs and as many outputs.
    inputs: Sequence[Reading] = ()
    diverging_inputs: Sequence[Reading] = ()
    inherited: Levels = NO_ERROR
    absolute_error: float = 0.0  # the sum of the float inputs'

    @property
    def levels(self) -> Levels:
        return self.reading.levels if self.reading else NO_ERROR

    @property
    def diverges(self) -> bool:
        return bool(self.reading and self.reading.divergence)

    @property
    def has_diverging_input(self) -> bool:
        return bool(self.diverging_inputs)

    def with_inputs(self, inputs: Sequence[Reading]) -> Step:
        return Step(self.op, self.port, self.reading, self.span, self.traits, *_intake(inputs))


def walk(flow: Flow) -> list[Step]:
    steps = []
    earlier: list[Reading] = []  # the worst so far
    has_summaries = any(each.stats.summarised for each in flow.readings.values())
    wide: dict[int, _Intake] = {}  # by identity, which the readers of one wide gap share
    for op in flow.graph.order:
        if op.name not in flow.ports:
            continue
        inputs, span = flow.upstream(op)
        # A summary's error is only a sample of the tensor's, and can be small by chance.
        is_sampled = has_summaries and any(each.stats.summarised for each in inputs)
        if is_sampled or flow.has_unknown_inputs(op):
            inputs = (*inputs, *earlier)
        intake, kind = wide.get(id(inputs)) or _intake(inputs), traits(op.type)
        if len(inputs) > WIDE:
            wide[id(inputs)] = intake
        if span or op.original_types:
            members = (op, *map(flow.graph.ops.__getitem__, span))
            types = [name for x in members for name in (x.type, *x.original_types)]
            kind = traits_of_any(types) & ~Trait.INPUT | kind
            if not all(traits(name) & (Trait.MOVES | Trait.INPUT) for name in types):
                kind &= ~Trait.MOVES
        for port in flow.ports[op.name]:
            reading = flow.reading(port)
            steps.append(make(Step, (op, port, reading, span, kind, *intake)))
            if reading and (flow.plan.edges_guessed or reading.stats.summarised):
                earlier = [max([reading, *earlier], key=lambda x: (bool(x.divergence), x.levels))]
    return steps


def _intake(inputs: Sequence[Reading]) -> _Intake:
    diverging, errors = [], []
    worst = None
    for each in inputs:
        worst = worst.joined(each.levels) if worst else each.levels
        if each.divergence:
            diverging.append(each)
        if each.is_float:
            errors.append(each.stats.rms_error)
    return inputs, tuple(diverging), worst or NO_ERROR, sum(errors)
