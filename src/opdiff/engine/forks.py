"""Running tasks that are nearly all Python, which threads cannot speed up, in forked processes."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_inherited: Sequence[Callable[[], Any]] = ()


def can_fork() -> bool:
    """A child inherits the locks that other threads hold, and macOS's libraries forbid it.

    A worker of a `multiprocessing.Pool` is a daemon, and may have no children.
    """
    from multiprocessing import current_process

    is_alone = threading.active_count() == 1
    return sys.platform == "linux" and is_alone and not current_process().daemon


def run_forked(tasks: Sequence[Callable[[], T]], count: int) -> Iterator[T]:
    """The tasks' results, in order. Children inherit the tasks, so only results are pickled."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    pool = ProcessPoolExecutor(count, get_context("fork"), _adopt, (tasks,))
    try:
        yield from pool.map(_run, range(len(tasks)))
    finally:
        pool.shutdown(cancel_futures=True)


def _adopt(tasks: Sequence[Callable[[], Any]]) -> None:
    global _inherited
    _inherited = tasks
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """If the parent is killed, its children would wait for tasks for ever."""
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _run(number: int) -> Any:
    return _inherited[number]()
