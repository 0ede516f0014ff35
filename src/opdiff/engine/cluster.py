"""A Dask cluster as an executor that gives up when the cluster is gone. Dask itself waits on."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from opdiff.core.errors import OpdiffError, import_extra
from opdiff.core.messages import Message

T = TypeVar("T")

CONNECT_SECONDS = 10
PATIENCE_SECONDS = 30  # time for a worker that died to be started again
_POLL_SECONDS = 1


class ClusterLost(OpdiffError):
    """No further task can run, whatever it is."""


async def _result(remote: Any) -> Any:
    return await remote


class Cluster(Executor):
    def __init__(self, address: str) -> None:
        self._dask, self._address = import_extra("distributed", "dask"), address
        self._loss: Message | None = None
        try:
            self._client = self._dask.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            message = Message("engine.no_scheduler", address=address, error=error)
            raise OpdiffError(message) from error
        self.threads = self._count_threads(CONNECT_SECONDS) or 0
        if not self.threads:
            self.shutdown()
            raise OpdiffError(Message("engine.no_workers", address=address))

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if self._loss:
            self._give_up(self._loss)
        try:
            remote = self._client.submit(fn, *args, pure=False, **kwargs)
        except Exception:  # a closed client raises no class of its own
            if self._client.status == "running":
                raise
            self._give_up(Message("engine.scheduler_lost", address=self._address))
        import asyncio

        # Dask's own executor logs a traceback for each result that is lost with its worker.
        return asyncio.run_coroutine_threadsafe(_result(remote), self._client.loop.asyncio_loop)

    def wait(self, future: Future[T]) -> T:
        """A task may take any time, as long as the cluster still has a worker."""
        last_seen = time.monotonic()
        while not futures.wait([future], _POLL_SECONDS).done:
            if threads := self._count_threads(PATIENCE_SECONDS):
                last_seen = time.monotonic()
            elif threads is None:
                self._give_up(Message("engine.scheduler_lost", address=self._address))
            elif time.monotonic() - last_seen > PATIENCE_SECONDS:
                seconds = PATIENCE_SECONDS
                self._give_up(
                    Message("engine.workers_lost", address=self._address, seconds=seconds)
                )
        # Once its scheduler has gone, Dask cancels every task or fails to fetch its result.
        gone = futures.CancelledError, self._dask.comm.CommClosedError
        if future.cancelled() or isinstance(future.exception(), gone):
            self._give_up(Message("engine.scheduler_lost", address=self._address))
        if isinstance(future.exception(), self._dask.KilledWorker):
            self._give_up(Message("engine.workers_killed", address=self._address))
        return future.result()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        import logging

        def is_news(record: logging.LogRecord) -> bool:
            return not self._loss  # closing a client that is reconnecting logs a traceback

        (log := logging.getLogger("distributed.client")).addFilter(is_news)
        with suppress(Exception):  # a scheduler that is gone cannot answer the goodbye
            self._client.close(timeout=_POLL_SECONDS if self._loss else CONNECT_SECONDS)
        log.removeFilter(is_news)

    def _count_threads(self, seconds: float) -> int | None:
        """None if the scheduler does not answer in that time."""
        try:
            counts = self._client.sync(self._client.scheduler.ncores, callback_timeout=seconds)
        except Exception:  # a timeout, a closed connection or a closed client
            return None
        return int(sum(counts.values()))

    def _give_up(self, loss: Message) -> NoReturn:
        self._loss = loss
        raise ClusterLost(loss)
