"""Weak evidence: an operator that cannot be replayed, judged by how much its error grew."""

from __future__ import annotations

import math

from opdiff.core import thresholds
from opdiff.core.optypes import Trait, traits
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.ruling import Evidence
from opdiff.diagnosis.standing import Standing
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.diagnosis.tolerance.one_tensor import is_rescaled, is_stuck, lost_values

_AFTER_CHANGE = Standing.AFTER_FAULT | Standing.AFTER_CHOICE | Standing.AFTER_DRIFT


def evidence_of(step: Step, result: Reading, standing: Standing) -> Evidence:
    """The result's error over the most that a sound operator makes of its inputs' error."""
    inherits, is_after_fault = standing & Standing.INHERITS, standing & Standing.AFTER_FAULT
    if inherits and not is_after_fault:  # after a choice, the size of the error says nothing
        return Evidence("growth", math.inf if is_unlike_choice(result) else 0.0)
    # A fault's error is not noise: it can hide within the tolerance, then show again.
    # And a module's code is many operators, so only a gross error there says anything.
    is_new = result.divergence and not standing & _AFTER_CHANGE and not step.is_module
    # A summary that is past only the tolerance for a gain is left to `norms`.
    is_slight = result.stats.summarised and result.levels.error <= result.tolerance.error
    allowed, gradual = _bounds(step, result, bool(is_new) and not is_slight)
    if result.divergence and not inherits and is_unlike_noise(step, result):
        return Evidence("growth", math.inf)
    smallest = min(allowed.error, max(result.tolerance.error, gradual))
    return Evidence("growth", result.levels.over(allowed), smallest)


def bound(step: Step, result: Reading, is_strict: bool) -> Levels:
    """The most error that a sound operator of this type gives, from these inputs.

    `is_strict` is for a result that has just left the tolerance, which is evidence too.
    """
    return _bounds(step, result, is_strict)[0]


def least_growth() -> float:
    """The share of its inputs' error that `bound` allows any operator, in any of its levels."""
    return thresholds.GRADUAL_GROWTH * thresholds.BIAS_SHARE


def _bounds(step: Step, result: Reading, is_strict: bool) -> tuple[Levels, float]:
    """`bound`, and the error that it would allow if it were strict."""
    op, passed = step.op, step.inherited.times(_amplification(step, result))
    if step.is_module and step.traits & Trait.UPDATES:
        # An optimiser may divide by a gradient's size, so noise near zero flips whole steps.
        passed = passed._replace(error=max(passed.error, math.sqrt(passed.error)))
    is_simple = not (step.span or step.products_in_span) and len(op.original_names) <= 1
    is_bounded = step.traits & Trait.MOVES or (is_simple and traits(op.type) & Trait.GENTLE)
    growth = thresholds.GRADUAL_GROWTH if is_strict or is_bounded else thresholds.GROWTH
    slack = thresholds.by_chance(result.stats.count) * math.sqrt(1 + len(step.span))
    growth *= slack
    is_copy = step.traits & Trait.MOVES and not result.stats.summarised  # it adds one rounding
    rounding = step.finer or result.tolerance
    least = (thresholds.COPY_ROUNDINGS if is_copy else thresholds.OWN_ROUNDINGS) * rounding.step
    least_bias = least
    if step.traits & Trait.MATRIX:
        least = least_bias = max(least, thresholds.FLOORS * rounding.matrix_step)
        # Where large terms cancel, their rounding grows. But it has no gain, and no mean.
        if _is_plain_product(step, result):
            least_bias = thresholds.FLOORS * rounding.matrix_step
        if not result.divergence:
            # Each product of a gap may add as much. A long gap is a network, with its tolerance.
            tolerance, is_long = result.tolerance, len(step.span) >= thresholds.LONG_GAP
            depth = math.inf if is_long else 1 + step.products_in_span
            least = max(least, min(depth * least, tolerance.error))
            least_bias = max(least_bias, min(depth * least_bias, tolerance.bias))
    error = max(growth * passed.error, least)
    bias = growth * passed.error * thresholds.BIAS_SHARE + thresholds.BIAS_GROWTH * passed.bias
    peak = thresholds.PEAK_GROWTH * growth * max(passed.error, passed.peak)
    allowed = Levels(
        error=error,
        bias=max(bias, least_bias),
        peak=max(peak, thresholds.ROUNDING_PEAK * least),
        # A product spreads one element over a slice. A faint slice shows only the usual noise.
        slice=growth * max(passed.slice, passed.peak, error) if is_strict else math.inf,
    )
    return allowed, max(thresholds.GRADUAL_GROWTH * slack * passed.error, least)


def _is_plain_product(step: Step, result: Reading) -> bool:
    is_more = step.span or step.products_in_span or step.traits & (Trait.APPROXIMATED | Trait.SUMS)
    is_telling = result.stats.count >= thresholds.BIAS_ELEMENTS and not result.stats.summarised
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
    return stats.lost_max > noise or stats.lost_rms > stats.rms_error * thresholds.ZEROS_ALONE


def is_unlike_choice(result: Reading) -> bool:
    """Whether it has what no other choice or random draw makes: NaN, or an even gain."""
    stats = result.stats
    is_even = stats.typical_error * thresholds.EVEN_ERROR > stats.peak_error
    # Values that have nothing in common with the reference fit a gain near 0.
    is_gain = (
        is_rescaled(stats, result.tolerance) and abs(stats.cosine or 0) > thresholds.GAIN_COSINE
    )
    return bool(stats.nonfinite_mismatches) or (
        is_gain and is_even and stats.count >= thresholds.TELLING
    )


def is_bounded(step: Step) -> bool:
    """Whether its inputs' error limits its own. Error in a few elements or in indices does not."""
    assert step.reading
    stats = step.reading.stats
    is_moderate = step.inherited.peak <= 1 and step.inherited.error <= thresholds.GROSS
    are_values = all(each.is_float for each in step.diverging_inputs)
    has_size = (stats.unmasked or stats).reference.rms > 0  # a mask has none
    return is_moderate and has_size and are_values and not step.traits & Trait.CHOOSES


def sums_to_zero(step: Step) -> bool:
    """Whether it is a bias's gradient that is zero by construction, as before BatchNorm."""
    result = step.reading
    if not (step.traits & Trait.SUMS and result and step.diverges and len(result.shape) == 1):
        return False
    count = result.stats.count
    terms = (x.stats for x in step.inputs if count in x.shape and count < x.stats.count)
    # Which input is the gradient is not known, so take the size that allows the least.
    usual = min((x.reference.rms * math.sqrt(x.count / count) for x in terms), default=0.0)
    return result.stats.reference.rms < thresholds.CANCELLED * usual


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
        # The bound multiplies this by the growth again, and the extent is already the most.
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
