"""A habit of the device that explains why several operators look wrong.

It is looked for only among the operators that their replays accuse, so a healthy run pays nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import BFLOAT16, FLOAT16
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Port
from opdiff.core.optypes import Trait
from opdiff.core.precision import TF32
from opdiff.diagnosis.evidence.hidden import polled
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.steps import Step
from opdiff.pairing.plan import Plan
from opdiff.pairing.upstream import loosened
from opdiff.replay.habits import Habit
from opdiff.replay.own_error import OwnError, weight_of
from opdiff.replay.protocol import Declined

_OF_WEIGHTS = (Habit(weights="channel"), Habit(weights="tensor"))
_OF_CONSTANTS = (Habit(constants=FLOAT16), Habit(constants=BFLOAT16))


class Adopted(NamedTuple):
    habit: Habit
    cleared: Sequence[Step]  # they look wrong without it, and are sound with it
    reached: frozenset[str]  # those operators, their constants, and all that follows

    @property
    def precision(self) -> str:
        """The precision whose accumulated error it may cause. Arithmetic stays as it was."""
        if self.habit.weights:
            return "int8"
        return BFLOAT16.name if self.habit.constants is BFLOAT16 else TF32

    def added_to(self, plan: Plan) -> Plan:
        return loosened(plan, self.reached, self.precision)


def adopted_habit(
    flow: Flow, steps: Sequence[Step], replayed: Mapping[Port, OwnError]
) -> Adopted | None:
    """The way of storing weights, and that of storing other constants, that clear the most."""
    wrong = {port: own for port, own in replayed.items() if own.weight.is_wrong}
    suspects = [x for x in steps if x.port in wrong and wrong[x.port].error < thresholds.GROSS]
    if _operators(suspects) < thresholds.WITNESSES:
        return None

    def cleared_by(habit: Habit, asked: Sequence[Step]) -> list[Step]:
        return [x for x in asked if _clears(habit, flow, x, wrong[x.port])]

    def best(habits: Sequence[Habit], asked: Sequence[Step]) -> Habit:
        counts = [_operators(cleared_by(habit, polled(asked))) for habit in habits]
        return habits[int(np.argmax(counts))] if max(counts) >= thresholds.WITNESSES else Habit()

    habit = best(_OF_WEIGHTS, [x for x in suspects if wrong[x.port].replay.traits & Trait.MATRIX])
    explained = {x.port for x in cleared_by(habit, suspects)} if habit.weights else set()
    others = [x for x in suspects if x.port not in explained]
    habit = best([x._replace(weights=habit.weights) for x in _OF_CONSTANTS], others)._replace(
        weights=habit.weights
    )
    if habit == Habit():
        return None
    explained.update(x.port for x in cleared_by(habit, others))
    cleared = [x for x in suspects if x.port in explained]
    ops = [flow.graph.ops[name] for x in cleared for name in (*x.span, x.op.name)]
    constants = {port.op for op in ops for port in op.inputs} & flow.plan.constants
    reached = flow.descendants(x.op.name for x in cleared) | constants
    return Adopted(habit, cleared, frozenset(reached))


def _operators(steps: Sequence[Step]) -> int:
    return len({step.op.name for step in steps})


def _clears(habit: Habit, flow: Flow, step: Step, own: OwnError) -> bool:
    """Whether the operator is sound with the habit, in the part where it looked worst."""
    view = flow.rows[flow.witness[step.port]].actual
    assert view
    with suppress(Declined, OpdiffError):
        if (replay := habit.applied_to(own.replay)) is own.replay:
            return False
        box = replay.sample(own.weight.worst)
        actual = boxes.read(view, box).astype(np.float32)
        before, after = (np.linalg.norm(x.run(box) - actual) for x in (own.replay, replay))
        if after < thresholds.BETTER * before:  # to weigh it takes many more runs
            return not weight_of(replay, view, box, own.arithmetic).is_wrong
    return False
