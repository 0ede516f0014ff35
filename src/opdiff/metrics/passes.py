"""Feeding slabs from the files to the kernel, through buffers that each thread reuses."""

from __future__ import annotations

import ctypes
import io
import os
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from opdiff.core import cancel
from opdiff.core.dtypes import FLOAT64, Array, DType
from opdiff.core.errors import DamagedFile
from opdiff.core.tensor import Stream, Tensor
from opdiff.core.view import View
from opdiff.metrics import native, slots, walks

RunAll = Callable[[Iterable[Any]], Iterable[Any]]  # picklable tasks to their results

_LOW_BITS = 0x7FF  # what float64 can lack of a 64-bit integer
_AT_A_TIME = 16  # slabs, between looks for Ctrl-C
LIBC = ctypes.CDLL("msvcrt" if os.name == "nt" else None)
# The kernel reads files itself where it can, so that threads seldom need the GIL.
_PREAD, _MEMCMP = (
    ctypes.cast(LIBC[name], ctypes.c_void_p).value if os.name == "posix" else 0
    for name in ("pread", "memcmp")
)
_FILLED = (-1, 0)  # a side's file and offset, once its buffer holds the slab
_NO_SIDE = (0,) * slots.SIDE_FIELDS

_Side = tuple[int, ...]


class _AlignedBytes:
    def __init__(self, size: int = 0) -> None:
        block = np.empty(size + 128, np.uint8)  # the kernel loads whole vectors, past the end too
        skip = -block.ctypes.data % 64
        self.array = block[skip : skip + size]
        self.bytes, self.address = self.array.data, block.ctypes.data + skip


class _Workspace(threading.local):
    def __init__(self) -> None:
        self.buffers = [
            _AlignedBytes(),
            _AlignedBytes(),
            _AlignedBytes(),
            _AlignedBytes(slots.SCRATCH_BYTES),
        ]

    def reserve(self, which: int, size: int) -> _AlignedBytes:
        if len(self.buffers[which].bytes) < size:
            self.buffers[which] = _AlignedBytes(max(size, 1 << 20))
        return self.buffers[which]


_ACTUAL, _REFERENCE, _TOTALS, _SCRATCH = range(4)
_workspace = _Workspace()


def needs_float64(dtype: DType) -> bool:
    return dtype is FLOAT64 or (dtype.kind == "int" and dtype.bits > 16)


class Pass(NamedTuple):
    """Some phases of the kernel over a range of slabs. It pickles, to run on any worker."""

    actual: View
    reference: View
    precision: str
    phases: int
    totals: Array | tuple[float, ...]  # the settings, or everything that earlier phases found
    slabs: range
    copies: Sequence[Tensor] = ()  # stored as `actual` is. The bytes that prove equal are counted

    def __call__(self) -> Array:
        actual, reference, precision, phases, known, slabs, copies = self
        walk = walks.plan(actual.recipe.shape, actual.recipe.dims, reference.recipe.dims)
        kernel, scratch = native.kernel(precision), _workspace.buffers[_SCRATCH].address
        buffer = _workspace.reserve(_TOTALS, 8 * walk.totals_size)
        totals = np.frombuffer(buffer.bytes, np.float64, walk.totals_size)
        totals[: len(known)] = known

        def run(begin: int, end: int, side_a: _Side, side_r: _Side, *places: int) -> int:
            request = (phases, begin, end, buffer.address, scratch, _PREAD, _MEMCMP)
            fields = (*request, len(places) // 2, *side_a, *side_r, *places)
            return kernel(struct.pack(f"{len(fields)}q", *fields), walk.fields)

        if not slabs:
            run(0, 0, _NO_SIDE, _NO_SIDE)
            return totals.copy()
        with (
            actual.tensor.open() as stream_a,
            reference.tensor.open() as stream_r,
            ExitStack() as files,
        ):
            places = _opened(copies, files)
            side_a = _unread(actual, stream_a, walk, _ACTUAL)
            side_r = _unread(reference, stream_r, walk, _REFERENCE)
            slab = slabs.start
            while 0 <= slab < slabs.stop:
                cancel.check()
                end = min(slab + _AT_A_TIME, slabs.stop) if side_a and side_r else slab + 1
                slab = run(
                    slab,
                    end,
                    side_a or _loaded(actual, stream_a, walk, _ACTUAL, slab),
                    side_r or _loaded(reference, stream_r, walk, _REFERENCE, slab),
                    *places,
                )
                if slab < end:  # a read fell short: Python's will finish it, or say what is wrong
                    side_a = side_r = None
                if slab > slabs.start:
                    phases &= ~slots.RESET
        return totals.copy()


def _opened(copies: Sequence[Tensor], files: ExitStack) -> list[int]:
    """Each one's file and offset. One that cannot be read is no fault of the original's."""
    if any(copy.fetch for copy in copies):
        return []
    try:
        return [n for x in copies for n in (files.enter_context(x.open()).fileno(), x.offset)]
    except DamagedFile:
        return []


def _gathered(view: View, walk: walks.Walk, which: int) -> _Side | None:
    """The side, if the kernel can decode its bytes as they are stored."""
    dtype = view.tensor.dtype
    if dtype.name not in native.gathered_dtypes() or view.tensor.big_endian:
        return None
    buffer = _workspace.reserve(which, walk.buffer_sizes[which] * dtype.bits // 8)
    return buffer.address, native.gather(dtype.name), dtype is FLOAT64, dtype.bits // 8


def _unread(view: View, stream: Stream, walk: walks.Walk, which: int) -> _Side | None:
    """The side, if the kernel can read it from its file."""
    side = _gathered(view, walk, which) if _PREAD and isinstance(stream, io.FileIO) else None
    return side and (*side, stream.fileno(), view.tensor.offset)


def _loaded(view: View, stream: Stream, walk: walks.Walk, which: int, slab: int) -> _Side:
    """The side, with one slab of it in its buffer."""
    dtype, part, size = view.tensor.dtype, walk.region(which, slab), walk.buffer_sizes[which]
    if part.dims == walk.buffered[which] and (side := _gathered(view, walk, which)):
        view.read_bytes(stream, part, _workspace.buffers[which].bytes)
        return *side, *_FILLED
    values = view.values(stream, part).reshape([dim.extent for dim in part.dims])
    name, form = ("float64", 1) if needs_float64(dtype) else ("float32", 0)
    buffer = _workspace.reserve(which, 16 * size)
    room = np.ndarray((2, *(dim.extent for dim in walk.buffered[which])), name, buffer.bytes)
    high, low = room[(slice(None), *map(slice, values.shape))]
    if dtype.kind == "int" and dtype.bits == 64:
        low[:] = bits = values & _LOW_BITS
        values, form = values - bits, buffer.address + 8 * size
    high[:] = values
    return buffer.address, native.gather(name), form, room.itemsize, *_FILLED
