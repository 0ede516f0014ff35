"""Work that pauses between its stages, so that many small pieces can take each stage together.

Code that has just run is still in the processor's caches. That halves the time of a tiny run.
"""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import TypeVar

T = TypeVar("T")
Staged = Generator[None, None, T]


def in_step(works: Sequence[Staged[T]]) -> list[T]:
    """Their results, in order."""
    results: dict[int, T] = {}
    with ExitStack() as unfinished:
        for work in works:
            unfinished.enter_context(closing(work))
        while len(results) < len(works):
            for number, work in enumerate(works):
                try:
                    if number not in results:
                        next(work)
                except StopIteration as end:
                    results[number] = end.value
    return [results[number] for number in range(len(works))]
