"""Whether ties in unseen code, such as a functional ReLU or max pool, explain a gradient."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.diagnosis.evidence import growth
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.formats.calls import place_of
from opdiff.metrics.measure import measure_arrays

_NEAREST = 8  # forward tensors that are read; it bounds the cost
_LARGEST = 1 << 25  # elements of a gradient that is read whole


def is_rerouted(flow: Flow, step: Step, result: Reading, forward: Sequence[str]) -> bool:
    """Whether only noise is left, once the places that a tie can change are set aside.

    A tie switches a gradient where a forward value crossed a kink, or moves it to a neighbour.
    """
    if not (result.is_float and result.stats.count <= _LARGEST):
        return False
    if result.stats.nonfinite_mismatches or not (edge := place_of(step.op.name)):
        return False
    ours, theirs = (side.astype(np.float32).ravel() for side in result.sides())
    tied = np.zeros(ours.shape, bool)
    for each in _forward_tensors(flow, edge.call, forward, result):
        tied |= _crossed(*each.sides()).ravel()
    moved = ((ours == 0) != (theirs == 0)) & ~tied
    if _adds_up_to_nothing((ours - theirs)[moved]):
        tied |= moved
    if not 0 < np.count_nonzero(tied) <= max(thresholds.FLIPPED * tied.size, 1):
        return False
    rest = measure_arrays(
        *(x.reshape(result.shape) for x in (np.where(tied, theirs, ours), theirs))
    )
    left = result._replace(stats=rest, levels=Levels.of(rest))
    allowed = growth.bound(step, left, is_strict=False)
    return left.levels.over(allowed) <= 1 and not growth.is_unlike_noise(step, left)


def _forward_tensors(
    flow: Flow, call: str, forward: Sequence[str], gradient: Reading
) -> list[Reading]:
    """The results and the inputs of the forward code, that have the gradient's size."""
    names = [name for name in dict.fromkeys((call, *forward)) if name in flow.graph.ops]
    ports = [port for name in names for port in flow.ports.get(name, ())]
    ports += flow.graph.ops[call].inputs if call in flow.graph.ops else ()
    readings = filter(None, map(flow.reading, ports))
    alike = (x for x in readings if x.is_float and x.stats.count == gradient.stats.count)
    place = flow.position.get(call, 0)
    return heapq.nsmallest(_NEAREST, alike, key=lambda x: abs(flow.position[x.op] - place))


def _crossed(ours: Array, theirs: Array) -> Array:
    """Where the two sides lie on other sides of zero, or only one lies at a common limit."""
    crossed = np.sign(ours) != np.sign(theirs)
    for limit in {ours.min(), ours.max()} & {theirs.min(), theirs.max()}:
        crossed |= (ours == limit) != (theirs == limit)
    return np.asarray(crossed)


def _adds_up_to_nothing(changes: Array) -> bool:
    """Whether what one place lost, another gained."""
    gained, lost = np.sort(changes[changes > 0]), np.sort(-changes[changes < 0])
    if gained.size != lost.size:
        return False
    return bool(np.linalg.norm(gained - lost) <= thresholds.GROSS * np.linalg.norm(lost))
