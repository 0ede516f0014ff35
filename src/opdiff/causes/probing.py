"""Making a probe: the part of a wrong tensor that is examined, and the noise that it may keep."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from opdiff.causes import neighbours
from opdiff.causes.probe import PROBED, Probe
from opdiff.core import boxes, thresholds
from opdiff.core.boxes import Box
from opdiff.core.optypes import Trait, traits
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.diagnosis.evidence.replaying import Replayer, focus
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import Levels, own_allowance
from opdiff.replay.own_error import OwnError


def probe_of(flow: Flow, step: Step, own: OwnError | None, reference: Run) -> Probe | None:
    view, reading = flow.rows[flow.witness[step.port]].actual, step.reading
    if view is None or view.tensor.dtype.kind == "complex" or not (own or reading):
        return None
    wrong = own if own and own.weight.is_wrong else None
    is_all_over = reading and reading.stats.typical_error > thresholds.GROSS
    centre = wrong.weight.worst if wrong and not is_all_over else focus(view.shape, reading)
    kinds = [traits(flow.graph.ops[name].type) for name in (step.op.name, *step.span)]
    only_moves = all(kind & (Trait.INPUT | Trait.MOVES) for kind in kinds)
    is_input = bool(step.traits & Trait.INPUT) or (
        only_moves and any(x & Trait.INPUT for x in kinds)
    )
    replayer, nothing = Replayer(flow, None), np.empty(0)
    probe = Probe(
        view, (), nothing, nothing, _noise(flow, step, wrong), wrong,
        inputs=[x for x in replayer.site(step).inputs if x],
        traits=step.traits & ~Trait.NORMALISES if step.span else step.traits,
        is_model_input=is_input,
        inner={} if wrong else _inner(step, reference),
        earlier=partial(neighbours.earlier_tensors, flow, step),
        nan_maker=neighbours.nan_maker(flow, step),
    )  # fmt: skip
    if wrong and wrong.replay.basis != "operator":
        probe.compiled = partial(replayer.sample, step)
    return filled(flow, step, probe, boxes.slab(view.shape, centre, PROBED))


def filled(flow: Flow, step: Step, probe: Probe, box: Box) -> Probe:
    """The probe, with both sides' values in `box`."""
    if probe.own:
        expected = probe.own.replay.run(box)
    else:
        assert step.reading and step.reading.row.reference
        expected = boxes.read(step.reading.row.reference, box)
    actual = boxes.read(probe.view, box)
    dtype = np.promote_types(actual.dtype, np.float32)
    actual, expected = (np.ascontiguousarray(x, dtype) for x in (actual, expected))
    actual, expected = flow.masks.zeroed(step.op.name, actual, expected)
    return replace(probe, box=box or (slice(0, 1),), actual=actual, expected=expected)


def _noise(flow: Flow, step: Step, own: OwnError | None) -> Levels:
    """Beside a replay, the operator's own rounding. Beside the reference, its inputs' error too."""
    if own:
        return own_allowance(max(own.step, own.floor if own.floor < thresholds.GROSS else 0.0))
    grown = step.inherited.times(thresholds.GRADUAL_GROWTH)
    rounding = flow.own_tolerance(step.port).step
    if step.reading and step.traits & Trait.MATRIX:
        rounding = max(rounding, step.reading.tolerance.matrix_step)
    bias = thresholds.NOISE_BIAS * grown.error
    return own_allowance(rounding).joined(grown._replace(bias=bias, slice=math.inf))


def _inner(step: Step, reference: Run) -> dict[str, View]:
    records = {name: reference.find(name) for name in step.op.original_names[:-1]}
    tensors = {name: record.outputs.get(0) for name, record in records.items() if record}
    return {name: View(x, x.recipe()) for name, x in tensors.items() if isinstance(x, Tensor)}
