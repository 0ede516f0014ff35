"""Where a curve of error against step starts to rise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array

_EARLY = 3  # points that give the level at the start; a rise must last as many


class Rise(NamedTuple):
    place: int  # of the first point that is higher
    clear: int  # of the first that is clearly so
    is_sudden: bool
    before: float
    after: float


def rise_of(errors: Sequence[float]) -> Rise | None:
    """None if the error never stays clearly above where it began."""
    curve = np.maximum(errors, thresholds.FLOAT32_STEP)
    if len(curve) < 2:
        return None
    held = _rolling(curve[::-1], _EARLY).min(1)[::-1]  # from each point on
    earlier = _rolling(curve, thresholds.STEPS_BEFORE).max(1)  # up to each point
    jumps = held[1:] / earlier[:-1]
    # The first update parts two runs at once. A jump needs a level to jump from.
    if (found := np.flatnonzero(jumps[1:] > thresholds.CLEARLY)).size:
        place = int(found[jumps[1:][found].argmax()]) + 2
        return Rise(place, place, True, float(curve[place - 1]), float(curve[place]))
    start = float(np.median(curve[: min(_EARLY, len(curve) // 2)]))
    if not (found := np.flatnonzero(held > thresholds.CLEARLY * start)).size:
        return None
    clear = int(found[0])
    return Rise(bend_of(curve[: clear + 1]), clear, False, start, float(held.max()))


def bend_of(curve: Array) -> int:
    """The first point off the level, in the best fit of a level and then a straight slope."""
    count, centred = len(curve), curve - curve.mean()
    if count < 2:
        return 0
    lengths = np.arange(count - 1, 0, -1.0)  # of the slope, if it starts at point 1, 2, ...
    products = np.cumsum(np.cumsum(centred[::-1]))[::-1][1:]
    sums, squares = lengths * (lengths + 1) / 2, lengths * (lengths + 1) * (2 * lengths + 1) / 6
    return int((products**2 / (squares - sums**2 / count)).argmax()) + 1


def _rolling(curve: Array, length: int) -> Array:
    padded = np.pad(curve, (length - 1, 0), "edge")
    return np.lib.stride_tricks.sliding_window_view(padded, length)
