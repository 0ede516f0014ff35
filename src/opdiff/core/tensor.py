"""A tensor whose shape and dtype are known without reading its values."""

from __future__ import annotations

import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opdiff.core import layouts
from opdiff.core.dtypes import BY_NAME, FLOAT32, Array, DType
from opdiff.core.errors import DamagedFile
from opdiff.core.graph import Port
from opdiff.core.layouts import Recipe, Shape
from opdiff.core.messages import Message
from opdiff.core.summaries import Summary, no_values

_HAS_PREADV = hasattr(os, "preadv")
_KEPT_TENSORS = 4  # an operator's result and an input, on both sides
Fetch = Callable[[], bytes | memoryview]
_kept: ContextVar[dict[Fetch, bytes | memoryview] | None] = ContextVar("fetched", default=None)


class _Sought(io.RawIOBase):
    """A stream that is no file. Each read follows a `seek`."""

    _at = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset
        return offset


class _MemoryStream(_Sought):
    """Reads a buffer where it lies. `io.BytesIO` would first copy an array's."""

    def __init__(self, content: bytes | memoryview) -> None:
        self._content = memoryview(content)

    def readinto(self, buffer: Any) -> int:
        part = self._content[self._at : self._at + len(buffer)]
        memoryview(buffer).cast("B")[: len(part)] = part
        return len(part)


class _ConvertedStream(_Sought):
    """Converts only the elements that are read."""

    def __init__(self, fetch: Elementwise, stored: Stream) -> None:
        self._fetch, self._stored = fetch, stored

    def readinto(self, buffer: Any) -> int:
        values = np.frombuffer(buffer, np.float32)
        held = self._fetch.stored.elements(self._stored, self._at // values.itemsize, values.size)
        values[:] = self._fetch.converted(held)
        return values.nbytes

    def close(self) -> None:
        self._stored.close()
        super().close()


Stream = io.RawIOBase


class Unreadable(NamedTuple):
    """Stands where a tensor should be. `reason` names the file and the cause."""

    reason: str
    damaged: bool = True  # False for a sound file that holds no numbers, such as strings


class Tensor(NamedTuple):
    path: str
    offset: int  # of the first byte, in the file or in what `fetch` returns
    dtype: DType
    shape: Shape  # as stored
    layout: str = "ND"
    origin_shape: Shape | None = None
    origin_layout: str | None = None
    origin: Port | None = None  # the original model's name for this tensor
    groups: int = 1
    address: int = 0
    big_endian: bool = False
    fortran: bool = False
    # For values that are not one range of a file. It must pickle, to travel to a cluster.
    fetch: Fetch | None = None
    summary: Summary | None = None  # where the dump states one

    @staticmethod
    def of(array: Array, path: str = "array") -> Tensor:
        """An array in memory, as a tensor."""
        dtype = BY_NAME[array.dtype.name]
        return Tensor(path, 0, dtype, array.shape, fetch=partial(_encoded, dtype, array))

    @property
    def has_values(self) -> bool:
        return self.fetch is not no_values

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))

    def open(self) -> Stream:
        if isinstance(self.fetch, Elementwise):
            return _ConvertedStream(self.fetch, self.fetch.stored.open())
        try:
            return _MemoryStream(_fetched(self.fetch)) if self.fetch else io.FileIO(self.path)
        except OSError as error:
            raise DamagedFile(
                Message("core.unreadable", path=self.path, cause=error.strerror)
            ) from error

    def read_into(self, stream: Stream, start: int, buffer: memoryview) -> None:
        """Fill `buffer` from byte `start` of the tensor."""
        try:
            at = self.offset + start
            filled = _read_at(stream, at, buffer)
            while filled < len(buffer) and (more := _read_at(stream, at + filled, buffer[filled:])):
                filled += more
        except OSError as error:
            raise DamagedFile(
                Message("core.unreadable", path=self.path, cause=error.strerror)
            ) from error
        if filled < len(buffer):
            raise DamagedFile(Message("core.file_shrank", file=os.path.basename(self.path)))

    def elements(self, stream: Stream, first: int, count: int) -> Array:
        """Some values, in the order in which they are stored."""
        octets, skip = divmod(first, 8)  # 8 elements always fill whole bytes
        raw = np.empty(self.dtype.nbytes(skip + count), np.uint8)
        self.read_into(stream, octets * self.dtype.bits, raw.data)
        return self.dtype.decode(raw, skip + count, self.big_endian)[skip:]

    def stored(self) -> Array:
        """Every value, in the stored shape, padding included."""
        with self.open() as stream:
            values = self.elements(stream, 0, self.size)
        return values.reshape(self.shape, order="F" if self.fortran else "C")

    def recipe(self) -> Recipe:
        """How the stored bytes hold the logical tensor. Without an origin shape, as stored."""
        if self.fortran:
            return layouts.plain(self.shape, fortran=True)
        shape = self.origin_shape
        if shape is None:
            named = self.layout in layouts.PLAIN and len(self.layout) == len(self.shape)
            return layouts.plain(self.shape, self.layout if named else "")
        return layouts.fit(self.layout, self.shape, self.origin_layout, shape, self.groups)

    def read(self) -> Array:
        """Every value, in logical layout, without padding."""
        return self.stored() if self.fortran else self.recipe().unpack(self.stored())


class Elementwise(ABC):
    """A `fetch` of float32 values that each follow from one of `stored`, so a part is cheap."""

    stored: Tensor

    @abstractmethod
    def converted(self, held: Array) -> Array: ...

    def __call__(self) -> bytes:
        return self.converted(self.stored.stored()).tobytes("F" if self.stored.fortran else "C")

    @property
    def tensor(self) -> Tensor:
        return self.stored._replace(offset=0, dtype=FLOAT32, big_endian=False, fetch=self)


@contextmanager
def keeping_fetched() -> Iterator[None]:
    """Meanwhile, a tensor that can only be fetched whole is not fetched again for each part."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def _fetched(fetch: Fetch) -> bytes | memoryview:
    if (kept := _kept.get()) is None:
        return fetch()
    kept[fetch] = kept.pop(fetch, b"") or fetch()  # the latest goes last
    if len(kept) > _KEPT_TENSORS:
        del kept[next(iter(kept))]
    return kept[fetch]


def _read_at(stream: Stream, offset: int, buffer: memoryview) -> int:
    """One system call where possible, as each must win the GIL back."""
    if _HAS_PREADV and isinstance(stream, io.FileIO):
        return os.preadv(stream.fileno(), [buffer], offset)
    stream.seek(offset)
    return stream.readinto(buffer) or 0


def _encoded(dtype: DType, array: Array) -> memoryview:
    return dtype.encode(array).data
