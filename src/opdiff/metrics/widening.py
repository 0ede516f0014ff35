"""float16 to float32 by the processor's own instruction, which NumPy's builds do not use."""

import ctypes
import math
import struct
from collections.abc import Callable
from functools import cache

import numpy as np

from opdiff.core import dtypes
from opdiff.core.dtypes import Array
from opdiff.metrics import native, slots
from opdiff.metrics.walks import UNBLOCKED

_WORTH_A_CALL = 1 << 12  # elements
_STEPS = struct.Struct(f"3q{8 * (slots.AXIS_FIELDS - 3)}x3q")  # of a tile's rows, and its columns


def widened(values: Array) -> Array:
    """As `dtypes.widened`. A transposed array is put in C order on the way."""
    is_long = values.dtype == np.float16 and values.size >= _WORTH_A_CALL
    if not (is_long and "float16" in native.gathered_dtypes()):
        return dtypes.widened(values)
    block, width = 1, values.size
    if (axis := _turned_axis(values)) is None:
        values = np.ascontiguousarray(values)
    else:
        block, width = values.shape[axis], math.prod(values.shape[axis + 1 :])
    steps = _STEPS.pack(block, block * width, 1, UNBLOCKED, 0, block)
    wide = np.empty(values.shape, np.float32)
    _gather()(values.ctypes.data, 0, steps, 0, wide.size // width, 0, width, wide.ctypes.data)
    return wide


def _turned_axis(values: Array) -> int | None:
    """The one that is stored last, if the others are in order: C0 of an unpacked NC1HWC0."""
    if values.flags.c_contiguous:
        return None
    axes = (axis for axis, stride in enumerate(values.strides) if stride == values.itemsize)
    return next((x for x in axes if np.moveaxis(values, x, -1).flags.c_contiguous), None)


@cache
def _gather() -> Callable[..., None]:
    number = ctypes.c_int64
    kind = ctypes.CFUNCTYPE(None, number, number, ctypes.c_char_p, *[number] * 5)
    return kind(native.gather("float16"))
