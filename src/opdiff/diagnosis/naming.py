"""Naming the cause of one culprit's error."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.run import Run
from opdiff.diagnosis import kinds
from opdiff.diagnosis.causes import ranges, regions
from opdiff.diagnosis.causes.probe import Probe
from opdiff.diagnosis.causes.search import Explanation, explain
from opdiff.diagnosis.culprits import Suspect
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.judge import judge
from opdiff.diagnosis.levels import UNBOUNDED, own_allowance
from opdiff.diagnosis.phrases import percent
from opdiff.diagnosis.replay.call import Declined
from opdiff.diagnosis.replay.own_error import SLAB, Replay, focus, own_step

_LARGEST_WHOLE = 1 << 24  # elements searched for the ends of a wrong region
_GROWTH = 3  # how much of an operator's result's error its inputs' error may explain


def name_cause(flow: Flow, suspect: Suspect, reference: Run, search: bool) -> tuple[str, str]:
    """The cause and its evidence. Without `search`, no hypothesis is tried."""
    op, own = flow.graph.ops[suspect.port.op], suspect.own
    found, reading = None, flow.reading(suspect.port)
    if flow.plan.is_cut and reading and not own and op.type not in kinds.MODEL_INPUTS:
        return "unchecked", reading.divergence or _growth(suspect, reading)
    with suppress(OpdiffError, Declined):
        if search:
            found = _tested_cause(flow, suspect)
        # A region says where, not why. A replay has already tried the why.
        if search and (found is None or (found.cause in regions.CAUSES and not own)):
            found = ranges.out_of_range(flow, suspect.port, reference) or found
    has_constants = any(port.op in flow.plan.constants for port in op.inputs)
    if own and own.source_differs and has_constants and not (found and own.in_model):
        lead = "It computes rightly from its dumped constants, but they do not give the reference."
        return "constant", f"{lead} {found.evidence}" if found else lead
    if found:
        return found.cause, found.evidence
    if own and own.is_fault and own.levels.error < UNBOUNDED:
        evidence = (
            f"Replayed on the device's own inputs, it is {percent(own.levels.error)} off; "
            f"rounding explains {percent(own.allowed.error)}."
        )
    elif reading and reading.divergence:
        evidence = reading.divergence
    else:
        evidence = _growth(suspect, reading)
    if reading and _agrees_but_for_nan(reading):
        return "nan", evidence
    if op.type in kinds.MODEL_INPUTS or suspect.port.slot < 0:
        return "input", evidence
    return "constant" if op.name in flow.plan.constants else "unknown", evidence


def _growth(suspect: Suspect, reading: Reading | None) -> str:
    error = percent(reading.stats.relative_error or 0) if reading else "large"
    return f"Its error is {error}, and its inputs' is {percent(suspect.inherited.error)}."


def _agrees_but_for_nan(reading: Reading) -> bool:
    """For where the operator amplifies noise, so that the rest is more than a probe allows."""
    stats = reading.stats
    rest = replace(stats, first_nonfinite_mismatch=None)
    return stats.actual.nan > stats.reference.nan and judge(rest, reading.tolerance) is None


def _tested_cause(flow: Flow, suspect: Suspect) -> Explanation | None:
    probe = _probe(flow, suspect)
    if probe is None:
        return None
    found = explain(probe)
    shape = probe.view.shape
    is_region = found is None or (found.cause in regions.CAUSES and found.cause != "tail")
    if is_region and not probe.is_whole and math.prod(shape) <= _LARGEST_WHOLE:
        box = boxes.whole(shape)
        wider = _filled(
            flow, suspect, replace(probe, box=box), _baseline(flow, suspect, probe.replay, box)
        )
        return explain(wider, [regions.region]) or found
    return found


def _probe(flow: Flow, suspect: Suspect) -> Probe | None:
    own, op = suspect.own, flow.graph.ops[suspect.port.op]
    reading, view = flow.reading(suspect.port), flow.rows[flow.witness[suspect.port]].actual
    if view is None or view.tensor.dtype.kind == "complex" or not (own or reading):
        return None
    replay = None
    if own and (own.in_model or not own.source_differs):
        replay, noise = own.replay, own.allowed
        box = boxes.slab(view.shape, own.focus, SLAB)
    else:
        grown = suspect.inherited.times(_GROWTH)
        floor = own_allowance(own_step(flow, suspect.port))
        noise = floor.joined(grown._replace(bias=grown.error / 2, slice=math.inf))
        box = boxes.slab(view.shape, focus(view, reading), SLAB)
    numbers = (flow.input_row(op, slot) for slot in flow.input_slots(op))
    sources = tuple(filter(None, (flow.rows[n].actual for n in numbers if n is not None)))
    types = {flow.graph.ops[name].type for name in (op.name, *suspect.span)}
    computing = [x for x in types - kinds.MODEL_INPUTS if not kinds.MOVES_DATA.match(x)]
    is_input = suspect.port.slot < 0 or bool(types & kinds.MODEL_INPUTS and not computing)
    nothing = np.empty(0)
    normalises = kinds.is_a(op, kinds.NORMALISES) and not suspect.span
    probe = Probe(view, box, nothing, nothing, noise, replay, sources, is_input, normalises)
    known = own.expected if own and replay and own.box == box else None
    return _filled(
        flow, suspect, probe, _baseline(flow, suspect, replay, box) if known is None else known
    )


def _baseline(flow: Flow, suspect: Suspect, replay: Replay | None, box: Box) -> Array:
    if replay:
        return replay.run(box)
    reading = flow.reading(suspect.port)
    assert reading and reading.row.reference
    return boxes.read(reading.row.reference, box)


def _filled(flow: Flow, suspect: Suspect, probe: Probe, expected: Array) -> Probe:
    actual = boxes.read(probe.view, probe.box)
    dtype = np.promote_types(actual.dtype, np.float32)
    actual, expected = (np.ascontiguousarray(x, dtype) for x in (actual, expected))
    actual, expected = flow.without_mask(suspect.port.op, actual, expected)
    return replace(probe, box=probe.box or (slice(0, 1),), actual=actual, expected=expected)
