"""A tensor in the device's memory: rounded to its dtype, and laid out."""

from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np

from opdiff.core import layouts
from opdiff.core.dtypes import BFLOAT16, Array, DType
from opdiff.core.graph import TensorInfo
from opdiff.metrics.widening import widened

# What a finite result beyond the dtype's range becomes. It depends on the chip.
Overflow = Literal["saturate", "inf"]


def rounded(values: Array, dtype: DType, overflow: Overflow) -> Array:
    held: Any = ml_dtypes.bfloat16 if dtype is BFLOAT16 else dtype.decoded
    if values.dtype == held:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        if overflow == "saturate" and values.dtype.kind == "f" and values.size:
            top = dtype.largest
            if not -top <= float(values.min()) <= float(values.max()) <= top:
                values = np.where(np.isinf(values), values, np.clip(values, -top, top))
        return values.astype(held)


class Buffer:
    """`values` are in logical order. The bytes are made only if they are dumped."""

    def __init__(self, values: Array, info: TensorInfo, groups: int = 1) -> None:
        assert info.dtype and info.layout and info.origin_shape is not None
        is_dynamic = -1 in info.origin_shape
        self.values = values if is_dynamic else values.reshape(info.origin_shape)
        self.dtype, self.info, self.groups = info.dtype, info, groups
        self.recipe = layouts.design(
            info.layout, info.origin_layout, self.values.shape, info.dtype, groups
        )

    @cached_property
    def payload(self) -> bytes:
        """In the device's layout, with its padding."""
        return (self.values if self.recipe.is_plain else self.recipe.pack(self.values)).tobytes()

    @cached_property
    def widened(self) -> Array:
        """As a kernel computes with them."""
        return self.values.astype(np.float32) if self.dtype is BFLOAT16 else widened(self.values)
