"""Work that pauses between its stages, so that many small pieces can take each stage together.

Code that has just run is still in the processor's caches. That halves the time of a tiny run.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from typing import TypeVar, cast

T = TypeVar("T")
Staged = Generator[None, None, T]


def whole(work: Staged[T]) -> T:
    return in_step([work])[0]


def within(setting: Callable[[], AbstractContextManager[object]], work: Staged[T]) -> Staged[T]:
    """For a setting of the whole thread, which must not last through the pauses."""
    with closing(work):
        while True:
            try:
                with setting():
                    next(work)
            except StopIteration as end:
                return cast(T, end.value)
            yield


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
