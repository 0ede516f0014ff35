"""Weak evidence in a port: a module enlarges its inputs' error far more than in any other layer."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

from opdiff.core import thresholds
from opdiff.core.calls import on_any_rank
from opdiff.core.graph import Port
from opdiff.diagnosis.steps import Step
from opdiff.formats import calls


def excess_over_peers(steps: Sequence[Step]) -> Iterator[tuple[Port, float]]:
    """For the layer of each module that grows its error most: that growth, over what is allowed.

    `growth` must allow for any code. Here the other layers show what this code does.
    """
    families: dict[object, dict[str, list[Step]]] = {}
    for step in steps:
        if step.reading and step.reading.is_float and calls.is_forward(step.op.name):
            layers = families.setdefault((calls.family_of(*step.port), step.op.type), {})
            layers.setdefault(on_any_rank(calls.module_of(step.op.name)), []).append(step)
    for layers in (x for x in families.values() if len(x) > thresholds.WITNESSES):
        worst, second = heapq.nlargest(2, layers.values(), key=lambda x: max(map(_growth, x)))
        allowed = thresholds.CLEARLY * max(1, *map(_growth, second))
        for step in worst:
            roundings = step.levels.error / _rounding(step) / thresholds.OWN_ROUNDINGS
            yield step.port, min(_growth(step) / allowed, roundings)


def _growth(step: Step) -> float:
    return step.levels.error / max(step.inherited.error, _rounding(step))


def _rounding(step: Step) -> float:
    assert step.reading
    return step.reading.tolerance.step
