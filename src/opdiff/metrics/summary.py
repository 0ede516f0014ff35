"""The kernel's sums to the statistics that people read."""

import math

from opdiff.core.layouts import Shape
from opdiff.core.packed_stats import packed
from opdiff.core.stats import Side, Stats
from opdiff.metrics import slots as s
from opdiff.metrics.walks import Walk

_NO_VALUES = Side(0.0, 0.0, 0.0, 0.0, 0, 0)
EMPTY = Stats(
    count=0,
    finite=0,
    differing=0,
    nonfinite_mismatches=0,
    first_nonfinite_mismatch=None,
    saturated=0,
    actual=_NO_VALUES,
    reference=_NO_VALUES,
    cosine=1.0,
    max_abs_error=0.0,
    accumulated_relative_error=0.0,
    relative_error=0.0,
    kl_divergence=0.0,
    mean_abs_error=0.0,
    rms_error=0.0,
    max_relative_error=0.0,
    mean_relative_error=0.0,
    gain=None,
    peak_error=0.0,
    typical_error=0.0,
    lost_rms=0.0,
    lost_max=0.0,
    worst_element=None,
    worst_slice=None,
    worst_dense_slice=None,
)


def summarise(t: list[float], walk: Walk, rank: int) -> Stats:
    """`rank` is the tensor's own: a complex one is walked with one axis more."""
    unit, dropped = 1 / t[s.SCALE], t[s.DROPPED]
    finite = int(t[s.COUNT] - dropped)
    n = finite or 1
    # The centres are only near the means.
    centre_a, centre_r = t[s.CENTRE_A], t[s.CENTRE_R]
    off_a, off_r = t[s.CENTRED_A] / n, t[s.CENTRED_R] / n
    var_a = max(t[s.CENTRED_AA] / n - off_a**2, 0.0)
    var_r = max(t[s.CENTRED_RR] / n - off_r**2, 0.0)
    covariance = t[s.CENTRED_AR] / n - off_a * off_r
    mean_a, mean_r = centre_a + off_a, centre_r + off_r
    dd, rr, dr = t[s.SUM_DD] / n, t[s.SUM_RR] / n, t[s.SUM_DR] / n

    low_a, low_r = 0.0 - t[s.NEG_MIN_A] * unit, 0.0 - t[s.NEG_MIN_R] * unit
    actual = mean_a * unit, math.sqrt(var_a) * unit, low_a, t[s.MAX_A] * unit
    reference = mean_r * unit, math.sqrt(var_r) * unit, low_r, t[s.MAX_R] * unit
    worst = None
    if t[s.MAX_D]:
        index = _unravel(t[s.WORST_AT], walk.shape)[:rank]
        worst = index, t[s.WORST_A] * unit, t[s.WORST_R] * unit
    mismatches = int(t[s.MISMATCHES])
    return packed(
        count=int(t[s.COUNT]),
        finite=finite,
        differing=int(t[s.DIFFERING]) + mismatches,
        nonfinite_mismatches=mismatches,
        first_nonfinite_mismatch=(
            _unravel(-t[s.NEG_FIRST_MISMATCH], walk.shape)[:rank] if mismatches else None
        ),
        saturated=int(t[s.SATURATED]),
        actual=(*(actual if finite else _NO_VALUES[:4]), int(t[s.NAN_A]), int(t[s.INF_A])),
        reference=(*(reference if finite else _NO_VALUES[:4]), int(t[s.NAN_R]), int(t[s.INF_R])),
        cosine=_cosine(var_a + mean_a**2, rr, covariance + mean_a * mean_r, dd, dr),
        max_abs_error=t[s.MAX_D] * unit,
        accumulated_relative_error=t[s.SUM_RELATIVE],
        relative_error=math.sqrt(dd) / math.sqrt(rr) if rr else (None if t[s.MAX_D] else 0.0),
        kl_divergence=_kl_divergence(t),
        mean_abs_error=t[s.SUM_ABS_D] / n * unit,
        rms_error=math.sqrt(dd) * unit,
        max_relative_error=t[s.MAX_RELATIVE],
        mean_relative_error=t[s.SUM_RELATIVE] / n,
        gain=1 + dr / rr if rr else None,
        peak_error=t[s.PEAK],
        typical_error=t[s.SUM_LOCAL_ERROR] / (t[s.NONZERO] or 1),
        lost_rms=math.sqrt(t[s.SUM_LOST] / n) * unit,
        lost_max=t[s.MAX_LOST] * unit,
        worst_element=worst,
        worst_slice=_slice(t, s.WORST_SLICE, walk, unit),
        worst_dense_slice=_slice(t, s.WORST_DENSE_SLICE, walk, unit),
    )


def _cosine(aa: float, rr: float, ar: float, dd: float, dr: float) -> float | None:
    if dd <= rr / 100:  # near 1, the error's own sums are the more exact
        return (rr + dr) / (math.sqrt(rr) * math.sqrt(rr + 2 * dr + dd)) if dd else 1.0
    if not aa or not rr:
        return None
    return max(-1.0, min(1.0, ar / (math.sqrt(aa) * math.sqrt(rr))))


def _kl_divergence(t: list[float]) -> float | None:
    if t[s.DROPPED] or not t[s.DIFFERING]:
        return None if t[s.DIFFERING] or t[s.MISMATCHES] else 0.0
    excess = t[s.SUM_P_MINUS_Q] / t[s.SUM_Q]
    log_ratio = math.log1p(excess) if abs(excess) < 0.5 else math.log(t[s.SUM_P] / t[s.SUM_Q])
    return max(t[s.SUM_P_LOG] / t[s.SUM_P] - log_ratio, 0.0)


def _slice(t: list[float], at: int, walk: Walk, unit: float) -> tuple[float, ...] | None:
    number, index, count, dd, rr = t[at : at + s.SLICE_FIELDS]
    if number < 0:
        return None
    axis = walk.axes[int(number)]
    # Where the walk merged axes, name the place along the first of them.
    place = (int(index) << axis.bin_shift) * walk.shape[axis.logical] // axis.extent
    error, size = math.sqrt(dd / count) * unit, math.sqrt(rr / count) * unit
    return axis.logical, place, int(count), error, size


def _unravel(position: float, shape: Shape) -> tuple[int, ...]:
    flat, index = int(position), []
    for extent in reversed(shape):
        index.append(flat % extent)
        flat //= extent
    return tuple(reversed(index))
