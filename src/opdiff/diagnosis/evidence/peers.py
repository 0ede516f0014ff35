"""Weak evidence in a port: a module enlarges its inputs' error far more than in any other layer."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

from opdiff.core import thresholds
from opdiff.core.calls import on_any_rank, unnumbered
from opdiff.core.graph import Port
from opdiff.diagnosis.steps import Step
from opdiff.formats import calls


def excess_over_peers(steps: Sequence[Step]) -> Iterator[tuple[Port, float]]:
    """For the layer of each module that grows its error most: that growth, over what is allowed.

    `growth` must allow for any code. Here the other layers show what this code does.
    """
    families: dict[object, dict[str, list[tuple[float, Step]]]] = {}
    for step in steps:
        place = calls.place_of(step.op.name)
        if step.reading and step.reading.is_float and place and place.side in ("input", "forward"):
            grown = step.levels.error / max(step.inherited.error, step.reading.tolerance.step)
            layers = families.setdefault((unnumbered(step.op.name), step.port.slot), {})
            layers.setdefault(on_any_rank(calls.module_of(place.call)), []).append((grown, step))
    for layers in (x for x in families.values() if len(x) > thresholds.WITNESSES):
        worst, second = heapq.nlargest(2, layers.values(), key=_most)
        for grown, step in worst:
            assert step.reading
            roundings = step.levels.error / step.reading.tolerance.step / thresholds.OWN_ROUNDINGS
            yield step.port, min(grown / thresholds.CLEARLY / max(_most(second), 1), roundings)


def _most(growths: Sequence[tuple[float, Step]]) -> float:
    return max(grown for grown, _ in growths)
