"""What a step of a long run inherits from the steps before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opdiff.core.graph import Graph
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait, traits
from opdiff.core.result import Finding
from opdiff.diagnosis.steps import Step

_OF_TRAINING = ("Grad", "Backward", "Backprop")  # in the types of the backward pass


def trains(graph: Graph) -> bool:
    kinds = {op.type for op in graph.order}
    return any(traits(x) & Trait.UPDATES or any(word in x for word in _OF_TRAINING) for x in kinds)


def has_drifted(step: Step) -> bool:
    """Whether it is a weight that is further off than one rounding leaves it."""
    if not (step.op.type.startswith("Variable") and (found := step.reading) and found.is_float):
        return False
    return not found.stats.nonfinite_mismatches and found.levels.error > found.tolerance.step


def as_one(excused: Sequence[Finding]) -> list[Finding]:
    """The differences that are no fault, in which one drifted weight stands for all."""
    drifted = [each for each in excused if each.cause == "drift"]
    others = [each for each in excused if each.cause != "drift"]
    if not drifted[1:]:
        return [*drifted, *others]
    more = Message("training.also_drifted", count=len(drifted) - 1)
    return [replace(drifted[0], evidence=sentences(drifted[0].evidence, more)), *others]
