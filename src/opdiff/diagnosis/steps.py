"""Each dumped output beside what went into it, in execution order."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from opdiff.core.graph import Op, Port
from opdiff.core.optypes import Trait, traits, traits_of_any
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.levels import NO_ERROR, Levels


class Step(NamedTuple):
    op: Op
    port: Port
    reading: Reading | None  # None without a reference
    inputs: list[Reading]
    inherited: Levels
    span: tuple[str, ...]  # the unmeasured operators between `inputs` and `op`
    traits: Trait  # of the operator, the nodes fused into it, and its span

    @property
    def levels(self) -> Levels:
        return self.reading.levels if self.reading else NO_ERROR

    @property
    def diverges(self) -> bool:
        return bool(self.reading and self.reading.divergence)

    @property
    def has_diverging_input(self) -> bool:
        return any(each.divergence for each in self.inputs)

    def with_inputs(self, inputs: list[Reading]) -> Step:
        return self._replace(inputs=inputs, inherited=_worst_of(inputs))


def walk(flow: Flow) -> list[Step]:
    steps = []
    earlier: list[Reading] = []  # the worst so far
    for op in flow.graph.order:
        if op.name not in flow.ports:
            continue
        inputs, span = flow.upstream(op)
        # A summary's error is only a sample of the tensor's, and can be small by chance.
        if flow.has_unknown_inputs(op) or any(each.stats.summarised for each in inputs):
            inputs = inputs + earlier
        inherited, kind = _worst_of(inputs), traits(op.type)
        if span or op.original_types:
            members = (op, *map(flow.graph.ops.__getitem__, span))
            types = [name for x in members for name in (x.type, *x.original_types)]
            kind = traits_of_any(types) & ~Trait.INPUT | kind
            if not all(traits(name) & (Trait.MOVES | Trait.INPUT) for name in types):
                kind &= ~Trait.MOVES
        for port in flow.ports[op.name]:
            reading = flow.reading(port)
            steps.append(Step(op, port, reading, inputs, inherited, tuple(span), kind))
            if reading and (flow.plan.edges_guessed or reading.stats.summarised):
                earlier = [max([reading, *earlier], key=lambda x: (bool(x.divergence), x.levels))]
    return steps


def _worst_of(inputs: list[Reading]) -> Levels:
    return reduce(Levels.joined, [each.levels for each in inputs]) if inputs else NO_ERROR
