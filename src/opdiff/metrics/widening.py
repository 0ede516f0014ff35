"""float16 to float32 by the processor's own instruction, which NumPy's builds do not use."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from opdiff.core import dtypes
from opdiff.core.dtypes import Array
from opdiff.metrics import native, slots

_WORTH_A_CALL = 1 << 12  # elements
# One row, in one block, of neighbouring elements.
_STEPS = np.zeros(2 * slots.AXIS_FIELDS, np.int64)
_STEPS[[slots.BLOCK, slots.AXIS_FIELDS + slots.BLOCK]] = 1 << 60
_STEPS[slots.AXIS_FIELDS + slots.INNER] = 1


def widened(values: Array) -> Array:
    """As `dtypes.widened`."""
    is_long = values.dtype == np.float16 and values.size >= _WORTH_A_CALL
    if not (is_long and "float16" in native.gathered_dtypes()):
        return dtypes.widened(values)
    narrow, wide = np.ascontiguousarray(values), np.empty(values.shape, np.float32)
    _gather()(narrow.ctypes.data, 0, _STEPS.ctypes.data, 0, 1, 0, wide.size, wide.ctypes.data)
    return wide


@cache
def _gather() -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)(native.gather("float16"))
