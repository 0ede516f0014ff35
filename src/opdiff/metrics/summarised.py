"""Two summaries to the figures that two tensors would give, as far as four numbers can."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opdiff.core import thresholds
from opdiff.core.stats import Side, Stats
from opdiff.core.summaries import Summary
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.metrics.measure import MASK_LEVEL, measure

_FILL = -1e9  # no activation is this low, so it is a mask's
_SPREADS = 8  # standard deviations from the least of many values to the largest
_UNKNOWN = Summary()


def summary_of(view: View) -> Summary:
    """Of the logical tensor. Where there are values, they are more exact than what a dump says."""
    tensor, count = view.tensor, math.prod(view.shape)
    if not tensor.has_values:
        stated = tensor.summary or _UNKNOWN
        is_padded = stated.mean and tensor.shape is not view.shape and tensor.size > count > 0
        return (
            stated._replace(mean=(stated.mean or 0) * tensor.size / count) if is_padded else stated
        )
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
        tops and max(tops),
        lows and min(lows),
        means and sum(mean * n for mean, n in zip(means, sizes, strict=True)) / sum(sizes),
        norms and math.hypot(*norms),
    )


def compare_summaries(actual: View, reference: View) -> Stats | None:
    """None if the two have no figure in common."""
    ours, theirs = summary_of(actual), summary_of(reference)
    count = max(math.prod(actual.shape), 1)
    if ours.max is None or ours.min is None or theirs.max is None or theirs.min is None:
        is_same = ours.checksum and ours.checksum == theirs.checksum
        return _stats(count, _NOTHING, _NOTHING, 0.0, 1.0, 0.0) if is_same else None
    tops, lows = [ours.max, theirs.max], [ours.min, theirs.min]
    if actual.recipe.stored_shape is not actual.shape and _has_padding(actual, reference):
        tops, lows = [max(x, 0) for x in tops], [min(x, 0) for x in lows]
    means, norms = _both(ours.mean, theirs.mean), _both(ours.norm, theirs.norm)
    if lows[0] <= MASK_LEVEL >= lows[1] and _is_mask(*lows, reference.tensor.dtype.largest):
        lows, means, norms = tops, None, None
    if not math.isfinite(sum(tops) + sum(lows)):
        return _nonfinite(count, tops, lows)
    root = math.sqrt(count)
    spreads = [top / _SPREADS - low / _SPREADS for top, low in zip(tops, lows, strict=True)]
    centres = means or [top / 2 + low / 2 for top, low in zip(tops, lows, strict=True)]
    if norms:
        spreads = [_leg(norm / root, mean) for norm, mean in zip(norms, centres, strict=True)]
    mine = Side(centres[0] if means else centres[1], spreads[0], lows[0], tops[0], 0, 0)
    other = Side(centres[1], spreads[1], lows[1], tops[1], 0, 0)
    size, apart = other.rms, (abs(tops[0] - tops[1]), abs(lows[0] - lows[1]))
    if not size:
        return _stats(count, mine, other, None if max(apart) else 0.0, 1.0, max(apart))
    gain = norms[0] / norms[1] if norms and norms[1] else 1.0
    # A long sum of squares in float32 comes out too small, and differently on each device.
    gain -= math.copysign(min(abs(gain - 1), count * thresholds.NORM_DRIFT), gain - 1)
    peak = max(apart[0] / (abs(tops[1]) + size), apart[1] / (abs(lows[1]) + size))
    # Noise moves an extreme more than the norm, and the mean less.
    offset = abs(mine.mean - other.mean) / size
    error = max(abs(gain - 1), offset * thresholds.PART, peak / thresholds.PART)
    # A few very large values can make up the whole norm.
    largest = max(tops[1], -lows[1])
    carrying = min(count, math.ceil(count * (size / largest) ** 2)) if largest > size else count
    is_stuck = max(tops[0], -lows[0]) == actual.tensor.dtype.largest and max(apart) > 0
    return _stats(carrying, mine, other, error, gain, max(apart), is_stuck)


_NOTHING = Side(0.0, 0.0, 0.0, 0.0, 0, 0)


def _both(one: float | None, other: float | None) -> list[float] | None:
    """A mean or a norm can overflow its dtype, although no value does."""
    if one is None or other is None or not math.isfinite(one - other):
        return None
    return [one, other]


def _leg(hypotenuse: float, other: float) -> float:
    return math.sqrt(max((hypotenuse - other) * (hypotenuse + other), 0))


def _has_padding(*views: View) -> bool:
    """A device's summary covers the zeros that pad its layout."""
    return any(not x.tensor.has_values and x.tensor.size > math.prod(x.shape) for x in views)


def _is_mask(ours: float, theirs: float, largest: float) -> bool:
    """-inf on the device, against an ordinary value, is an overflow."""
    return theirs <= max(_FILL, -largest / 2) or -math.inf < ours <= _FILL


def _nonfinite(count: int, tops: list[float], lows: list[float]) -> Stats:
    """How many there are is not known: 1 stands for some."""
    marks = [
        (math.isnan(top) or math.isnan(low), top == math.inf, low == -math.inf)
        for top, low in zip(tops, lows, strict=True)
    ]
    sides = (Side(0.0, 0.0, 0.0, 0.0, int(nan), int(any(infs))) for nan, *infs in marks)
    if marks[0] == marks[1]:
        return _stats(count, next(sides), next(sides), 0.0, 1.0, 0.0, finite=0)
    return _stats(count, next(sides), next(sides), None, 1.0, 0.0, finite=0)


def _stats(
    count: int,
    ours: Side,
    theirs: Side,
    error: float | None,
    gain: float,
    apart: float,
    is_stuck: bool = False,
    finite: int | None = None,
) -> Stats:
    """Each extreme's change is taken as a sample of the elements' error."""
    level, is_broken = error or 0.0, finite == 0 and error is None
    absolute = level * theirs.rms
    return Stats(
        count=count,
        finite=count if finite is None else finite,
        differing=int(error != 0),
        nonfinite_mismatches=int(is_broken),
        first_nonfinite_mismatch=() if is_broken else None,
        saturated=int(is_stuck),
        actual=ours,
        reference=theirs,
        cosine=None,
        max_abs_error=apart,
        accumulated_relative_error=0.0,
        relative_error=error,
        kl_divergence=None,
        mean_abs_error=absolute,
        rms_error=absolute,
        max_relative_error=level,
        mean_relative_error=level,
        gain=gain,
        peak_error=level,
        typical_error=level,
        lost_rms=0.0,
        lost_max=0.0,
        worst_element=None,
        worst_slice=None,
        worst_dense_slice=None,
        summarised=True,
    )
