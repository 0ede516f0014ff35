"""The precision that float32 files hide, as the bits of their values show it."""

from __future__ import annotations

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from opdiff.core.precision import coarsest, precision_of
from opdiff.core.stats import Stats
from opdiff.core.view import View
from opdiff.replay.rounding import is_held

_READ = 1 << 12  # elements


def shown_precision(actual: View, reference: View, stats: Stats, infer: bool = True) -> str:
    stored = coarsest(precision_of(side.tensor.dtype) for side in (actual, reference))
    return (infer and stored == "float32" and precision_in_bits(actual, stats)) or stored


def precision_in_bits(actual: View, stats: Stats) -> str | None:
    """The narrow type whose values the device's float32 tensor holds."""
    if not stats.differing or stats.summarised or actual.tensor.dtype is not FLOAT32:
        return None
    centre = stats.worst_element.index if stats.worst_element else (0,) * len(actual.shape)
    values = boxes.read(actual, boxes.sample(actual.shape, centre, _READ))
    values = np.unique(values[np.isfinite(values) & (values != 0)])
    for dtype in (FLOAT16, BFLOAT16) if values.size else ():
        # Coarsely quantised values also fit, but few of them need the type's last bit.
        needing = np.mean(~is_held(values, 2 * dtype.roundoff))
        if is_held(values, dtype.roundoff).all() and needing > 1 / thresholds.CLEARLY:
            return dtype.name
    return None
