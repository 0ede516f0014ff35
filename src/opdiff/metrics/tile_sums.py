"""The kernels' arithmetic on one tile: `a` is actual, `r` reference and `d` their difference.

Sums are in `real` within a tile, and in float64 across tiles.
"""

import math
from types import SimpleNamespace
from typing import Any

from numba import float32, int32, njit

from opdiff.metrics import slots as s
from opdiff.metrics import vectors as v
from opdiff.metrics.intrinsics import exact_difference, larger, smaller, square_root
from opdiff.metrics.vectors import first_lanes, load, spread, square_plus, store, total, where

# Reassociation lets sums vectorise. Blanket fastmath would also assume away NaN and inf.
kernel = njit(
    fastmath={"reassoc", "contract", "nsz"},
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)

# Where each array lies in a tile's scratch. Constant offsets prove that they do not overlap.
# COLUMNS and ROWS are three arrays each: dd, rr and the non-zero references.
A, R, D, COLUMNS, ROWS, SPARE = (n * s.PITCH for n in (0, 1, 2, 3, 6, 9))
KL_FLOOR = 2.0**-23


@kernel
def log_ratio(p: Any, q: Any) -> Any:
    """ln(p / q) for positive float32, with one division and no call."""
    power, near = v.scaled_towards(q, p)
    x = (p - near) / (p + near)
    y = x * x
    return power * math.log(2) + x * (2 + y * (2 / 3 + y * (2 / 5 + y * (2 / 7))))


@kernel
def needs_centring(totals: Any) -> bool:
    """Whether a spread or a covariance would lose digits, if taken from the first pass's sums."""
    finite, rr = totals[s.COUNT] - totals[s.DROPPED], totals[s.SUM_RR]
    return bool(totals[s.SUM_DD] > rr / 100 or totals[s.SUM_R] ** 2 > 0.75 * rr * finite)


@kernel
def centre_on_zero(totals: Any) -> None:
    dd, rr, dr = totals[s.SUM_DD], totals[s.SUM_RR], totals[s.SUM_DR]
    totals[s.CENTRE_A] = totals[s.CENTRE_R] = 0
    totals[s.CENTRED_A], totals[s.CENTRED_R] = totals[s.SUM_A], totals[s.SUM_R]
    totals[s.CENTRED_AA], totals[s.CENTRED_RR] = rr + 2 * dr + dd, rr
    totals[s.CENTRED_AR] = rr + dr


