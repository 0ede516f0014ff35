"""Each dumped output beside what went into it, in execution order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from opdiff.core.compact import make
from opdiff.core.graph import Op, Port
from opdiff.core.optypes import Trait, traits, traits_of_any
from opdiff.diagnosis.flow import WIDE, Flow, Reading
from opdiff.diagnosis.tolerance.levels import NO_ERROR, Levels
from opdiff.diagnosis.tolerance.settings import Tolerance


class _Intake(NamedTuple):
    """What a step's inputs bring. It is found once, as there may be thousands of them."""

    diverging: Sequence[Reading] = ()
    levels: Levels = NO_ERROR
    absolute_error: float = 0.0


class Step(NamedTuple):
    op: Op
    port: Port
    reading: Reading | None  # None without a reference
    span: tuple[str, ...]  # the unmeasured operators between `inputs` and `op`
    traits: Trait  # of the operator, the nodes fused into it, and its span
    inputs: Sequence[Reading] = ()
    intake: _Intake | None = _Intake()  # None for one input, which says it all
    products_in_span: int = 0
    finer: Tolerance | None = None  # of its own arithmetic, where earlier operators' is coarser
    is_module: bool = False  # of PyTorch: its code may be any number of operators

    @property
    def diverging_inputs(self) -> Sequence[Reading]:
        if self.intake:
            return self.intake.diverging
        return self.inputs if self.inputs[0].divergence else ()

    @property
    def inherited(self) -> Levels:
        return self.intake.levels if self.intake else self.inputs[0].levels

    @property
    def absolute_error(self) -> float:
        """The sum of the float inputs'."""
        return self.intake.absolute_error if self.intake else _absolute_error(self.inputs)

    @property
    def levels(self) -> Levels:
        return self.reading.levels if self.reading else NO_ERROR

    @property
    def diverges(self) -> bool:
        return bool(self.reading and self.reading.divergence)

    @property
    def has_diverging_input(self) -> bool:
        return bool(self.diverging_inputs)

    def of_module(self, traits: Trait) -> Step:
        """The step as a PyTorch module's, whose code has these traits too."""
        return self._replace(traits=self.traits | traits, is_module=True)

    def with_inputs(self, inputs: Sequence[Reading]) -> Step:
        return self._replace(inputs=inputs, intake=_intake(inputs))


def walk(flow: Flow) -> list[Step]:
    steps = []
    earlier: list[Reading] = []  # the worst so far
    has_summaries = any(each.stats.summarised for each in flow.readings.values())
    wide: dict[int, _Intake | None] = {}  # by the inputs' identity, which one gap's readers share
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
        products = 0
        if span or op.original_types:
            members = (op, *map(flow.graph.ops.__getitem__, span))
            products = sum(bool(traits(x.type) & Trait.MATRIX) for x in members[1:])
            types = [name for x in members for name in (x.type, *x.original_types)]
            kind = traits_of_any(types) & ~Trait.INPUT | kind
            if not all(traits(name) & (Trait.MOVES | Trait.INPUT) for name in types):
                kind &= ~Trait.MOVES
        if flow.plan.in_model and flow.has_unknown_inputs(op):
            products = flow.plan.in_model.products_before.get(op.name, 0)
            kind = kind & ~Trait.MOVES | Trait.MATRIX if products else kind
        for port in flow.ports[op.name]:
            reading = flow.reading(port)
            facts = (op, port, reading, span, kind, inputs, intake, products)
            steps.append(make(Step, (*facts, flow.finer_tolerance(port), False)))
            if reading and (flow.plan.edges_guessed or reading.stats.summarised):
                earlier = [max([reading, *earlier], key=lambda x: (bool(x.divergence), x.levels))]
    return steps


def _intake(inputs: Sequence[Reading]) -> _Intake | None:
    if len(inputs) == 1:
        return None
    worst = reduce(Levels.joined, [each.levels for each in inputs], NO_ERROR)
    diverging = tuple([each for each in inputs if each.divergence])
    return make(_Intake, (diverging, worst, _absolute_error(inputs)))


def _absolute_error(inputs: Sequence[Reading]) -> float:
    return sum([each.stats.rms_error for each in inputs if each.is_float])
