"""Whether one tensor is further from its reference than its precision explains."""

from __future__ import annotations

import math

from opdiff.core import thresholds
from opdiff.core.messages import Message
from opdiff.core.stats import Slice, Stats
from opdiff.diagnosis.tolerances import Tolerance


def judge(stats: Stats, tolerance: Tolerance, exact: bool = False) -> str | None:
    """Why the tensor diverges, or None if it agrees. `exact` is for integers and booleans."""
    if not stats.differing:
        return None
    if stats.first_nonfinite_mismatch is not None:
        wrong, first = stats.nonfinite_mismatches, stats.first_nonfinite_mismatch
        return Message("judge.nonfinite", wrong=wrong, count=stats.count, index=first)
    if exact:
        return Message("judge.unequal", wrong=stats.differing, count=stats.count)
    error, size = stats.relative_error, stats.reference.rms
    if error is None or stats.gain is None or not size:
        return Message("judge.zero_reference")
    if is_stuck(stats, tolerance):
        limit = stats.actual.peak
        return Message("judge.stuck", wrong=stats.saturated, count=stats.count, limit=limit)
    if is_rescaled(stats, tolerance):
        return Message("judge.gain", gain=stats.gain)
    if not error <= tolerance.error:
        return Message("judge.error", error=error, allowed=tolerance.error)
    # Noise that ReLU or rounding clips also shrinks the gain, by about the error's square.
    bias = _bias_allowed(stats, tolerance)
    if abs(stats.gain - 1) > bias + error**2:
        return Message("judge.gain_and_more", gain=stats.gain)
    if abs(offset := stats.actual.mean - stats.reference.mean) > bias * size:
        return Message("judge.offset", offset=offset)
    if fault := lost_values(stats, tolerance) or _local_fault(stats, tolerance):
        return fault
    # Huge mask values that are right would drown any error in the rest.
    return judge(stats.unmasked, tolerance) if stats.unmasked else None


def is_stuck(stats: Stats, tolerance: Tolerance) -> bool:
    """Whether values stop at their dtype's limit, where the reference goes clearly further."""
    ours, theirs = stats.actual.peak, stats.reference.peak
    return bool(stats.saturated) and theirs > ours * (1 + tolerance.bias)


def is_rescaled(stats: Stats, tolerance: Tolerance) -> bool:
    """Whether a wrong gain is nearly all of the error."""
    if stats.gain is None or stats.relative_error is None:
        return False
    off = abs(stats.gain - 1)
    rest = math.sqrt(max(stats.relative_error**2 - off**2, 0))
    return off > _bias_allowed(stats, tolerance) and off > thresholds.GRADUAL_GROWTH * rest


def lost_values(stats: Stats, tolerance: Tolerance) -> str | None:
    """Zeros in place of values. Noise makes none."""
    part, size = stats.worst_dense_slice, stats.reference.rms
    if part and part.error_rms > tolerance.faint(size) and _is_zeroed(part):
        return Message("judge.slice", index=part.index, axis=part.axis, error=1.0)
    is_most = 2 * stats.lost_rms > stats.rms_error
    if is_most and stats.lost_max > thresholds.PART / 2 * tolerance.error * size:
        return Message("judge.lost", largest=stats.lost_max)
    return None


def slice_error(part: Slice | None, faint: float) -> float:
    """A slice's error over its own size, or 0 if it is too short or too faint to tell."""
    if part is None or not part.reference_rms or part.error_rms <= faint:
        return 0.0
    is_telling = part.count >= thresholds.TELLING or _is_zeroed(part)
    return part.error_rms / part.reference_rms if is_telling else 0.0


def _bias_allowed(stats: Stats, tolerance: Tolerance) -> float:
    """The error of a few elements cannot be told from a bias."""
    return tolerance.bias if stats.count >= thresholds.TELLING else tolerance.error


def _is_zeroed(part: Slice) -> bool:
    return math.isclose(part.error_rms, part.reference_rms, rel_tol=1e-5)


def _local_fault(stats: Stats, tolerance: Tolerance) -> str | None:
    """Errors too few, or in values too small, to move the whole tensor's."""
    part, allowed = stats.worst_dense_slice, thresholds.PART * tolerance.error
    error = slice_error(part, tolerance.faint(stats.reference.rms))
    if part and error > 2 * allowed:
        return Message("judge.slice", index=part.index, axis=part.axis, error=error)
    peak, worst = stats.peak_error, stats.worst_element
    towers = peak > max(allowed, thresholds.TOWERS * stats.typical_error)
    if worst and (towers or peak > thresholds.PEAK * tolerance.error):
        return Message(
            "judge.element", index=worst.index, actual=worst.actual, reference=worst.reference
        )
    return None
