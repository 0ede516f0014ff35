"""Weak evidence: an operator that cannot be replayed, judged by how much its error grew."""

from __future__ import annotations

import math

from opdiff.core import thresholds
from opdiff.core.optypes import Trait, traits
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.diagnosis.tolerance.one_tensor import is_rescaled, is_stuck, lost_values


def bound(step: Step, result: Reading, is_strict: bool) -> Levels:
    """The most error that a sound operator of this type gives, from these inputs.

    `is_strict` is for a result that has just left the tolerance, which is evidence too.
    """
    return bounds(step, result, is_strict)[0]


def bounds(step: Step, result: Reading, is_strict: bool) -> tuple[Levels, float]:
    """`bound`, and the error that it would allow if it were strict."""
    op, passed = step.op, step.inherited.times(_amplification(step, result))
    is_simple = not (step.span or step.products_in_span) and len(op.original_names) <= 1
    is_bounded = step.traits & Trait.MOVES or (is_simple and traits(op.type) & Trait.GENTLE)
    growth = thresholds.GRADUAL_GROWTH if is_strict or is_bounded else thresholds.GROWTH
    slack = thresholds.by_chance(result.stats.count) * math.sqrt(1 + len(step.span))
    growth *= slack
    is_copy = step.traits & Trait.MOVES and not result.stats.summarised  # it adds one rounding
    least = (thresholds.GRADUAL_GROWTH if is_copy else thresholds.GROWTH) * result.tolerance.step
    least_bias = least
    if step.traits & Trait.MATRIX:
        least = least_bias = max(least, thresholds.FLOORS * result.tolerance.matrix_step)
        # Where large terms cancel, their rounding grows. But it has no gain, and no mean.
        if _is_plain_product(step, result):
            least_bias = thresholds.FLOORS * result.tolerance.matrix_step
        if not result.divergence:
            # Each product of a gap may add as much. A long gap is a network, with its tolerance.
            tolerance, is_long = result.tolerance, len(step.span) >= thresholds.TELLING
            depth = math.inf if is_long else 1 + step.products_in_span
            least = max(least, min(depth * least, tolerance.error))
            least_bias = max(least_bias, min(depth * least_bias, tolerance.bias))
    error = max(growth * passed.error, least)
    allowed = Levels(
        error=error,
        bias=max(growth * passed.error / thresholds.PART + 2 * passed.bias, least_bias),
        peak=max(2 * growth * max(passed.error, passed.peak), thresholds.GROWTH * least),
        # A product spreads one element over a slice. A faint slice shows only the usual noise.
        slice=growth * max(passed.slice, passed.peak, error) if is_strict else math.inf,
    )
    return allowed, max(thresholds.GRADUAL_GROWTH * slack * passed.error, least)


def _is_plain_product(step: Step, result: Reading) -> bool:
    is_more = step.span or step.products_in_span or step.traits & (Trait.APPROXIMATED | Trait.SUMS)
    is_telling = result.stats.count >= thresholds.TELLING**2 and not result.stats.summarised
    return bool(traits(step.op.type) & Trait.MATRIX and is_telling and not is_more)


def is_unlike_noise(step: Step, result: Reading) -> bool:
    """Whether it has what no growth of noise makes: NaN, stuck values, or zeros for values."""
    stats, tolerance = result.stats, result.tolerance
    if stats.nonfinite_mismatches or is_stuck(stats, tolerance):
        return True
    if step.traits & Trait.CHOOSES or not lost_values(stats, tolerance):
        return False
    # After ReLU, zeros stand for the values that the noise carried below zero.
    noise = bound(step, result, is_strict=True).peak * stats.reference.rms
    return stats.lost_max > noise or stats.lost_rms > stats.rms_error * (1 - 1 / thresholds.GROWTH)


def is_unlike_choice(result: Reading) -> bool:
    """Another choice, or other random numbers, make no NaN and no even gain."""
    stats = result.stats
    is_even = stats.typical_error * thresholds.TELLING > stats.peak_error
    # Values that have nothing in common with the reference fit a gain near 0.
    is_gain = is_rescaled(stats, result.tolerance) and abs(stats.cosine or 0) > 1 - thresholds.GROSS
    return bool(stats.nonfinite_mismatches) or (
        is_gain and is_even and stats.count >= thresholds.TELLING
    )


def is_within_choice(step: Step, result: Reading) -> bool:
    """Noise flips a share of the choices that is about its own size, and makes no new values."""
    stats, limit = result.stats, thresholds.GROWTH * step.inherited.error
    if is_unlike_choice(result):
        return False
    if not result.is_float:
        return stats.differing <= max(limit * stats.count, 1)
    ours, theirs = stats.actual.peak, stats.reference.peak
    return ours <= 2 * theirs and result.levels.error**2 <= max(limit, 1 / stats.count)


def looks_random(result: Reading, is_source: bool) -> bool:
    """Other random numbers change much, and leave the mean and the spread as they were."""
    stats, ours, theirs = result.stats, result.stats.actual, result.stats.reference
    if is_unlike_choice(result):
        return False
    if not is_source:
        return True
    slack = 2 * (thresholds.by_chance(stats.count) - 1) + thresholds.GROSS / 2
    shift = max(abs(ours.mean - theirs.mean), abs(ours.std - theirs.std) / 2)
    # Dropout scales up what it keeps, so zeros are never all of its difference.
    only_loses = math.isclose(stats.lost_rms, stats.rms_error, rel_tol=result.tolerance.error / 2)
    if only_loses and stats.count >= thresholds.TELLING:
        return False
    return shift <= slack * theirs.rms and stats.rms_error > thresholds.GROSS / 2 * theirs.std


def _amplification(step: Step, result: Reading) -> float:
    """What this type must do to a relative error, for these values."""
    kind, inherited = step.traits, step.inherited
    size = (result.stats.unmasked or result.stats).reference.rms
    if not (inherited.error and size):
        return 1.0
    absolute = step.absolute_error
    if result.stats.summarised:  # the last of its inputs is only the worst tensor so far
        sizes = (each.stats.reference.rms for each in step.inputs[:-1] if each.is_float)
        absolute = inherited.error * max(sizes, default=size)
    errors = [inherited.error]
    if kind & Trait.SUMS:
        terms = max(each.stats.count for each in step.inputs) / result.stats.count
        absolute *= math.sqrt(max(terms, 1))
    if kind & Trait.GENTLE and not kind & Trait.MATRIX:
        errors.append(absolute / size)
    if kind & Trait.EXPONENTIAL:
        errors.append(absolute)
    if kind & Trait.LOCATES:
        extent = max(n for each in (result, *step.inputs) for n in each.shape or (1,))
        errors.append(inherited.error * extent / thresholds.GRADUAL_GROWTH)
    if kind & Trait.NORMALISES:
        errors += [x.stats.rms_error / (x.stats.reference.std or math.inf) for x in step.inputs[:1]]
    if result.stats.summarised and result.stats.count < thresholds.TELLING:
        # A few long sums may cancel, and there are no values to tell.
        terms = math.prod(step.inputs[0].shape) / max(math.prod(result.shape), 1)
        errors.append(inherited.error * math.sqrt(terms))
    if kind & Trait.PICKS:  # it can keep just the worst part of its input
        errors += [inherited.peak, inherited.slice]
    return max(errors) / inherited.error
