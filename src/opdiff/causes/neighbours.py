"""What the run's other tensors say: whose values a tensor holds, and who made a NaN."""

from __future__ import annotations

import math

import numpy as np

from opdiff.causes.probe import LARGEST_WHOLE, Probe
from opdiff.causes.search import Explanation
from opdiff.core import boxes, thresholds
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.core.stats import Stats
from opdiff.core.view import View
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.steps import Step
from opdiff.pairing.summarised import has_values
from opdiff.replay.rounding import nearest


def other_input(flow: Flow, reading: Reading) -> Explanation | None:
    """A model input that holds what the reference has in another."""
    for other in flow.readings.values():
        op, theirs = flow.graph.ops.get(other.op), other.row.reference
        is_input = op and traits(op.type) & Trait.INPUT and other.op != reading.op
        if (
            is_input
            and other.divergence
            and theirs
            and has_values(other.row)
            and _holds(reading, theirs)
        ):
            return Explanation("inputs_swapped", Message("evidence.other_input", op=other.op), 0.0)
    return None


def earlier_tensor(flow: Flow, step: Step) -> Explanation | None:
    """A result that is what lay in its memory before."""
    if not (reading := step.reading) or step.traits & Trait.MOVES or _is_constant(reading.stats):
        return None
    ours, read = reading.stats.actual, {each.op for each in step.inputs}
    for other in flow.readings.values():
        theirs, view = other.stats.actual, other.row.actual
        if (theirs.min, theirs.max) != (ours.min, ours.max) or other.op in read or not view:
            continue
        is_stale = _is_earlier(flow, step, other) and not _does_the_same(flow, step, other.op)
        if is_stale and _holds(reading, view):
            return Explanation("not_written", Message("evidence.stale", op=other.op), 0.0)
    return None


def earlier_tensors(flow: Flow, step: Step, shape: Shape) -> dict[str, View]:
    """The device's tensors of a shape that were made before this one, the latest first."""
    alike = (x for x in flow.readings.values() if x.shape == shape and _is_earlier(flow, step, x))
    latest = sorted(alike, key=lambda x: -flow.position[x.op])
    return {x.op: x.row.actual for x in latest if x.row.actual}


def _is_earlier(flow: Flow, step: Step, other: Reading) -> bool:
    is_before = flow.position.get(other.op, math.inf) < flow.position[step.op.name]
    return is_before and has_values(other.row)


def _does_the_same(flow: Flow, step: Step, name: str) -> bool:
    """Operators of one type that read the same values rightly give the same result."""
    other = flow.graph.ops[name]
    if other.type != step.op.type or step.traits & Trait.MATRIX:  # weights may not be dumped
        return False
    theirs = flow.upstream(other).readings
    return bool(theirs) and [x.stats.actual for x in step.inputs] == [
        x.stats.actual for x in theirs
    ]


def constant_result(reading: Reading, probe: Probe) -> Explanation | None:
    stats = reading.stats
    is_varied = stats.reference.std > thresholds.GROSS * stats.reference.rms
    if not (_is_constant(stats) and is_varied and stats.count >= thresholds.TELLING):
        return None
    # A running sum that works in place hands its start value on. Then it did write its result.
    ends = (probe.expected.take(end, a) for a in range(probe.expected.ndim) for end in (0, -1))
    if probe.traits & Trait.SUMS and any(np.all(x == stats.actual.min) for x in ends):
        return None
    return Explanation("not_written", Message("evidence.one_value", value=stats.actual.min), 0.0)


def nan_maker(flow: Flow, step: Step) -> str | None:
    """The operator that first made the NaN or inf in this one's inputs."""
    maker, inputs, seen = None, step.inputs, {step.op.name}
    while source := next((x for x in inputs if _has_nan(flow, x) and x.op not in seen), None):
        seen.add(maker := source.op)
        inputs = flow.upstream(flow.graph.ops[maker]).readings if maker in flow.graph.ops else []
    return maker


def _has_nan(flow: Flow, reading: Reading) -> bool:
    """A mask's inf is meant to be there."""
    values = reading.stats.actual
    return bool(values.nan or (values.inf and not flow.masks.are_harmless(reading.op)))


def _is_constant(stats: Stats) -> bool:
    return stats.actual.min == stats.actual.max and stats.finite == stats.count


def _holds(reading: Reading, other: View) -> bool:
    """Whether the device's values are these, as its dtype stores them."""
    view = reading.row.actual
    assert view
    if not math.prod(other.shape) == reading.stats.count <= LARGEST_WHOLE:
        return False
    ours, theirs = (boxes.read(x, boxes.whole(x.shape)).reshape(-1) for x in (view, other))
    if reading.is_float and theirs.dtype.kind == "f":
        step = view.tensor.dtype.roundoff
        return bool(np.allclose(ours, nearest(theirs, step), 0, view.tensor.dtype.smallest))
    return bool(np.array_equal(ours, theirs))
