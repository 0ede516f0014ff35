"""Arithmetic in a narrow type: its range, and sums that are kept in it."""

from collections.abc import Iterable

import numpy as np

from opdiff.core.dtypes import FLOAT16, Array, DType
from opdiff.replay.rounding import nearest

OVERFLOWS = ("saturate", "inf")


def narrowed(values: Array, overflow: str, dtype: DType = FLOAT16) -> Array:
    """Values within a float's range, as a chip that gives "inf" or one that "saturates"."""
    if values.dtype.kind != "f":
        return values
    if overflow == "saturate":
        return np.asarray(np.clip(values, -dtype.largest, dtype.largest))
    return np.where(np.abs(values) > dtype.largest, values * np.inf, values)


def flushed(values: Array, least: float) -> Array:
    return np.where(np.abs(values) < least, 0, values) if values.dtype.kind == "f" else values


def running_sum(terms: Iterable[Array], step: float) -> Array:
    """Each term and each total is rounded to floats that round by `step`."""
    total = np.zeros((), np.float32)
    for term in terms:
        total = nearest(total + nearest(term, step), step)
    return total


def narrow_product(left: Array, right: Array, block: int, step: float) -> Array:
    """A matrix product that adds `block` products exactly, then rounds."""
    parts = (slice(start, start + block) for start in range(0, left.shape[-1], block))
    return running_sum((left[..., part] @ right[..., part, :] for part in parts), step)


def narrow_sum(values: Array, axes: Iterable[int], block: int, step: float) -> Array:
    """The same for a sum along `axes`, which are dropped."""
    axes = sorted(axes)
    terms = np.moveaxis(values, axes, range(len(axes)))
    terms = terms.reshape(-1, *terms.shape[len(axes) :])
    return running_sum((terms[i : i + block].sum(0) for i in range(0, len(terms), block)), step)