def build(real: Any) -> SimpleNamespace:
    wide, lanes = real.bitwidth == 64, v.lanes_of(real)

    @kernel
    def are_finite(a: Any, r: Any) -> Any:
        return (abs(a) < real(math.inf)) & (abs(r) < real(math.inf))

    @kernel
    def is_kept(a: Any, r: Any, level: Any) -> Any:
        """Non-finite and masked positions are dropped."""
        return are_finite(a, r) & ~((a <= level) & (r <= level))

    @kernel
    def count_nonfinite(tile: Any, lines: Any, totals: Any) -> int:
        """Returns the first position at which the sides are unlike, or the tile's size."""
        rows, width, reference, pitch = lines
        inf, zero, one, level = real(math.inf), real(0), real(1), real(totals[s.MASK_LEVEL])
        nan_a = nan_r = inf_a = inf_r = mismatches = zero
        first = real(rows * width)
        for y in range(rows):
            for x in range(width):
                i = y * width + x
                a, r = tile[A + i], reference[y * pitch + x]
                counts = not ((a <= level) & (r <= level))
                unlike = counts & (not are_finite(a, r)) & (a != r) & ((a == a) | (r == r))
                nan_a += one if a != a else zero
                nan_r += one if r != r else zero
                inf_a += one if counts & (abs(a) == inf) else zero
                inf_r += one if counts & (abs(r) == inf) else zero
                mismatches += one if unlike else zero
                first = smaller(first, real(int32(i)) if unlike else inf)
        totals[s.NAN_A] += nan_a
        totals[s.NAN_R] += nan_r
        totals[s.INF_A] += inf_a
        totals[s.INF_R] += inf_r
        totals[s.MISMATCHES] += mismatches
        return int(first)

    @kernel
    def count_saturated(tile: Any, lines: Any, totals: Any) -> None:
        rows, width, reference, pitch = lines
        saturated, limit, level = real(0), real(totals[s.SATURATION]), real(totals[s.MASK_LEVEL])
        for y in range(rows):
            for x in range(width):
                a, r = tile[A + y * width + x], reference[y * pitch + x]
                stuck = (abs(a) == limit) & (abs(r) > limit) & is_kept(a, r, level)
                saturated += real(1) if stuck else real(0)
        totals[s.SATURATED] += saturated

    @kernel
    def count_unequal(tile: Any, lines: Any, totals: Any) -> None:
        rows, width, reference, pitch = lines
        unequal = zero = spread(real(0))
        for y in range(rows):
            for x in range(0, width, lanes):
                is_equal = load(tile, A + y * width + x) == load(reference, y * pitch + x)
                unequal = where(first_lanes(width - x, zero) & ~is_equal, unequal + 1, unequal)
        totals[s.DIFFERING] += total(unequal)

    @kernel
    def find_error(tile: Any, lines: Any, totals: Any, error: Any) -> Any:
        """The row and column of the first error of this size."""
        rows, width, reference, pitch = lines
        for y in range(rows):
            for x in range(width):
                a, r = tile[A + y * width + x], reference[y * pitch + x]
                # Wide tiles keep their difference, as it can hold the low bits of 64-bit integers.
                d = tile[D + y * width + x] if wide else exact_difference(a, r)
                if abs(d) >= error and is_kept(a, r, real(totals[s.MASK_LEVEL])):
                    return y, x
        return rows - 1, width - 1

    @kernel
    def first_sums(tile: Any, lines: Any, totals: Any, must_drop: bool) -> Any:
        """Returns the largest error, and whether any value is not finite.

        If one is, nothing is added unless `must_drop`. The sums of each row and each column are
        left in the scratch.
        """
        rows, width, reference, pitch = lines
        floor, level = real(totals[s.RELATIVE_FLOOR]), real(totals[s.MASK_LEVEL])
        sum_a = sum_r = sum_d = sum_dr = sum_relative = sum_lost = zero = spread(real(0))
        max_d = max_relative = max_lost = differing = dropped = nonfinite = zero
        dd = rr = nonzero = zero
        low_a = low_r = zero + math.inf
        high_a = high_r = zero - math.inf
        for x in range(0, width, lanes):
            for part in range(3):
                store(tile, COLUMNS + part * s.PITCH + x, zero)

        def add(y: int, begin: int, end: int, is_rest: bool) -> None:
            nonlocal sum_a, sum_r, sum_d, sum_dr, sum_relative, sum_lost, dd, rr, nonzero
            nonlocal max_d, max_relative, max_lost, differing, dropped, nonfinite
            nonlocal low_a, low_r, high_a, high_r
            for x in range(begin, end, lanes):
                i, live = y * width + x, first_lanes(width - x if is_rest else lanes, zero)
                a, r = load(tile, A + i), load(reference, y * pitch + x)
                if is_rest and must_drop:
                    nonfinite = where(live & ~are_finite(a, r), zero + 1, nonfinite)
                    dropped = where(live & ~is_kept(a, r, level), dropped + 1, dropped)
                    live = live & is_kept(a, r, level)
                low_a = where(live, smaller(low_a, a), low_a)
                low_r = where(live, smaller(low_r, r), low_r)
                high_a = where(live, larger(high_a, a), high_a)
                high_r = where(live, larger(high_r, r), high_r)
                a, r = where(live, a, 0), where(live, r, 0)
                d = where(live, load(tile, D + i), 0) if wide else a - r
                error, size = abs(d), abs(r)
                sum_a, sum_r, sum_d, sum_dr = (
                    sum_a + a,
                    sum_r + r,
                    sum_d + error,
                    sum_dr + d * r,
                )
                relative, is_lost = where(size > floor, error / size, 0), a == 0
                sum_relative, max_relative = (
                    sum_relative + relative,
                    larger(max_relative, relative),
                )
                sum_lost = where(is_lost, square_plus(d, sum_lost), sum_lost)
                max_lost = where(is_lost, larger(max_lost, error), max_lost)
                max_d, differing = larger(max_d, error), where(d != 0, differing + 1, differing)
                present, at = where(r != 0, zero + 1, 0), COLUMNS + x
                dd, rr, nonzero = square_plus(d, dd), square_plus(r, rr), nonzero + present
                store(tile, at, square_plus(d, load(tile, at)))
                store(tile, at + s.PITCH, square_plus(r, load(tile, at + s.PITCH)))
                store(tile, at + 2 * s.PITCH, load(tile, at + 2 * s.PITCH) + present)

        # Numba inlines each call, so the part of a row that needs no mask gets a loop with none.
        whole = 0 if must_drop else width - width % lanes
        for y in range(rows):
            dd = rr = nonzero = zero
            add(y, 0, whole, False)
            add(y, whole, width, True)
            tile[ROWS + y], tile[ROWS + s.PITCH + y] = total(dd), total(rr)
            tile[ROWS + 2 * s.PITCH + y] = total(nonzero)
        if not (must_drop or total(sum_d) < math.inf):
            return real(0), True
        totals[s.COUNT] += rows * width
        totals[s.DROPPED] += total(dropped)
        totals[s.SUM_A] += total(sum_a)
        totals[s.SUM_R] += total(sum_r)
        totals[s.SUM_ABS_D] += total(sum_d)
        totals[s.SUM_DR] += total(sum_dr)
        totals[s.SUM_RELATIVE] += total(sum_relative)
        totals[s.DIFFERING] += total(differing)
        totals[s.SUM_LOST] += total(sum_lost)
        totals[s.MAX_LOST] = max(totals[s.MAX_LOST], v.largest(max_lost))
        totals[s.MAX_RELATIVE] = max(totals[s.MAX_RELATIVE], v.largest(max_relative))
        totals[s.NEG_MIN_A] = max(totals[s.NEG_MIN_A], -v.smallest(low_a))
        totals[s.NEG_MIN_R] = max(totals[s.NEG_MIN_R], -v.smallest(low_r))
        totals[s.MAX_A] = max(totals[s.MAX_A], v.largest(high_a))
        totals[s.MAX_R] = max(totals[s.MAX_R], v.largest(high_r))
        if max(v.largest(high_a), -v.smallest(low_a)) >= real(totals[s.SATURATION]):
            count_saturated(tile, lines, totals)
        return v.largest(max_d), total(nonfinite) > 0

    @kernel
    def unit_range(neg_min: float, high: float) -> Any:
        """The offset, factor and floor that make a distribution. A constant side is uniform."""
        if high + neg_min > 0:
            return real(neg_min), real(1 / (high + neg_min)), float32(KL_FLOOR)
        return real(0), real(0), float32(1)

    @kernel
    def second_sums(tile: Any, lines: Any, totals: Any) -> None:
        rows, width, reference, pitch = lines
        if pitch == width:
            rows, width = 1, rows * width
        finite, level = max(totals[s.COUNT] - totals[s.DROPPED], 1.0), real(totals[s.MASK_LEVEL])
        centre_a, centre_r = real(totals[s.SUM_A] / finite), real(totals[s.SUM_R] / finite)
        totals[s.CENTRE_A], totals[s.CENTRE_R] = centre_a, centre_r
        rms = real(square_root(totals[s.SUM_RR] / finite)) if totals[s.SUM_RR] else real(math.inf)
        offset_a, factor_a, floor_a = unit_range(totals[s.NEG_MIN_A], totals[s.MAX_A])
        offset_r, factor_r, floor_r = unit_range(totals[s.NEG_MIN_R], totals[s.MAX_R])
        must_drop, is_centred = totals[s.DROPPED] > 0, needs_centring(totals)
        has_divergence = totals[s.DIFFERING] > 0 and not must_drop
        sum_a = sum_r = aa = rr = ar = peak = local = zero = spread(real(0))
        sum_p = sum_q = excess = p_log = v.narrowed(zero)

        def add(y: int, begin: int, end: int, is_rest: bool) -> None:
            nonlocal sum_a, sum_r, aa, rr, ar, peak, local, sum_p, sum_q, excess, p_log
            for x in range(begin, end, lanes):
                i, live = y * width + x, first_lanes(width - x if is_rest else lanes, zero)
                a, r = load(tile, A + i), load(reference, y * pitch + x)
                d = load(tile, D + i) if wide else a - r
                if is_rest and must_drop:
                    live = live & is_kept(a, r, level)
                error = where(live, abs(d) / (abs(r) + rms), 0)
                peak, local = larger(peak, error), local + error
                if has_divergence:
                    p = where(live, larger(v.narrowed((a + offset_a) * factor_a), floor_a), 0)
                    q = where(live, larger(v.narrowed((r + offset_r) * factor_r), floor_r), 0)
                    sum_p, sum_q, excess = sum_p + p, sum_q + q, excess + (p - q)
                    p_log = where(live, p_log + p * log_ratio(p, q), p_log)
                if is_centred:
                    a, r = where(live, a - centre_a, 0), where(live, r - centre_r, 0)
                    sum_a, sum_r = sum_a + a, sum_r + r
                    aa, rr, ar = aa + a * a, rr + r * r, ar + a * r

        whole = 0 if must_drop else width - width % lanes
        for y in range(rows):
            add(y, 0, whole, False)
            add(y, whole, width, True)
        totals[s.CENTRED_A] += total(sum_a)
        totals[s.CENTRED_R] += total(sum_r)
        totals[s.CENTRED_AA] += total(aa)
        totals[s.CENTRED_RR] += total(rr)
        totals[s.CENTRED_AR] += total(ar)
        totals[s.SUM_LOCAL_ERROR] += total(local)
        totals[s.PEAK] = max(totals[s.PEAK], v.largest(peak))
        totals[s.SUM_P] += total(sum_p)
        totals[s.SUM_Q] += total(sum_q)
        totals[s.SUM_P_MINUS_Q] += total(excess)
        totals[s.SUM_P_LOG] += total(p_log)

    return SimpleNamespace(
        count_nonfinite=count_nonfinite,
        count_unequal=count_unequal,
        find_error=find_error,
        first_sums=first_sums,
        second_sums=second_sums,
    )
