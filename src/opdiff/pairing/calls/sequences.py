"""Aligning two sequences of calls, of which either may have calls that the other lacks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.run import OpRecord, Slots
from opdiff.core.tensor import Tensor
from opdiff.pairing.calls.records import call_of, sizes

_WINDOW, _WIDEST = 48, 1536  # calls


def aligned(ours: Sequence[OpRecord], theirs: Sequence[OpRecord]) -> list[tuple[int, int]]:
    """Calls pair if they are of one function and one size. Likeness of values breaks ties."""
    codes: dict[object, int] = {}
    kinds = [[codes.setdefault(_kind(x), len(codes)) for x in side] for side in (ours, theirs)]
    if kinds[0] == kinds[1]:
        return [(n, n) for n in range(len(ours))]
    shared = set(kinds[0]) & set(kinds[1])
    left, right = ([n for n, kind in enumerate(side) if kind in shared] for side in kinds)
    tables = (
        np.array([(own[n], *_marks(side[n])) for n in kept], float).reshape(-1, 4)
        for side, own, kept in zip((ours, theirs), kinds, (left, right), strict=True)
    )
    with np.errstate(all="ignore"):
        return [(left[i], right[j]) for i, j in _walk(*tables)]


def _kind(record: OpRecord) -> object:
    """`x + y`, `x += y` and `torch.add(x, y)` are one function."""
    name = record.type if call_of(record).module is None else ""
    name = name[3:] if name.startswith("__i") else name
    return name.strip("_"), sizes(record.outputs or record.inputs)[:1]


def _marks(record: OpRecord) -> tuple[float, float, float]:
    numbers = (x for x in call_of(record).arguments.values() if not isinstance(x, str))
    return _size(record.inputs), _size(record.outputs), next(numbers, 0.0)


def _size(slots: Slots) -> float:
    first = next(iter(slots.values()), None)
    summary = first.summary if isinstance(first, Tensor) else None
    return (summary.norm or summary.max or 0.0) if summary else 0.0


def _walk(ours: Array, theirs: Array) -> Iterator[tuple[int, int]]:
    """A window at a time, so that the work grows with the length. Its far half is not trusted."""
    i, j, width = 0, 0, _WINDOW
    while i < len(ours) and j < len(theirs):
        pairs = _best(ours[i : i + width], theirs[j : j + width])
        is_last = i + width >= len(ours) and j + width >= len(theirs)
        most = min(width, len(ours) - i, len(theirs) - j)
        if not is_last and width < _WIDEST and (2 * len(pairs) < most or most < width):
            width *= 2  # a long stretch is on one side only
            continue
        kept = pairs if is_last else pairs[: (len(pairs) + 1) // 2]
        yield from ((i + a, j + b) for a, b in kept)
        if is_last:
            return
        if kept:
            i, j, width = i + kept[-1][0] + 1, j + kept[-1][1] + 1, _WINDOW
        elif len(ours) - i > len(theirs) - j:
            i += width
        else:
            j += width


def _best(ours: Array, theirs: Array) -> list[tuple[int, int]]:
    """The pairs, in order on both sides, with the highest total score. Ties go to the earliest."""
    left, right = ours[:, None, 1:], theirs[None, :, 1:]
    apart = np.nan_to_num(np.abs(left - right) / (np.abs(left) + np.abs(right)))
    scores = (ours[:, :1] == theirs[:, 0]) * (4 - np.sqrt(apart.clip(0, 1)).sum(2))
    totals = np.zeros((len(ours) + 1, len(theirs) + 1))
    for i, row in enumerate(scores):
        best = np.maximum(totals[i, 1:], totals[i, :-1] + row)
        np.maximum.accumulate(best, out=totals[i + 1, 1:])
    pairs, i, j = [], len(ours), len(theirs)
    while i and j:
        if totals[i, j] == totals[i - 1, j]:
            i -= 1
        elif totals[i, j] == totals[i, j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            pairs.append((i, j))
    return pairs[::-1]
