"""Two summaries to the figures that two tensors would give, as far as four numbers can."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.stats import Side, Stats
from opdiff.core.summaries import Summary
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.metrics.measure import MASK_LEVEL, measure

_FILL = -1e9  # no activation is this low, so it is a mask's
_SPREADS = 8  # standard deviations from the least of many values to the largest
_HUGE = 1e20  # errors stop here, so that they can be squared
_UNKNOWN = Summary()

Figures = tuple[float, float, float, float, int, int]  # the fields of a `Side`
_NOTHING: Figures = (0.0, 0.0, 0.0, 0.0, 0, 0)


class Gap(NamedTuple):
    """How far apart two summaries are."""

    error: float | None  # relative; None where no figure describes it
    carriers: int  # the least number of elements that carry the norm
    ours: Figures = _NOTHING
    theirs: Figures = _NOTHING
    gain: float = 1.0
    apart: float = 0.0  # the larger change of an extreme


def summary_of(view: View) -> Summary:
    """Of the logical tensor. Where there are values, they are more exact than what a dump says."""
    tensor, count = view.tensor, math.prod(view.shape)
    if not tensor.has_values:
        stated = tensor.summary or _UNKNOWN
        if stated.mean and _is_padded(view):
            return stated._replace(mean=stated.mean * tensor.size / count)
        return stated
    side = measure(view, view).actual
    if side.nan:
        return Summary(math.nan, math.nan)
    if side.inf:
        values = view.read()
        return Summary(float(values.max()), float(values.min()))
    return Summary(side.max, side.min, side.mean, side.rms * math.sqrt(count))


def joined_summary(parts: Sequence[Tensor]) -> Summary | None:
    """Of all the parts' values together."""
    if not all(known := [part.summary for part in parts]):
        return None
    tops, lows, means, norms, _ = (
        None if None in column else column for column in zip(*filter(None, known), strict=True)
    )
    sizes = [part.size for part in parts]
    if tops and any(map(math.isnan, tops)):
        return Summary(math.nan, math.nan)
    return Summary(
        max(tops) if tops else None,
        min(lows) if lows else None,
        sum(map(mul, means, sizes)) / sum(sizes) if means else None,
        math.hypot(*norms) if norms else None,
    )


def gap_between(ours: Summary, theirs: Summary, count: int, largest: float) -> Gap | None:
    """None if the two have no figure in common. `largest` is that of the reference's dtype.

    Each extreme's change is taken as a sample of the elements' error.
    """
    top, low, mean, norm, checksum = ours
    their_top, their_low, their_mean, their_norm, their_checksum = theirs
    if top is None or low is None or their_top is None or their_low is None:
        return Gap(0.0, count) if checksum and checksum == their_checksum else None
    if low <= MASK_LEVEL >= their_low and _is_mask(low, their_low, largest):
        low, their_low, mean, norm = top, their_top, None, None
    if not math.isfinite(top - their_top + low - their_low):
        mine, other = _nonfinite(top, low), _nonfinite(their_top, their_low)
        return Gap(0.0 if mine == other else None, count, mine, other)
    # A mean or a norm can overflow its dtype, although no value does.
    if mean is None or their_mean is None or not math.isfinite(mean - their_mean):
        mean = their_mean = their_top / 2 + their_low / 2
    if norm is None or their_norm is None or not math.isfinite(norm - their_norm):
        spread, their_spread = (top - low) / _SPREADS, (their_top - their_low) / _SPREADS
        drift = 0.0
    else:
        root = math.sqrt(count)
        spread, their_spread = _leg(norm / root, mean), _leg(their_norm / root, their_mean)
        drift = norm / their_norm - 1 if their_norm else 0.0
        # A long sum of squares in float32 comes out too small, and differently on each device.
        drift = math.copysign(max(abs(drift) - count * thresholds.NORM_DRIFT, 0), drift)
    sides = (mean, spread, low, top, 0, 0), (their_mean, their_spread, their_low, their_top, 0, 0)
    size, above = math.hypot(their_mean, their_spread), abs(top - their_top)
    apart = max(above, below := abs(low - their_low))
    if not size:
        return Gap(None if apart else 0.0, count, *sides, 1.0, apart)
    peak = max(above / (abs(their_top) + size), below / (abs(their_low) + size))
    # Noise moves an extreme more than the norm, and the mean less.
    offset = abs(mean - their_mean) / size
    error = max(abs(drift), offset / thresholds.BIAS_SHARE, peak / thresholds.PART)
    if (reach := max(their_top, -their_low)) > size:
        count = max(int(count * (size / reach) ** 2), 1)
    return Gap(min(error, _HUGE), count, *sides, min(abs(1 + drift), _HUGE), apart)


def even_change(change: float, apart: float, step: float) -> float:
    """The part of a norm's change that neither its own rounding nor a few large values explain.

    `apart` is the change of an extreme. Like `change`, it is relative to the norm.
    """
    return max(change - step - apart * math.sqrt(thresholds.PART), 0.0)


def compare_summaries(actual: View, reference: View) -> Stats | None:
    ours, theirs = summary_of(actual), summary_of(reference)
    if _is_padded(actual) or _is_padded(reference):
        ours, theirs = _with_zero(ours), _with_zero(theirs)
    count = max(math.prod(actual.shape), 1)
    if not (gap := gap_between(ours, theirs, count, reference.tensor.dtype.largest)):
        return None
    mine, other = Side(*gap.ours), Side(*gap.theirs)
    is_finite = not (mine.nan or mine.inf or other.nan or other.inf)
    level, is_broken = gap.error or 0.0, not is_finite and gap.error is None
    absolute = level * other.rms
    return Stats(
        count=gap.carriers,
        finite=gap.carriers * is_finite,
        differing=int(gap.error != 0),
        nonfinite_mismatches=int(is_broken),
        first_nonfinite_mismatch=() if is_broken else None,
        saturated=int(gap.apart > 0 and mine.peak == actual.tensor.dtype.largest),
        actual=mine,
        reference=other,
        cosine=None,
        max_abs_error=gap.apart,
        accumulated_relative_error=0.0,
        relative_error=gap.error,
        kl_divergence=None,
        mean_abs_error=absolute,
        rms_error=absolute,
        max_relative_error=level,
        mean_relative_error=level,
        gain=gap.gain,
        peak_error=level,
        typical_error=level,
        lost_rms=0.0,
        lost_max=0.0,
        worst_element=None,
        worst_slice=None,
        worst_dense_slice=None,
        summarised=True,
    )


def _leg(hypotenuse: float, other: float) -> float:
    return math.sqrt(max((hypotenuse - other) * (hypotenuse + other), 0))


def _is_padded(view: View) -> bool:
    """A device's summary covers the zeros that pad its layout."""
    tensor = view.tensor
    return (
        not tensor.has_values and tensor.layout != "ND" and tensor.size > math.prod(view.shape) > 0
    )


def _with_zero(summary: Summary) -> Summary:
    top, low = summary[:2]
    return summary._replace(max=top and max(top, 0), min=low and min(low, 0))


def _is_mask(ours: float, theirs: float, largest: float) -> bool:
    """-inf on the device, against an ordinary value, is an overflow."""
    return theirs <= max(_FILL, -largest / 2) or -math.inf < ours <= _FILL


def _nonfinite(top: float, low: float) -> Figures:
    """How many there are is not known: 1 stands for some."""
    is_nan = math.isnan(top) or math.isnan(low)
    return 0.0, 0.0, 0.0, 0.0, int(is_nan), math.isinf(top) + math.isinf(low)
