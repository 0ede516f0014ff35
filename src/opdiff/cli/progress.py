"""For a terminal: a label at once, and a progress bar if the job turns out to be slow."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from opdiff.cli.console import in_words, printable

_PATIENCE = 0.3  # seconds; importing rich would slow a quicker job noticeably
_FRAME = 0.1  # seconds between redraws
_CLEAR_LINE = "\x1b[K"


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    label = in_words(label)
    due = time.monotonic() + _PATIENCE
    bar: Any = None

    def update(done: int, total: int) -> None:
        nonlocal bar, due
        if time.monotonic() < due and not (bar and done == total):
            return
        if bar is None:
            from rich.console import Console
            from rich.progress import Progress

            # Without a thread to redraw it, since the job may yet fork.
            console = Console(stderr=True)
            bar = stack.enter_context(Progress(console=console, transient=True, auto_refresh=False))
            bar.add_task(label, total=total)
        bar.update(bar.task_ids[0], completed=done, total=total, refresh=True)
        due = time.monotonic() + _FRAME

    # Reading headers comes before any progress.
    waiting = f"{label}..."
    print(waiting, end="\r", file=sys.stderr, flush=True)
    with ExitStack() as stack:
        # A Chinese character is two columns wide.
        stack.callback(print, "  " * len(waiting), end="\r", file=sys.stderr, flush=True)
        yield update


@contextmanager
def status_line() -> Iterator[Callable[[str], None] | None]:
    """One line that says which step is running."""
    if not sys.stderr.isatty():
        yield None
        return

    def show(step: str) -> None:
        text = f"{printable(in_words(step))}..." if step else ""
        print(f"\r{_CLEAR_LINE}{text}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")


@contextmanager
def dots(reason: str) -> Iterator[Callable[[], None]]:
    """Says why nothing seems to happen, and adds a dot for each tick."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    print(in_words(reason), end=" ", file=sys.stderr, flush=True)
    try:
        yield lambda: print(end=".", file=sys.stderr, flush=True)
    finally:
        print(file=sys.stderr)
