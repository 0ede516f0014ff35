"""Whether a result may differ only because the device drew other random numbers."""

from __future__ import annotations

import math

from opdiff.core import thresholds
from opdiff.core.optypes import Trait, traits
from opdiff.diagnosis.evidence.growth import is_unlike_choice
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.ruling import Draw
from opdiff.diagnosis.steps import Step

_IS_RANDOM = Trait.RANDOM | Trait.DROPS


def in_values(flow: Flow, step: Step, reading: Reading, is_replayed: bool) -> Draw | None:
    """The random operator at or just before this one, if the values look like another draw."""
    if not step.traits & _IS_RANDOM:
        return None
    ops = [*map(flow.graph.ops.__getitem__, step.span), step.op]
    random = [op for op in ops if traits(op.type) & _IS_RANDOM]
    # It may be the last piece of a random node that the compiler expanded.
    is_this_op = any(op.original_names == step.op.original_names for op in random)
    if is_replayed and not (step.span and is_this_op):
        return None
    if _is_copied_in_reference(step, reading) or is_unlike_choice(reading):
        return None
    if is_this_op and not _has_same_spread(reading):
        return None
    return Draw((random or [step.op])[0].name, is_this_op)


def in_summary(step: Step, reading: Reading) -> Draw | None:
    is_drawn = step.traits & _IS_RANDOM and not is_unlike_choice(reading)
    return Draw(step.op.name, True) if is_drawn else None


def _is_copied_in_reference(step: Step, reading: Reading) -> bool:
    """Whether the reference passes its input on, as Dropout does in inference."""
    std, step_size = reading.stats.reference.std, thresholds.FLOAT32_STEP
    return any(math.isclose(x.stats.reference.std, std, rel_tol=step_size) for x in step.inputs[:1])


def _has_same_spread(result: Reading) -> bool:
    """Whether many values changed, and the mean and the spread stayed as they were."""
    stats, ours, theirs = result.stats, result.stats.actual, result.stats.reference
    # The difference of two draws varies twice as much as one, and a spread twice as much as a mean.
    slack = 2 * (thresholds.by_chance(stats.count) - 1) + thresholds.DRAW_CHANGE
    shift = max(abs(ours.mean - theirs.mean), abs(ours.std - theirs.std) / 2)
    # Dropout scales up what it keeps, so zeros are never all of its difference.
    noise = thresholds.NOISE_BESIDE_ZEROS * result.tolerance.error
    only_loses = math.isclose(stats.lost_rms, stats.rms_error, rel_tol=noise)
    if only_loses and stats.count >= thresholds.TELLING:
        return False
    return shift <= slack * theirs.rms and stats.rms_error > thresholds.DRAW_CHANGE * theirs.std
