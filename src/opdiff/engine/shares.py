"""Short tasks in Python and NumPy, dealt out to forked processes. A pool takes longer to start."""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO, TypeVar

T = TypeVar("T")


def is_only_thread() -> bool:
    """Native threads count too: OpenMP's, behind a matrix product, would hang a child."""
    with suppress(OSError):
        return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1
    return False


def run_shared(tasks: Sequence[Callable[[], T]], count: int) -> list[T]:
    """The results, in order. This process does the first share, and any that a child fails at.

    So a task must do nothing but return its result.
    """
    results: list[Any] = [None] * len(tasks)
    with ExitStack() as children:
        pipes = [None, *(_forked(tasks[n::count], children) for n in range(1, count))]
        for n, pipe in enumerate(pipes):
            results[n::count] = _received(pipe) or [task() for task in tasks[n::count]]
    return results


def _forked(tasks: Sequence[Callable[[], T]], children: ExitStack) -> BinaryIO | None:
    parent, (ours, theirs) = os.getpid(), os.pipe()
    pipe = children.enter_context(open(ours, "rb"))  # noqa: SIM115
    with open(theirs, "wb") as answer:
        try:
            child = os.fork()
        except OSError:  # a limit on processes or memory
            return None
        if not child:
            try:
                pipe.close()
                pickle.dump(
                    [task() if os.getppid() == parent else os._exit(1) for task in tasks], answer
                )
                answer.flush()
            finally:
                os._exit(0)
    children.callback(_end, child)
    return pipe


def _received(pipe: BinaryIO | None) -> list[Any] | None:
    """Only our own child can write to the pipe."""
    with suppress(EOFError, pickle.UnpicklingError):
        return pickle.load(pipe) if pipe else None
    return None


def _end(child: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):  # a host may reap all its children
        if not os.waitpid(child, os.WNOHANG)[0]:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
