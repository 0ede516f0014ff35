"""Running tasks that are nearly all Python, which threads cannot speed up, in forked processes.

Children inherit the tasks, so only results are pickled. A pool takes longer to start.
"""

import os
import pickle
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from typing import BinaryIO, TypeVar

T = TypeVar("T")

_PIPE_BYTES = 1 << 20  # of results that a child may be ahead by; the most that Linux allows anyone
# They keep their threads, and a device's driver may not even bear a trial.
_DRIVERS = frozenset({"torch", "tensorflow", "acl", "mindspore"})


def can_fork(uses_blas: bool = False) -> bool:
    """Whether this is Linux, and no other thread would be running at a fork.

    Native threads count too: OpenMP's, behind a matrix product, would hang a child. But NumPy's
    OpenBLAS ends its own before each fork, so one is tried, whose child ends at once. A task
    that `uses_blas` would start them again in every process, and they would fight for the cores.
    """
    if sys.platform != "linux" or threading.active_count() > 1:
        return False
    with suppress(OSError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of the threads that stay
        if _threads() > 1 and not uses_blas and _DRIVERS.isdisjoint(sys.modules):
            _end(os.fork() or os._exit(0))
        return _threads() == 1
    return False


def _threads() -> int:
    return len(os.listdir("/proc/self/task"))


def run_forked(tasks: Sequence[Callable[[], T]], count: int) -> Iterator[T]:
    """The tasks' results, in order. They are dealt out to this process and `count - 1` children.

    This process takes over from a child that fails, so a task must be safe to run again.
    """
    with ExitStack() as children:
        shares = [_one_ahead(tasks[::count])]
        for share in (tasks[n::count] for n in range(1, count)):
            shares.append(_received(_forked(share, children), share))
        for results in islice(cycle(shares), len(tasks)):
            yield next(results)


def _one_ahead(tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
    """Gives each result only after the next task has run, so as to wait less for children."""
    results: deque[T] = deque()
    for task in tasks:
        results.append(task())
        if len(results) > 1:
            yield results.popleft()
    yield from results


def _forked(tasks: Sequence[Callable[[], T]], children: ExitStack) -> BinaryIO:
    """Starts a child, and returns the pipe that its results come through."""
    import fcntl  # which not every system has

    ours, theirs = os.pipe()
    pipe = children.enter_context(open(ours, "rb"))  # noqa: SIM115
    with suppress(OSError):  # a limit on the user's pipes
        fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    with open(theirs, "wb") as answers, suppress(OSError):  # a limit on processes or memory
        if not (child := os.fork()):
            try:
                pipe.close()  # so that writing fails if the parent is killed
                for task in tasks:
                    pickle.dump(task(), answers)
                    answers.flush()
            finally:
                os._exit(0)
        children.callback(_end, child)
    return pipe


def _received(pipe: BinaryIO, tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
    """A child's results, and then those that it did not give. Only it can write to the pipe."""
    for task in tasks:
        try:
            result = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            result = task()
        yield result


def _end(child: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):  # a host may reap all its children
        if not os.waitpid(child, os.WNOHANG)[0]:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
