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
    share = max(_ROUNDING, thresholds.CLEARLY * float(np.finfo(ours.dtype).eps))
    sizes = np.abs(theirs[np.isfinite(theirs) & (theirs != 0)])
    # A mask's -1e9 must not raise it, nor the 1e-20 of a Softplus's tail lower it.
    typical = float(max(np.median(sizes), min(sizes.max(), 1))) if sizes.size else 0.0
    return bool((np.isclose(ours, theirs, share, share * typical) | np.isnan(theirs)).all())
