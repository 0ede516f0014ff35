"""Finding rows among other rows by their values."""

from __future__ import annotations

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array

_PROBES = 32  # rows that are looked for at once
_AROUND = np.array([-4, -2, -1, 1, 2, 4])  # the neighbours that tell equal rows apart
_TINY = 1e-30


def finite(values: Array) -> Array:
    """As doubles, with 0 for NaN and inf. The other functions here take only such values."""
    return np.where(np.isfinite(values), values, np.float64(0)).astype(float, copy=False)


def levelled(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """Both, with large columns shrunk: a few huge channels would make all rows look alike."""
    sizes = np.sqrt(np.square(theirs).mean(0))
    sizes = np.maximum(sizes, np.median(sizes) or sizes.max() or 1)
    return ours / sizes, theirs / sizes


def distances(ours: Array, theirs: Array) -> Array:
    """Of each row from its fellow, relative to the larger of the two."""
    sizes = np.maximum(np.square(ours).sum(-1), np.square(theirs).sum(-1))
    return np.asarray(np.sqrt(np.square(ours - theirs).sum(-1) / (sizes + _TINY)))


def typical_distance(ours: Array, theirs: Array) -> float:
    """The median row's, so that a fault in a few rows leaves a tensor recognisable."""
    return float(np.median(distances(*levelled(ours, theirs))))


def located(ours: Array, theirs: Array) -> Array:
    """For each of our rows, the number of theirs that it is, or -1.

    Rows come in runs, as the tokens of a sequence do. So only a few are looked for among all of
    theirs, and each that is found is followed both ways.
    """
    found, is_open = np.full(len(ours), -1), np.ones(len(ours), bool)
    own, other = np.square(ours).sum(1), np.square(theirs).sum(1)
    while (pending := np.flatnonzero(is_open)).size:
        probes = pending[:: -(-len(pending) // _PROBES)]
        squares = own[probes, None] + other - 2 * ours[probes] @ theirs.T
        table = np.sqrt(squares.clip(0) / (np.maximum(own[probes, None], other) + _TINY))
        if table.min() > thresholds.GROSS and len(pending) == len(ours):
            break
        for row, apart in zip(probes, table, strict=True):
            is_new, is_open[row] = is_open[row], False
            if not is_new or (least := apart.min()) > thresholds.GROSS:
                continue
            ties = np.flatnonzero(apart <= least + thresholds.FLOAT32_STEP)
            place = _in_context(ours, theirs, row, ties)
            limit = min(thresholds.CLEARLY * least + thresholds.FLOAT32_STEP, thresholds.GROSS)
            before, after = (
                _run(ours[row::way], theirs[place::way], is_open[row::way], limit)
                for way in (-1, 1)
            )
            found[row - before : row + after + 1] = np.arange(place - before, place + after + 1)
            is_open[row - before : row + after + 1] = False
    return found


def bridged(found: Array, is_free: Array) -> Array:
    """`found`, where a lost or doubled row takes the unused one that continues its neighbour.

    So a wrong row is still set beside the row that it should have been.
    """
    found = found.copy()
    uses = np.bincount(found[found >= 0], minlength=len(is_free))
    doubtful = np.flatnonzero((found < 0) | (uses[found] > 1))
    for way in (1, -1):
        for row in doubtful[::way]:
            is_settled = found[row] >= 0 and uses[found[row]] == 1
            if is_settled or not 0 <= row - way < len(found) or found[row - way] < 0:
                continue
            place = found[row - way] + way
            if 0 <= place < len(uses) and is_free[place] and not uses[place]:
                uses[found[row]] -= found[row] >= 0
                found[row], uses[place] = place, 1
    return found


def _in_context(ours: Array, theirs: Array, row: int, ties: Array) -> int:
    if len(ties) == 1:
        return int(ties[0])
    around = ours.take(row + _AROUND, 0, mode="clip")
    apart = distances(around, theirs.take(ties[:, None] + _AROUND, 0, mode="clip"))
    return int(ties[np.lexsort((np.abs(ties - row), (apart > thresholds.GROSS).sum(1)))[0]])


def _run(ours: Array, theirs: Array, is_open: Array, limit: float) -> int:
    """How many rows after the first go on being alike."""
    start, end = 1, min(len(ours), len(theirs))
    while start < end:
        part = slice(start, min(4 * start, end))
        is_alike = is_open[part] & (distances(ours[part], theirs[part]) <= limit)
        if not is_alike.all():
            return start - 1 + int(is_alike.argmin())
        start = part.stop
    return end - 1
