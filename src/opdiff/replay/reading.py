"""Every guess and every draw of one operator reads the same inputs, so they are kept meanwhile."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.tensor import keeping_fetched
from opdiff.core.view import View
from opdiff.metrics.widening import widened

_KEPT_BYTES = 1 << 24  # on each thread


class _Kept(dict[Hashable, tuple[Sequence[object], Array]]):
    """Holding the sources keeps their `id` from being used again."""

    def __init__(self, room: int) -> None:
        self.room, self.nbytes = room, 0


_kept: ContextVar[_Kept | None] = ContextVar("kept", default=None)


@contextmanager
def keeping_reads(room: int = _KEPT_BYTES) -> Iterator[None]:
    token = _kept.set(_Kept(room))
    try:
        with keeping_fetched():
            yield
    finally:
        _kept.reset(token)


def read(view: View, box: Box) -> Array:
    """As `boxes.read`, but the array may be shared: do not change it."""
    return once([view], box, lambda: view.read(boxes.origin(box), boxes.extents(box), widened))


def once(sources: Sequence[object], box: Box, compute: Callable[[], Array], how: str = "") -> Array:
    """A box that follows from these very objects, and from `how`."""
    if (kept := _kept.get()) is None:
        return compute()
    key = (how, *map(id, sources), *[(part.start, part.stop) for part in box])
    if key in kept:
        kept[key] = kept.pop(key)  # the latest goes last
        return kept[key][1]
    values = compute()
    if isinstance(values, np.ndarray) and values.nbytes <= kept.room:
        kept[key], kept.nbytes = (sources, values), kept.nbytes + values.nbytes
        while kept.nbytes > kept.room:
            kept.nbytes -= kept.pop(next(iter(kept)))[1].nbytes
    return values
