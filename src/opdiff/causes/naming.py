"""Naming the cause of one culprit's error."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from opdiff.causes import neighbours, ranges, regions, values
from opdiff.causes.probe import LARGEST_WHOLE, PROBED, Probe
from opdiff.causes.search import Explanation, explain
from opdiff.causes.whereabouts import whereabouts
from opdiff.core import boxes, thresholds
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait, traits
from opdiff.core.run import Run
from opdiff.diagnosis import summaries
from opdiff.diagnosis.evidence import growth
from opdiff.diagnosis.evidence.replaying import Replayer, focus
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.ruling import Evidence, Ruling
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import capped, own_allowance
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.replay.own_error import OwnError
from opdiff.replay.protocol import Declined

_SYMPTOMS = (*regions.CAUSES, "nan", "dirty_padding")
_MEANINGS = ("variant", "resize_mode", "epsilon", "gelu_form", "inputs_swapped")


def name_cause(
    flow: Flow, step: Step, evidence: Evidence, reference: Run, search: bool
) -> Explanation:
    """The cause of a wrong output, and its proof. Without `search`, no hypothesis is tried."""
    own = evidence.own
    if evidence.symptom:
        return Explanation(*evidence.symptom[:2])
    if step.reading and step.reading.stats.summarised:
        return Explanation(*summaries.cause_of(flow, step, evidence.shift))
    found, place, reading, is_input = None, "", step.reading, step.traits & Trait.INPUT
    if flow.plan.is_cut and reading and not own and not is_input:
        return Explanation("unchecked", reading.divergence or _growth(step))
    if own and own.broken_rule:
        return Explanation("invalid_result", own.broken_rule)
    with suppress(OpdiffError, Declined):
        if search:
            found, place = _searched(flow, step, own, reference)
    if own and own.misfits and not (found and own.weight.is_wrong):
        if search and (meaning := _other_meaning_compiled(step, own)):
            return meaning
        if _has_weights(flow, step):
            more = found.evidence if found else ""
            return Explanation("constant", Message("finding.constant", more=more))
    if found:
        return found
    if own and own.weight.is_wrong and own.error < math.inf:
        said = _own_error(own)
    else:
        said = (reading and reading.divergence) or _growth(step)
    cause = "constant" if step.op.name in flow.plan.constants else "unknown"
    cause = "nan" if reading and _agrees_but_for_nan(reading) else "input" if is_input else cause
    return Explanation(cause, sentences(said, place))


def _searched(
    flow: Flow, step: Step, own: OwnError | None, reference: Run
) -> tuple[Explanation | None, str]:
    """The best explanation or, failing that, where the error lies."""
    reading = step.reading
    if reading and step.traits & Trait.INPUT:
        found = neighbours.other_input(flow, reading)
    else:
        found = neighbours.earlier_tensor(flow, step)
    if found or not (probe := _probe(flow, step, own)):
        return found, ""
    found = _tested_cause(flow, step, probe)
    if not (found or probe.own) and reading and step.inputs:
        # The noise may have grown by as much as a sound operator's can.
        noise = probe.noise.joined(growth.bound(step, reading, is_strict=False))
        found = _tested_cause(flow, step, replace(probe, noise=noise))
    is_vague = not found or found.cause in regions.CAUSES  # they say where, not why
    if is_vague and reading and not step.traits & Trait.INPUT:
        found = neighbours.constant_result(reading) or found
    # A replay has already tried the why.
    if not found or found.cause == "not_written" or (found.cause in _SYMPTOMS and not own):
        found = ranges.out_of_range(flow, step.port, reference) or found
    return found, "" if found else whereabouts(probe)


def _other_meaning_compiled(step: Step, own: OwnError) -> Explanation | None:
    """What the reference computed, where the device did as the compiled operator says."""
    from opdiff.replay.variants.search import matches

    sound, reading = own.replay.on_reference(), step.reading
    if own.weight.is_wrong or not (sound and reading and reading.row.reference):
        return None
    centre = focus(reading.shape, reading)
    found = list(matches(sound, reading.row.reference, own.arithmetic, centre))
    if not found or found[-1].cause not in _MEANINGS:
        return None
    cause, change, left, _ = found[-1]
    return Explanation(cause, Message("evidence.compiled_otherwise", change=change, error=left))


def _has_weights(flow: Flow, step: Step) -> bool:
    return any(port.op in flow.plan.constants for port in step.op.inputs)


def name_harm(flow: Flow, steepest: Ruling, reference: Run) -> tuple[str, str]:
    """Why precision spoils a result, from the operator at which its error grew the most."""
    step = steepest.step
    if step.reading and step.reading.stats.summarised:
        return summaries.cause_of(flow, step)
    with suppress(OpdiffError, Declined):
        probe = _probe(flow, step, steepest.own) if step.diverges else None
        # A sound float operator's result lies on a lattice only because its inputs cancelled.
        is_float = steepest.own and flow.own_tolerance(step.port).precision != "int8"
        lattice = [] if is_float else [values.coarse_step]
        found = probe and explain(probe, [values.overflow, values.underflow, *lattice])
        if found := found or ranges.out_of_range(flow, step.port, reference):
            return found.cause, found.evidence
    if step.reading and not step.diverges and not steepest.own:
        return "unknown", ""  # only a user's reading shows it, and nothing vouches for it
    before, after = step.inherited.error, capped(step.levels.error)
    return "cancellation", Message("finding.amplifies", op=step.op.name, before=before, after=after)


def _own_error(own: OwnError) -> str:
    said = Message("finding.own_error", error=own.error, floor=own.floor, floors=own.weight.floors)
    return said if own.share == 1 else Message("finding.in_part", share=own.share, said=said)


def _growth(step: Step) -> str:
    return Message("finding.growth", after=capped(step.levels.error), before=step.inherited.error)


def _agrees_but_for_nan(reading: Reading) -> bool:
    """For where the operator amplifies noise, so that the rest is more than a probe allows."""
    stats = reading.stats
    rest = replace(stats, first_nonfinite_mismatch=None)
    return stats.actual.nan > stats.reference.nan and judge(rest, reading.tolerance) is None


def _tested_cause(flow: Flow, step: Step, probe: Probe) -> Explanation | None:
    found, shape = explain(probe), probe.view.shape
    if probe.actual.size == math.prod(shape):
        return found
    is_region = found is None or (found.cause in regions.CAUSES and found.cause != "tail")
    if is_region and math.prod(shape) <= LARGEST_WHOLE:
        wider = _filled(flow, step, replace(probe, box=boxes.whole(shape)))
        if whole := explain(wider, [regions.region]):
            return whole
    share = probe.actual.size / math.prod(shape)
    return found and found._replace(
        evidence=Message("finding.in_part", share=share, said=found.evidence)
    )


def _probe(flow: Flow, step: Step, own: OwnError | None) -> Probe | None:
    view, wrong = flow.rows[flow.witness[step.port]].actual, None
    if view is None or view.tensor.dtype.kind == "complex" or not (own or step.reading):
        return None
    if own and own.weight.is_wrong:
        floor = own.floor if own.floor < thresholds.GROSS else 0.0
        wrong, noise, centre = own, own_allowance(max(own.step, floor)), own.weight.worst
        if step.reading and step.reading.stats.typical_error > thresholds.GROSS:
            centre = focus(view.shape, step.reading)
    else:
        grown = step.inherited.times(thresholds.GRADUAL_GROWTH)
        rounding = flow.own_tolerance(step.port).step
        if step.reading and step.traits & Trait.MATRIX:
            rounding = max(rounding, step.reading.tolerance.matrix_step)
        noise = own_allowance(rounding).joined(grown._replace(bias=grown.error / 2, slice=math.inf))
        centre = focus(view.shape, step.reading)
    numbers = (flow.input_row(step.op, slot) for slot in flow.input_slots(step.op))
    sources = tuple(filter(None, (flow.rows[n].actual for n in numbers if n is not None)))
    kinds = [traits(flow.graph.ops[name].type) for name in (step.op.name, *step.span)]
    only_moves = all(kind & (Trait.INPUT | Trait.MOVES) for kind in kinds)
    is_input = bool(step.traits & Trait.INPUT) or (
        only_moves and any(x & Trait.INPUT for x in kinds)
    )
    normalises = bool(step.traits & Trait.NORMALISES) and not step.span
    box, nothing = boxes.slab(view.shape, centre, PROBED), np.empty(0)
    probe = Probe(view, box, nothing, nothing, noise, wrong, sources, is_input, normalises)
    if wrong and wrong.replay.basis != "operator":
        probe.compiled = partial(Replayer(flow, None).sample, step)
    probe.op_type, probe.nan_maker = step.op.type, neighbours.nan_maker(flow, step)
    return _filled(flow, step, probe)


def _expected(step: Step, own: OwnError | None, box: Box) -> Array:
    if own:
        return own.replay.run(box)
    assert step.reading and step.reading.row.reference
    return boxes.read(step.reading.row.reference, box)


def _filled(flow: Flow, step: Step, probe: Probe) -> Probe:
    actual, expected = boxes.read(probe.view, probe.box), _expected(step, probe.own, probe.box)
    dtype = np.promote_types(actual.dtype, np.float32)
    actual, expected = (np.ascontiguousarray(x, dtype) for x in (actual, expected))
    actual, expected = flow.masks.zeroed(step.op.name, actual, expected)
    return replace(probe, box=probe.box or (slice(0, 1),), actual=actual, expected=expected)
