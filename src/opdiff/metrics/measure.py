"""Two views of one shape to their statistics."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from opdiff.core.dtypes import BY_NAME, FLOAT16, Array
from opdiff.core.layouts import Dim, Recipe
from opdiff.core.stats import Stats
from opdiff.core.view import View
from opdiff.metrics import slots as s
from opdiff.metrics import summary, walks
from opdiff.metrics.copies import Copies
from opdiff.metrics.passes import Pass, RunAll, needs_float64
from opdiff.metrics.slots import FLOAT32_SAFE

RANGE_SLABS = 16  # of a tensor that is shared among workers
MASK_LEVEL = -9000.0  # attention masks add -10000 or less
_RELATIVE_FLOOR = 2.0**-52  # smaller reference elements have no relative error
_FLOAT64_SAFE = 1e100


def measure(
    actual: View, reference: View, run_all: RunAll | None = None, copies: Copies | None = None
) -> Stats:
    """With `run_all`, the work is split into ranges, and it runs them wherever it likes.

    `copies` of the actual side are compared with it on the way.
    """
    shape = actual.recipe.shape
    if 0 in shape:
        return summary.EMPTY
    is_complex = "complex" in (actual.tensor.dtype.kind, reference.tensor.dtype.kind)
    actual, reference = (_walkable(side, is_complex) for side in (actual, reference))
    stats = _measure(actual, reference, run_all, math.nan, len(shape), copies)
    if _looks_masked(stats) and actual.tensor.dtype.kind == "float":
        unmasked = _measure(actual, reference, run_all, MASK_LEVEL, len(shape))
        if unmasked.finite and unmasked.reference.rms < -MASK_LEVEL / 10:
            return replace(stats, unmasked=unmasked)
    return stats


def measure_arrays(actual: Array, reference: Array) -> Stats:
    return measure(View.of(actual), View.of(reference))


def same_values(ours: View, theirs: View, run_all: RunAll | None, copies: Copies) -> bool:
    """Whether two views of one shape and one narrow float dtype are equal, and free of NaN."""
    if ours.tensor.dtype.kind != "float" or needs_float64(ours.tensor.dtype) or 0 in ours.shape:
        return False
    ours, theirs = _walkable(ours, False), _walkable(theirs, False)
    slabs = range(walks.plan(ours.shape, ours.recipe.dims, theirs.recipe.dims).slab_count)
    phases = s.RESET | s.FIRST | s.EQUALITY
    totals = _merge(
        _spread(Pass(ours, theirs, "float32", phases, (), slabs, copies.walked), run_all)
    )
    copies.proved_bytes = int(totals[s.COPIED_BYTES])
    return not totals[s.DIFFERING]


def _looks_masked(stats: Stats) -> bool:
    reference = stats.reference
    return bool(reference.min <= MASK_LEVEL or reference.inf) and reference.max < -MASK_LEVEL / 4


def _walkable(view: View, as_complex: bool) -> View:
    """Folded filters are unpacked, and complex numbers become a last axis of two reals."""
    if view.recipe.fold:
        view = view.unpacked()
    if not as_complex:
        return view
    if view.tensor.dtype.kind != "complex":
        view = View.of(view.read().astype(np.complex128))
    tensor, recipe = view
    dims = (*recipe.dims, Dim(len(recipe.shape), 1, 2))
    reals = tensor._replace(dtype=BY_NAME[f"float{tensor.dtype.bits // 2}"])
    return View(reals, Recipe((*recipe.shape, 2), (*recipe.stored_shape, 2), dims))


def _measure(
    actual: View,
    reference: View,
    run_all: RunAll | None,
    mask_level: float,
    rank: int,
    copies: Copies | None = None,
) -> Stats:
    """Float32 first; then, for values whose squares it cannot hold, float64, then rescaled."""
    walk = walks.plan(actual.recipe.shape, actual.recipe.dims, reference.recipe.dims)
    dtype_a, dtype_r = actual.tensor.dtype, reference.tensor.dtype
    precision = "float64" if needs_float64(dtype_a) or needs_float64(dtype_r) else "float32"
    underflow = max(dtype_a.smallest, dtype_r.smallest)
    # Devices compute in float16 even where they store float32.
    limit = dtype_a.largest if dtype_a.bits < 32 else FLOAT16.largest
    scale, floor = 1.0, _RELATIVE_FLOOR
    at_once = walk.slab_count == 1
    phases = s.RESET | s.FIRST | (s.SECOND | s.SLICES if at_once else 0)
    slabs, walked = range(walk.slab_count), copies.walked if copies else ()
    while True:
        settings = (scale, floor * scale, limit * scale, mask_level * scale, 4 * underflow * scale)
        first = Pass(actual, reference, precision, phases, settings, slabs, walked)
        totals = first() if at_once else _merge(_spread(first, run_all))
        max_a, neg_min_a, max_r, neg_min_r = totals[s.MAX_A : s.MAX_RELATIVE].tolist()
        size_a, size_r = max(max_a, neg_min_a, 0.0), max(max_r, neg_min_r, 0.0)
        size = max(size_a, size_r)
        if 0 < size_r < 1 / FLOAT32_SAFE and floor == _RELATIVE_FLOOR:
            floor, precision = floor * size_r / scale, "float64"
        elif precision == "float32" and (
            size > FLOAT32_SAFE or _underflows(size_a) or _underflows(totals[s.MAX_D])
        ):
            precision = "float64"
        elif scale == 1 and (size > _FLOAT64_SAFE or 0 < size < 1 / _FLOAT64_SAFE):
            scale = 2.0 ** -max(min(math.frexp(size)[1], 1000), -1000)
        else:
            break
    if copies:
        copies.proved_bytes = int(totals[s.COPIED_BYTES])
    if not at_once:
        first = first._replace(copies=())
        second = first._replace(phases=s.SECOND, totals=totals[: s.PROFILES].copy())
        for part in _spread(second, run_all):
            totals[s.SECOND_SUMS] += part[s.SECOND_SUMS]
            totals[s.PEAK] = max(totals[s.PEAK], part[s.PEAK])
            totals[[s.CENTRE_A, s.CENTRE_R]] = part[[s.CENTRE_A, s.CENTRE_R]]
        totals = first._replace(phases=s.SLICES, totals=totals, slabs=range(0))()
    return summary.summarise(totals[: s.PROFILES].tolist(), walk, rank)


def _underflows(size: float) -> bool:
    return 0 < size < 1 / FLOAT32_SAFE


def _spread(whole: Pass, run_all: RunAll | None) -> Iterable[Array]:
    if run_all is None or whole.actual.tensor.fetch or whole.reference.tensor.fetch:
        return [whole()]
    starts = range(0, len(whole.slabs), RANGE_SLABS)
    return run_all([whole._replace(slabs=whole.slabs[i : i + RANGE_SLABS]) for i in starts])


def _merge(parts: Iterable[Array]) -> Array:
    ranges = iter(parts)
    totals = next(ranges)
    for part in ranges:
        totals[s.SUMS] += part[s.SUMS]
        totals[s.PROFILES :] += part[s.PROFILES :]
        totals[s.MAXIMA] = np.maximum(totals[s.MAXIMA], part[s.MAXIMA])
        if part[s.MAX_D] > totals[s.MAX_D]:
            totals[s.WORST] = part[s.WORST]
    return totals
