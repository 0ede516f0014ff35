"""Running independent tasks, each a picklable callable, on threads or on a Dask cluster."""

from __future__ import annotations

import gc
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from opdiff.core import cancel
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.engine import forks

T = TypeVar("T")
Progress = Callable[[int, int], None]  # done, of total

_AHEAD = 64  # tasks in flight per worker: enough that one slow task idles nobody
_BETWEEN_COLLECTIONS = 200_000  # new objects
_THREAD_EXIT = 0.001  # seconds for which the system may still list a thread that was joined


class _Threads(Executor):
    """A pool whose threads can end between tasks, as a process with threads must not fork."""

    def __init__(self, count: int, ended: threading.Event) -> None:
        self._new = partial(ThreadPoolExecutor, count, "opdiff", cancel.watch, (ended,))
        self._pool = self._new()

    def submit(self, task: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._pool.submit(task, *args, **kwargs)

    def retire(self) -> None:
        self._pool.shutdown()
        time.sleep(_THREAD_EXIT)
        self._pool = self._new()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.shutdown(wait, cancel_futures=cancel_futures)


class Workers(NamedTuple):
    executor: Executor | None = None  # None runs each task on the calling thread
    size: int = 1
    is_remote: bool = False
    wait: Callable[[Future[Any]], Any] = Future.result

    def run_in_python(
        self, tasks: Sequence[Callable[[], T]], least: int, uses_blas: bool = False
    ) -> Iterable[T]:
        """The results of tasks that threads would only fight over the GIL for, in order.

        They run in forked processes where that is safe. `least` of them are worth a process.
        """
        if (count := min(self.size, len(tasks) // least)) > 1 and isinstance(
            self.executor, _Threads
        ):
            self.executor.retire()
            if forks.can_fork(uses_blas):
                return forks.run_forked(tasks, count)
        return Workers().run(tasks)

    def run(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """The tasks' results, in order."""
        if self.executor is None:
            for task in tasks:
                cancel.check()
                yield task()
            return
        pending: deque[Future[T]] = deque()
        try:
            for task in tasks:
                pending.append(self.executor.submit(task))
                if len(pending) >= _AHEAD * self.size:
                    yield self.wait(pending.popleft())
            while pending:
                yield self.wait(pending.popleft())
        finally:
            for future in pending:
                future.cancel()


@contextmanager
def workers(jobs: int | None = None, scheduler: str | None = None) -> Iterator[Workers]:
    """`jobs` threads, by default one per usable core; or the cluster at `scheduler`."""
    if jobs is not None and jobs < 1:
        raise OpdiffError(Message("engine.too_few_threads", count=jobs))
    with _collecting_seldom(), _pool(jobs, scheduler) as pool:
        yield pool


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A job builds many small objects and few cycles.

    Each full collection would also walk all the caller's objects, and PyTorch has a million.
    """
    usual = gc.get_threshold()
    if not 0 < usual[0] < _BETWEEN_COLLECTIONS:  # the caller, or another job, has seen to it
        yield
        return
    gc.set_threshold(_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextmanager
def _pool(jobs: int | None, scheduler: str | None) -> Iterator[Workers]:
    if scheduler:
        from opdiff.engine.cluster import Cluster

        with Cluster(scheduler) as cluster:
            yield Workers(cluster, cluster.threads, is_remote=True, wait=cluster.wait)
        return
    count, ended = jobs or usable_cores(), threading.Event()
    if count == 1:
        yield Workers()
        return
    with _Threads(count, ended) as pool:
        try:
            yield Workers(pool, count)
        finally:
            ended.set()


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # absent, or "max"
            quota, period = (int(x) for name in files for x in (cgroups / name).read_text().split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1
