"""Whether two results of the reference are the same, but for the order of their sums."""

from __future__ import annotations

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array

# Long sums and stable formulas stay within this in float32. A device is allowed 20 times as much.
_ROUNDING = 1e-4


def is_alike(ours: Array, theirs: Array) -> bool:
    """Every element counts. Where `theirs` is NaN it defines nothing, so anything will do."""
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if theirs.dtype.kind != "f":
        return bool(np.array_equal(ours, theirs))
    limits = np.finfo(ours.dtype)
    share = max(_ROUNDING, thresholds.CLEARLY * float(limits.eps))
    sizes = np.abs(theirs[np.isfinite(theirs) & (theirs != 0)])
    typical = float(np.median(sizes)) if sizes.size else 0.0  # which a mask's -1e9 does not raise
    faint = max(share * typical, float(limits.tiny))  # kernels may flush what is smaller
    return bool((np.isclose(ours, theirs, share, faint) | np.isnan(theirs)).all())
