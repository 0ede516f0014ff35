"""The kernel that walks both tensors, slab by slab and tile by tile.

It takes every shape and stride at run time and never calls Numba's runtime, so that its
object code can be cached and loaded without Numba.
"""

import math
from typing import Any

import numba
from numba import cfunc, float32, float64, int64

from opdiff.metrics import slots as s
from opdiff.metrics import tile_sums
from opdiff.metrics.intrinsics import call_gather, exact_difference, pointer, square_root
from opdiff.metrics.slabs import move_to, read_slab
from opdiff.metrics.tile_sums import (
    COLUMNS,
    ROWS,
    SPARE,
    A,
    D,
    R,
    centre_on_zero,
    kernel,
    needs_centring,
)
from opdiff.metrics.vectors import lanes_of

_SLICE_WEIGHT = 0.25  # of the tensor's rms, added to each slice's own when ranking them


@kernel
def position(walk: Any, steps: int, index: int) -> int:
    block = walk[steps + s.BLOCK]
    return index // block * walk[steps + s.OUTER] + index % block * walk[steps + s.INNER]


@kernel
def add_to_profile(walk: Any, axis: int, index: int, totals: Any, sums: Any) -> None:
    if walk[axis + s.BINS]:
        at = walk[axis + s.PROFILE] + ((walk[axis + s.START] + index) >> walk[axis + s.BIN_SHIFT])
        for part in range(3):
            totals[at + part * walk[axis + s.BINS]] += sums[part]


@kernel
def find_worst_slice(walk: Any, totals: Any, result: int, floor: float, density: float) -> None:
    worst = 0.0
    totals[result] = -1
    for number in range(walk[0]):
        axis = 1 + number * s.AXIS_FIELDS
        bins = walk[axis + s.BINS]
        for index in range(bins):
            at, count = walk[axis + s.PROFILE] + index, totals[s.COUNT] / bins
            dd, rr, nonzero = totals[at], totals[at + bins], totals[at + 2 * bins]
            scale = rr + count * floor * floor
            if nonzero >= density * count and dd > worst * scale and scale > 0:
                worst = dd / scale
                totals[result], totals[result + 1], totals[result + 2] = number, index, count
                totals[result + 3], totals[result + 4] = dd, rr


