"""The one search for the fewest of something: float32 nodes, unquantised layers, fusion passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def fewest(
    items: Sequence[T], is_enough: Callable[[list[T]], bool], most_trials: int | None = None
) -> list[T]:
    """Drop each item that is not needed, the first ones first. All of `items` must be enough.

    The result was always found to be enough. After `most_trials` it may be longer than it need be.
    """
    return [list(items), *islice(_trials(list(items), is_enough), most_trials)][-1]


def _trials(kept: list[T], is_enough: Callable[[list[T]], bool]) -> Iterator[list[T]]:
    """The shortest list so far, after each trial.

    It drops a stretch at a time, and halves a stretch that holds a needed item. The next stretch
    is as long as the last gap. So one item among a thousand takes about 12 trials, and a list that
    is all needed takes about one for each item.
    """
    start, stretch, gap = 0, len(kept) // 2, 0
    holding = 0  # so many items from `start` are known to hold a needed one
    while start < len(kept):
        if not start and not holding and stretch >= len(kept):
            holding = len(kept)  # none at all is what failed before the search
        if holding == 1:
            start, stretch, gap, holding = start + 1, gap, 0, 0
            continue
        size = holding // 2 or min(max(stretch, 1), len(kept) - start)
        if (rest := kept[:start] + kept[start + size :]) and is_enough(rest):
            kept, gap, holding = rest, gap + size, max(holding - size, 0)
            stretch = 2 * size
        else:
            holding = size
        yield kept
