"""Checks that decline a replay whose shapes do not fit each other.

Shapes and attributes come from users' files and from guesses, so kernels check them before NumPy
sees them. Whatever NumPy still raises is then our own fault, and stops the run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.replay.protocol import Declined

# Padding may make an array this many times as large, and add this many elements.
_MOST_GROWTH, _MOST_ADDED = 16, 1 << 24


def require(fits: object) -> None:
    if not fits:
        raise Declined(Message("declined.shapes"))


def require_room(padded: Sequence[int], size: int) -> None:
    """Declines padding that would fill the memory, as a damaged attribute can ask for."""
    require(math.prod(max(n, 1) for n in padded) <= _MOST_GROWTH * size + _MOST_ADDED)


def require_broadcast(arrays: Sequence[Array]) -> None:
    shapes = {x.shape for x in arrays}
    for axis in range(1, 1 + max(map(len, shapes))) if len(shapes) > 1 else ():
        require(len({shape[-axis] for shape in shapes if len(shape) >= axis} - {1}) <= 1)


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the first."""
    require(-rank <= axis < rank)
    return axis % rank


def reshaped(values: Array, shape: Sequence[int]) -> Array:
    """As NumPy's `reshape`, with at most one extent of -1."""
    known = math.prod(n for n in shape if n != -1)
    require(known and not values.size % known if -1 in shape else values.size == known)
    return values.reshape(shape)


def stretched(values: Array, shape: Sequence[int]) -> Array:
    """As NumPy's `broadcast_to`."""
    ends = zip(np.shape(values)[::-1], shape[::-1], strict=False)
    require(np.ndim(values) <= len(shape) and all(n in (1, wanted) for n, wanted in ends))
    return np.broadcast_to(values, shape)
