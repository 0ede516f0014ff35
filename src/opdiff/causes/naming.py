"""Naming the cause of one culprit's error."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from opdiff.causes import neighbours
from opdiff.causes.asking import ask
from opdiff.causes.probe import LARGEST_WHOLE, Probe
from opdiff.causes.probing import filled, probe_of
from opdiff.causes.questions import grid, nonfinite, ranges, regions, weights
from opdiff.causes.search import REGIONS, Explanation, explain
from opdiff.core import boxes
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait
from opdiff.core.run import Run
from opdiff.diagnosis import summaries
from opdiff.diagnosis.evidence import growth
from opdiff.diagnosis.evidence.replaying import focus
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.ruling import Evidence, Ruling
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import capped
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.replay.own_error import OwnError
from opdiff.replay.protocol import Declined

# What the host can do to a model's input. Only a picture or floats are preprocessed.
_OF_INPUTS = ("input_dtype", "inputs_swapped", "layout", "row_stride", "overflow", "underflow")
_OF_PREPROCESSING = ("channel_order", "normalisation")
_MEANINGS = ("variant", "resize_mode", "epsilon", "gelu_form", "inputs_swapped")


def name_cause(
    flow: Flow, step: Step, evidence: Evidence, reference: Run, search: bool, is_brief: bool = False
) -> Explanation:
    """The cause of a wrong output, and its proof. Without `search`, no question is asked.

    If `is_brief`, only the simple ones are.
    """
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
            found, place = _searched(flow, step, own, reference, is_brief)
    if own and own.misfits and not (found and own.weight.is_wrong):
        if search and (meaning := _other_meaning_compiled(step, own)):
            return meaning
        if _has_weights(flow, step):
            more = found.evidence if found else ""
            return Explanation("constant", Message("finding.constant", more=more))
    if found:
        return _of_input(found, reading) if is_input and reading else found
    if own and own.weight.is_wrong and own.error < math.inf:
        said = _own_error(own)
    else:
        said = (reading and reading.divergence) or _growth(step)
    cause = "constant" if step.op.name in flow.plan.constants else "unknown"
    cause = "input" if is_input else "nan" if reading and _agrees_but_for_nan(reading) else cause
    return Explanation(cause, sentences(said, place))


def _of_input(found: Explanation, reading: Reading) -> Explanation:
    """No kernel made a model's input. What was found stays as its evidence."""
    assert reading.row.actual
    is_preprocessed = reading.is_float or reading.row.actual.tensor.dtype.bits == 8
    causes = _OF_INPUTS + _OF_PREPROCESSING * is_preprocessed
    return found if found.cause in causes else found._replace(cause="input")


def _searched(
    flow: Flow, step: Step, own: OwnError | None, reference: Run, is_brief: bool
) -> tuple[Explanation | None, str]:
    """The best explanation or, failing that, where the error lies."""
    reading = step.reading
    if reading and step.traits & Trait.INPUT:
        found = neighbours.other_input(flow, reading)
    else:
        found = neighbours.earlier_tensor(flow, step)
    if found or not (probe := probe_of(flow, step, own, reference)):
        return found, ""
    found = _tested_cause(flow, step, probe, is_brief)
    if not found and own and own.misfits and weights.are_the_models(probe):
        found = Explanation("variant", Message("evidence.compiled_differs", error=own.error))
    is_vague = not found or found.cause in REGIONS  # they say where, not why
    if is_vague and reading and not step.traits & Trait.INPUT:
        found = neighbours.constant_result(reading, probe) or found
    return found, "" if found else sentences(
        regions.whereabouts(probe), nonfinite.foreign_memory(probe)
    )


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
        probe = probe_of(flow, step, steepest.own, reference) if step.diverges else None
        # A sound float operator's result lies on a lattice only because its inputs cancelled.
        is_float = steepest.own and flow.own_tolerance(step.port).precision != "int8"
        lattice = [] if is_float else [grid.even_grid]
        questions = [ranges.overflow, ranges.underflow, ranges.range_inside, ranges.tiny_inputs]
        if found := probe and explain(probe, [*questions, *lattice]):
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


def _tested_cause(flow: Flow, step: Step, probe: Probe, is_brief: bool) -> Explanation | None:
    probes, shape = [probe], probe.view.shape
    if not probe.own and step.reading and step.inputs:
        # The noise may have grown by as much as a sound operator's can.
        noise = probe.noise.joined(growth.bound(step, step.reading, is_strict=False))
        probes.append(replace(probe, noise=noise))
    found = ask(*probes, is_brief=is_brief)
    if probe.actual.size == math.prod(shape):
        return found
    is_region = found is None or (found.cause in REGIONS and found.cause != "tail")
    if is_region and math.prod(shape) <= LARGEST_WHOLE:
        wider = filled(flow, step, probe, boxes.whole(shape))
        for each in probes:
            if whole := explain(replace(wider, noise=each.noise), [regions.region]):
                return whole
    share = probe.actual.size / math.prod(shape)
    return found and found._replace(
        evidence=Message("finding.in_part", share=share, said=found.evidence)
    )
