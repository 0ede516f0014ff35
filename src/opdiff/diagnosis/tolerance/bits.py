"""The precision that float32 files hide, as the bits of their values show it."""

from __future__ import annotations

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from opdiff.core.precision import coarsest, precision_of
from opdiff.core.stats import Stats
from opdiff.core.view import View
from opdiff.replay.rounding import is_held

_READ = 1 << 12  # elements
_READ_FOR_CODES = 1 << 14
_CODES = 256


def shown_precision(actual: View, reference: View, stats: Stats, infer: bool = True) -> str:
    """The precision of one pair of tensors, by their dtypes or else by their bits."""
    stored = coarsest(precision_of(side.tensor.dtype) for side in (actual, reference))
    is_hidden = infer and stored == "float32"
    return (is_hidden and precision_in_bits(actual, reference, stats)) or stored


def precision_in_bits(actual: View, reference: View, stats: Stats) -> str | None:
    """The narrow type to which the device's float32 tensor was rounded.

    Counts and 8-bit pictures fit such a type too, but only the largest of them need its last bit.
    Where the reference holds such values as well, they say nothing of the device.
    """
    if not stats.differing or stats.summarised or actual.tensor.dtype is not FLOAT32:
        return None
    values = _values(actual, stats)
    for dtype in (FLOAT16, BFLOAT16) if values.size else ():
        needing = values[~is_held(values, 2 * dtype.roundoff)]
        is_used = needing.size > thresholds.LAST_BIT_SHARE * values.size
        if is_used and is_held(values, dtype.roundoff).all():
            is_fixed_point = not np.ptp(np.frexp(needing)[1])
            return None if is_fixed_point and fits(reference, stats, dtype) else dtype.name
    return None


def fits(view: View, stats: Stats, dtype: DType) -> bool:
    """Whether `dtype` has digits enough for the values around the largest error."""
    return not stats.summarised and bool(is_held(_values(view, stats), dtype.roundoff).all())


def _values(view: View, stats: Stats) -> Array:
    centre = stats.worst_element.index if stats.worst_element else (0,) * len(view.shape)
    values = boxes.read(view, boxes.sample(view.shape, centre, _READ)).real.astype(np.float32)
    return np.unique(values[np.isfinite(values) & (values != 0)])


def is_on_own_lattice(actual: View, reference: View) -> bool:
    """Whether the device's values look dequantised, and the reference's do not.

    Quantising merges values, so the reference cannot have fewer of them.
    """
    if not _is_on_lattice(ours := _levels(actual)):
        return False
    return (theirs := _levels(reference)).size >= ours.size and not _is_on_lattice(theirs)


def _levels(view: View) -> Array:
    box = boxes.sample(view.shape, [0] * len(view.shape), _READ_FOR_CODES)
    return np.unique(boxes.read(view, box))


def _is_on_lattice(values: Array) -> bool:
    """Whether they are whole numbers of one step apart, within the range of 8 bits."""
    if not (thresholds.LATTICE_LEVELS <= values.size <= _CODES and np.isfinite(values).all()):
        return False
    gaps = np.diff(values.astype(np.float64))
    steps = gaps / np.median(gaps[np.rint(gaps / gaps.min()) == 1])
    is_even = np.abs(steps - np.rint(steps)).max() < thresholds.OFF_LATTICE
    return bool(is_even and steps.sum() < _CODES)