def build(precision: str) -> Any:
    real = getattr(numba, precision)
    wide, item = precision == "float64", real.bitwidth // 8
    sums = tile_sums.build(real)
    count_nonfinite, count_unequal = sums.count_nonfinite, sums.count_unequal
    find_error, first_sums, second_sums = sums.find_error, sums.first_sums, sums.second_sums
    # Longer sums in a lane would lose digits. Wide tiles have one more array to keep in the cache.
    tile_size = lanes_of(real) * (128 if wide else 256)

    @kernel
    def load(side: Any, place: Any, scratch: int, to: int, scale: float) -> None:
        source, gather, form = side[s.BUFFER], side[s.GATHER], side[s.FORM]
        tile, n = pointer(scratch, real), place[3] * place[5]
        if not wide:
            call_gather(gather, (source, *place, scratch + to * item))
            return
        landing = to if form else SPARE
        call_gather(gather, (source, *place, scratch + landing * item))
        if form:
            for i in range(n):
                tile[to + i] *= scale
        else:
            narrow = pointer(scratch + SPARE * item, float32)
            for i in range(n):
                tile[to + i] = narrow[i] * scale

    @kernel
    def add_low_bits(side: Any, place: Any, scratch: int, to: int, sign: float) -> None:
        gather, form = side[s.GATHER], side[s.FORM]
        if wide and form > 1:
            call_gather(gather, (form, *place, scratch + SPARE * item))
            tile = pointer(scratch, real)
            for i in range(place[3] * place[5]):
                tile[D + i] += sign * tile[SPARE + i]
                tile[to + i] += tile[SPARE + i]

    @kernel
    def subtract(tile: Any, n: int) -> None:
        for i in range(n):
            tile[D + i] = exact_difference(tile[A + i], tile[R + i])

    @kernel
    def lines_of(side: Any, place: Any, scratch: int, scale: float) -> Any:
        """The reference's tile: its rows, width, first element and the step between its rows.

        Plain rows of float32 stay in the buffer, where loading them overlaps the arithmetic.
        """
        base, steps_at, top, rows, left, width = place
        down, across = pointer(steps_at, int64), pointer(steps_at + 8 * s.AXIS_FIELDS, int64)
        is_plain = down[s.OUTER] == across[s.OUTER] == 0 and across[s.INNER] == 1
        if is_plain and not wide and side[s.ITEM_BYTES] == item:
            first = side[s.BUFFER] + item * (base + top * down[s.INNER] + left)
            return rows, width, pointer(first, real), down[s.INNER]
        load(side, place, scratch, int64(R), scale)
        return rows, width, pointer(scratch + R * item, real), width

    @kernel
    def first_pass(
        walk: Any, tile: Any, totals: Any, plane: int, flat: int, box: Any, lines: Any
    ) -> None:
        top, rows, left, width = box
        row_axis = 1 + (walk[0] - 2) * s.AXIS_FIELDS
        column_axis, n = row_axis + s.AXIS_FIELDS, rows * width
        row_stride, stride = walk[row_axis + s.FLAT_STRIDE], walk[column_axis + s.FLAT_STRIDE]
        flat += (walk[row_axis + s.START] + top) * row_stride
        flat += (walk[column_axis + s.START] + left) * stride

        # Tiles with something to drop come in runs, so after one, look at every value.
        must_drop = totals[s.DROPPED] > 0 or not math.isnan(totals[s.MASK_LEVEL])
        largest, has_nonfinite = first_sums(tile, lines, totals, must_drop)
        if has_nonfinite and not must_drop:
            largest, has_nonfinite = first_sums(tile, lines, totals, has_nonfinite)
        i = count_nonfinite(tile, lines, totals) if has_nonfinite else n
        if i < n:
            at = flat + i // width * row_stride + i % width * stride
            totals[s.NEG_FIRST_MISMATCH] = max(totals[s.NEG_FIRST_MISMATCH], -at)
        if largest > totals[s.MAX_D]:
            y, x = find_error(tile, lines, totals, largest)
            totals[s.MAX_D], totals[s.WORST_AT] = largest, flat + y * row_stride + x * stride
            totals[s.WORST_A] = tile[A + y * width + x]
            totals[s.WORST_R] = lines[2][y * lines[3] + x]

        tile_dd = tile_rr = tile_nonzero = 0.0
        for y in range(rows):
            dd, rr = float64(tile[ROWS + y]), float64(tile[ROWS + s.PITCH + y])
            nonzero = float64(tile[ROWS + 2 * s.PITCH + y])
            add_to_profile(walk, row_axis, top + y, totals, (dd, rr, nonzero))
            tile_dd, tile_rr, tile_nonzero = tile_dd + dd, tile_rr + rr, tile_nonzero + nonzero
        totals[s.SUM_DD] += tile_dd
        totals[s.SUM_RR] += tile_rr
        totals[s.NONZERO] += tile_nonzero
        bins = walk[column_axis + s.BINS]
        if bins:
            at = walk[column_axis + s.PROFILE] + walk[column_axis + s.START] + left
            for part in range(3):
                for x in range(width):
                    totals[at + part * bins + x] += tile[COLUMNS + part * s.PITCH + x]
        for axis in range(row_axis - s.AXIS_FIELDS, 0, -s.AXIS_FIELDS):
            index, plane = plane % walk[axis + s.EXTENT], plane // walk[axis + s.EXTENT]
            add_to_profile(walk, axis, index, totals, (tile_dd, tile_rr, tile_nonzero))

    @kernel
    def walk_slab(request_at: int, phase: int) -> None:
        request = pointer(request_at, int64)
        side_a = pointer(request_at + 8 * s.ACTUAL, int64)
        side_r = pointer(request_at + 8 * s.REFERENCE, int64)
        scratch, totals = request[s.SCRATCH], pointer(request[s.TOTALS], float64)
        tile, walk = pointer(scratch, real), pointer(scratch + s.WALK_AT, int64)
        row_axis = 1 + (walk[0] - 2) * s.AXIS_FIELDS
        all_rows, columns = walk[row_axis + s.EXTENT], walk[row_axis + s.AXIS_FIELDS + s.EXTENT]
        tile_width = min(columns, tile_size // min(all_rows, s.TILE_ROWS))
        tile_rows = max(
            tile_size // tile_width // s.TILE_ROWS * s.TILE_ROWS, tile_size // tile_width % 16
        )
        planes = 1
        for axis in range(1, row_axis, s.AXIS_FIELDS):
            planes *= walk[axis + s.EXTENT]
        steps_a = scratch + s.WALK_AT + 8 * (row_axis + s.ACTUAL_STEPS)
        steps_r = scratch + s.WALK_AT + 8 * (row_axis + s.REFERENCE_STEPS)

        for plane in range(planes):
            rest, base_a, base_r, flat = plane, 0, 0, 0
            for axis in range(row_axis - s.AXIS_FIELDS, 0, -s.AXIS_FIELDS):
                index, rest = rest % walk[axis + s.EXTENT], rest // walk[axis + s.EXTENT]
                base_a += position(walk, axis + s.ACTUAL_STEPS, index)
                base_r += position(walk, axis + s.REFERENCE_STEPS, index)
                flat += (walk[axis + s.START] + index) * walk[axis + s.FLAT_STRIDE]
            top = 0
            while top < all_rows:
                rows, left = min(tile_rows, all_rows - top), 0
                while left < columns:
                    width = min(tile_width, columns - left)
                    box, n, scale = (top, rows, left, width), rows * width, totals[s.SCALE]
                    place_a, place_r = (base_a, steps_a, *box), (base_r, steps_r, *box)
                    load(side_a, place_a, scratch, int64(A), scale)
                    lines = lines_of(side_r, place_r, scratch, scale)
                    if wide:
                        subtract(tile, n)
                        add_low_bits(side_a, place_a, scratch, int64(A), 1.0)
                        add_low_bits(side_r, place_r, scratch, int64(R), -1.0)
                    if request[s.PHASES] & s.EQUALITY:
                        count_unequal(tile, lines, totals)
                    elif phase == s.FIRST:
                        first_pass(walk, tile, totals, plane, flat, box, lines)
                    else:
                        second_sums(tile, lines, totals)
                    left += width
                top += rows

    @kernel
    def is_settled(phases: int, totals: Any) -> bool:
        """Whether the rest can change nothing: the sides are unequal, or it needs float64."""
        if phases & s.EQUALITY:
            return bool(totals[s.DIFFERING])
        size_a = max(totals[s.MAX_A], totals[s.NEG_MIN_A])
        return not wide and max(size_a, totals[s.MAX_R], totals[s.NEG_MIN_R]) > s.FLOAT32_SAFE

    @cfunc(int64(int64, int64), error_model="numpy")
    def walk_slabs(request_at: int, plan_at: int) -> int:
        """Returns the slab to go on with, which is before END if it could not be read; or -1."""
        request, plan = pointer(request_at, int64), pointer(plan_at, int64)
        phases, totals = request[s.PHASES], pointer(request[s.TOTALS], float64)
        walk = pointer(request[s.SCRATCH] + s.WALK_AT, int64)
        stored_a = 1 + plan[0] * s.AXIS_FIELDS
        stored_r = stored_a + 1 + plan[stored_a] * s.STORED_FIELDS
        for field in range(stored_r + 1 + plan[stored_r] * s.STORED_FIELDS):
            walk[field] = plan[field]
        if phases & s.RESET:
            last = stored_a - s.AXIS_FIELDS
            for slot in range(s.COUNT, walk[last + s.PROFILE] + 3 * walk[last + s.BINS]):
                totals[slot] = -math.inf if s.MAX_A <= slot < s.MAX_D else 0.0

        for slab in range(request[s.BEGIN], request[s.END]):
            move_to(walk, slab)
            has_actual = read_slab(request, int64(s.ACTUAL), walk, stored_a)
            if not (has_actual and read_slab(request, int64(s.REFERENCE), walk, stored_r)):
                return slab
            for phase in range(s.FIRST, s.SECOND + 1, s.SECOND - s.FIRST):
                if phases & phase:
                    walk_slab(request_at, phase)
            if is_settled(phases, totals):
                return -1

        if phases & s.SLICES:
            if not needs_centring(totals):
                centre_on_zero(totals)
            rms = square_root(totals[s.SUM_RR] / totals[s.COUNT])
            underflow = totals[s.UNDERFLOW]
            find_worst_slice(
                walk, totals, int64(s.WORST_SLICE), _SLICE_WEIGHT * rms + underflow, 0.0
            )
            faint = s.FAINT * min(rms, totals[s.SCALE]) + underflow
            find_worst_slice(walk, totals, int64(s.WORST_DENSE_SLICE), faint, 0.75)
        return int(request[s.END])

    return walk_slabs
