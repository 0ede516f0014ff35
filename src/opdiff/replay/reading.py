"""Every guess and every draw of one operator reads the same inputs, so they are kept meanwhile."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.view import View
from opdiff.metrics.widening import widened

_KEPT_BYTES = 1 << 24  # on each thread


class _Kept(dict[Hashable, tuple[View, Array]]):
    """Holding each view keeps its `id` from being used again."""

    nbytes = 0


_kept: ContextVar[_Kept | None] = ContextVar("kept", default=None)


@contextmanager
def keeping_reads() -> Iterator[None]:
    token = _kept.set(_Kept())
    try:
        yield
    finally:
        _kept.reset(token)


def read(view: View, box: Box) -> Array:
    """The array may be shared: do not change it."""
    if (kept := _kept.get()) is None:
        return _read(view, box)
    key = (id(view), *[(part.start, part.stop) for part in box])
    if key in kept:
        return kept[key][1]
    values = _read(view, box)
    if values.nbytes <= _KEPT_BYTES:
        if kept.nbytes + values.nbytes > _KEPT_BYTES:
            kept.clear()
            kept.nbytes = 0
        kept[key], kept.nbytes = (view, values), kept.nbytes + values.nbytes
    return values


def _read(view: View, box: Box) -> Array:
    return widened(view.read(boxes.origin(box), boxes.extents(box)))
