"""A long wait that has no steps to count. The command line shows it; from Python it is silent."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Tick = Callable[[], object]  # called now and then, while the wait lasts
Display = Callable[[str], AbstractContextManager[Tick]]
_displays: list[Display] = []


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    """For waits on any thread."""
    _displays.append(display)
    try:
        yield
    finally:
        _displays.remove(display)


def waiting(reason: str) -> AbstractContextManager[Tick]:
    return _displays[-1](reason) if _displays else nullcontext(lambda: None)
