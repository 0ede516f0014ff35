"""Replaying a wrong operator with what a node reads changed, within a fixed amount of work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from opdiff.causes.probe import Guess, Probe
from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.replay.program import Program

# These bound the cost. They decide nothing.
_MOST_WORK = 1 << 25  # elements that are read and written, in the reruns of one question
_NODE_WORK = 1 << 15  # to start a node costs as much


class Rerun(NamedTuple):
    change: str  # completes "Replaying it with ..."
    program: Program
    node: str | None = None


class Reruns:
    """Runs changed programs on one box, and counts the runs."""

    def __init__(self, probe: Probe, program: Program, box: Box) -> None:
        self.probe, self.program, self.box = probe, program, box
        self.seen, self.actual = program.watched(box), boxes.read(probe.view, box)
        self.nodes = [
            x for x in program.nodes if x.reads and {x.result, *x.reads} <= self.seen.keys()
        ]
        work = _NODE_WORK * len(program.nodes) + sum(x.size for x in self.seen.values())
        if program.basis == "operator":  # it reads a part of an operand, but the whole is changed
            work += math.prod(program.shape) + sum(x.tensor.size for x in probe.operands.values())
        self.runs_left = _MOST_WORK // work

    def run(self, changed: Program) -> Array | None:
        self.runs_left -= 1
        result = changed.trial(self.box)
        return None if result is None else 1.0 * result


def first_match(probe: Probe, propose: Callable[[Reruns], Iterator[Rerun]]) -> Iterator[Guess]:
    """The first trial that gives the device's values around the worst one."""
    # The user's own PyTorch code has no nodes.
    if not (probe.own and probe.wrong.any() and (program := probe.own.replay.found()).nodes):
        return
    reruns = Reruns(probe, program, program.sample(probe.own.weight.worst))
    proposed = propose(reruns)
    while reruns.runs_left > 0 and (trial := next(proposed, None)):
        change, changed, node = trial
        if (result := reruns.run(changed)) is not None and probe.is_near(reruns.actual, result):
            if node and len(program.nodes) > 1:
                change = Message("variant.in_node", change=change, node=node)
            if (predicted := changed.trial(probe.box)) is not None:
                undoing = Message("evidence.replaying", change=change)
                yield Guess("variant", undoing, predicted, node=node)
                return
