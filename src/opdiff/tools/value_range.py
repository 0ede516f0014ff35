"""The range and mean of one tensor's values, in bounded memory."""

import math
from typing import NamedTuple

import numpy as np

from opdiff.core import layouts
from opdiff.core.boxes import read_boxes
from opdiff.core.dtypes import widened
from opdiff.core.view import View

_SPECIAL = (np.isnan, np.isposinf, np.isneginf)


class ValueRange(NamedTuple):
    """Over the finite values, and None without any. Complex numbers count by magnitude."""

    min: float | None
    max: float | None
    mean: float | None
    nan: int
    positive_inf: int
    negative_inf: int

    @property
    def inf(self) -> int:
        return self.positive_inf + self.negative_inf


def value_range(view: View) -> ValueRange:
    size = math.prod(view.shape)
    if size == view.tensor.size:  # without padding, the order does not matter
        view = View(view.tensor, layouts.plain((size,)))
    lows, highs, means, counts = [], [], [], []
    special = np.zeros(3, np.int64)
    for _, values in read_boxes(view):
        values = widened(values)  # NumPy's float16 arithmetic is far slower
        if values.dtype.kind == "c":
            with np.errstate(invalid="ignore"):  # a signalling NaN would warn
                values = np.abs(values.astype(np.complex128))
        elif values.dtype == bool:
            values = values.view(np.uint8)
        low, high = values.min().item(), values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            special += [np.count_nonzero(test(values)) for test in _SPECIAL]
            if not (values := values[np.isfinite(values)]).size:
                continue
            low, high = values.min().item(), values.max().item()
        lows.append(low)
        highs.append(high)
        counts.append(values.size)
        could_overflow = max(-low, high) > 1e290
        means.append((values / values.size).sum() if could_overflow else values.mean(dtype="f8"))
    if not counts:
        return ValueRange(None, None, None, *special.tolist())
    mean = float(np.dot(means, np.divide(counts, sum(counts))))
    return ValueRange(min(lows), max(highs), mean, *special.tolist())
