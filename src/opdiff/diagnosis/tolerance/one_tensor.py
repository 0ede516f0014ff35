"""Whether one tensor is further from its reference than its precision explains."""

from __future__ import annotations

import math

from opdiff.core import thresholds
from opdiff.core.messages import Message
from opdiff.core.stats import Slice, Stats
from opdiff.diagnosis.tolerance.settings import Tolerance


def judge(stats: Stats, tolerance: Tolerance, exact: bool = False) -> str | None:
    """Why the tensor diverges, or None if it agrees. `exact` is for integers and booleans."""
    if not stats.differing:
        return None
    if (first := stats.first_nonfinite_mismatch) is not None:
        wrong = stats.nonfinite_mismatches
        return Message("judge.nonfinite", wrong=wrong, count=stats.count, index=first)
    if exact:
        return Message("judge.unequal", wrong=stats.differing, count=stats.count)
    # Each field is read once: they are unpacked on the way, for every tensor of a run.
    error, gain, reference = stats.relative_error, stats.gain, stats.reference
    if error is None or gain is None or not (size := reference.rms):
        return Message("judge.zero_reference")
    if is_stuck(stats, tolerance):
        limit = stats.actual.peak
        return Message("judge.stuck", wrong=stats.saturated, count=stats.count, limit=limit)
    bias = _bias_allowed(stats, tolerance)
    if _is_gain(error, gain, bias):
        return Message("judge.gain", gain=gain)
    if not error <= tolerance.error:
        return Message("judge.error", error=error, allowed=tolerance.error)
    # Noise that ReLU or rounding clips also shrinks the gain, by about the error's square.
    if abs(gain - 1) > bias + error**2:
        return Message("judge.gain_and_more", gain=gain)
    if abs(offset := stats.actual.mean - reference.mean) > bias * size:
        return Message("judge.offset", offset=offset)
    part, faint = stats.worst_dense_slice, tolerance.faint(size)
    fault = _zeroed_slice(part, faint) or _lost(stats, tolerance, size)
    if fault := fault or _local_fault(stats, tolerance, part, faint):
        return fault
    # Huge mask values that are right would drown any error in the rest.
    return judge(stats.unmasked, tolerance) if stats.unmasked else None


def is_stuck(stats: Stats, tolerance: Tolerance) -> bool:
    """Whether values stop at their dtype's limit, where the reference goes clearly further."""
    return bool(stats.saturated) and stats.reference.peak > stats.actual.peak * (1 + tolerance.bias)


def is_rescaled(stats: Stats, tolerance: Tolerance) -> bool:
    """Whether a wrong gain is nearly all of the error."""
    error, gain, bias = stats.relative_error, stats.gain, _bias_allowed(stats, tolerance)
    return error is not None and gain is not None and _is_gain(error, gain, bias)


def _is_gain(error: float, gain: float, allowed: float) -> bool:
    off = abs(gain - 1)
    return off > allowed and off > thresholds.GAIN_ALONE * math.sqrt(max(error**2 - off**2, 0))


def lost_values(stats: Stats, tolerance: Tolerance) -> str | None:
    """Where zeros stand in place of values, if they do. Noise makes none."""
    part, size = stats.worst_dense_slice, stats.reference.rms
    return _zeroed_slice(part, tolerance.faint(size)) or _lost(stats, tolerance, size)


def _zeroed_slice(part: Slice | None, faint: float) -> str | None:
    if part and part.error_rms > faint and _is_zeroed(part):
        return Message("judge.slice", index=part.index, axis=part.axis, error=1.0)
    return None


def _lost(stats: Stats, tolerance: Tolerance, size: float) -> str | None:
    is_large = stats.lost_max > thresholds.LOST_SIZE * tolerance.error * size
    if is_large and stats.lost_rms > thresholds.LOST_SHARE * stats.rms_error:
        return Message("judge.lost", largest=stats.lost_max)
    return None


def slice_error(part: Slice | None, faint: float) -> float:
    """A slice's error over its own size, or 0 if it is too short or too faint to tell."""
    if part is None or not part.reference_rms or part.error_rms <= faint:
        return 0.0
    is_telling = part.count >= thresholds.TELLING or _is_zeroed(part)
    return part.error_rms / part.reference_rms if is_telling else 0.0


def _bias_allowed(stats: Stats, tolerance: Tolerance) -> float:
    """The gain or offset that is allowed. In a few elements, it cannot be told from noise."""
    return tolerance.bias if stats.count >= thresholds.TELLING else tolerance.error


def _is_zeroed(part: Slice) -> bool:
    return math.isclose(part.error_rms, part.reference_rms, rel_tol=1e-5)


def _local_fault(
    stats: Stats, tolerance: Tolerance, part: Slice | None, faint: float
) -> str | None:
    """A slice or an element that is far off, although it hardly moves the whole tensor's error."""
    error, allowed = slice_error(part, faint), thresholds.PART * tolerance.error
    if part and error > thresholds.SLICE * tolerance.error:
        return Message("judge.slice", index=part.index, axis=part.axis, error=error)
    peak = stats.peak_error
    towers = peak > allowed and peak > thresholds.TOWERS * stats.typical_error
    if (towers or peak > thresholds.PEAK * tolerance.error) and (worst := stats.worst_element):
        return Message(
            "judge.element", index=worst.index, actual=worst.actual, reference=worst.reference
        )
    return None
