"""Whether a consumer's input holds the very bytes that its producer wrote."""

import ctypes
import math
import sys
import threading
from collections.abc import Sequence
from functools import partial
from itertools import compress

from opdiff.core import cancel
from opdiff.core.codes import as_codes
from opdiff.core.errors import OpdiffError
from opdiff.core.tensor import Stream, Tensor
from opdiff.metrics.passes import LIBC, RunAll

_CHUNK = 1 << 20  # each read must win the GIL back
_RANGE_BYTES = 1 << 25  # of a tensor that is shared among workers
_AT_ONCE = 8  # open copies. A mask can have more readers than a process may have open files
# Unlike `==`, it releases the GIL.
_memcmp = LIBC.memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.pair = (ctypes.create_string_buffer(_CHUNK), ctypes.create_string_buffer(_CHUNK))


_buffers = _Buffers()


class Copies:
    """Tensors that should hold an original's bytes.

    A walk over the original compares them on its way. If that leaves any byte in doubt, as when
    one differs, they are read again.
    """

    def __init__(self, original: Tensor, candidates: Sequence[Tensor]) -> None:
        self._original, storage = original, _storage(original)
        self._is_alike = [_storage(tensor) == storage for tensor in candidates]
        self._alike = list(compress(candidates, self._is_alike))
        self.walked = self._alike[:_AT_ONCE]
        self.proved_bytes = 0  # by one walk, which reads no byte twice

    def are_same(self, run_all: RunAll | None = None) -> list[bool | None]:
        """None for a candidate that is stored otherwise, or if a file is damaged."""
        try:
            same = iter(self._compared(run_all))
        except OpdiffError:
            return [None] * len(self._is_alike)
        return [next(same) if is_alike else None for is_alike in self._is_alike]

    def _compared(self, run_all: RunAll | None) -> list[bool]:
        is_proved = self.proved_bytes == len(self.walked) * self._original.nbytes
        same = [True] * len(self.walked) if is_proved else []
        while copies := self._alike[len(same) : len(same) + _AT_ONCE]:
            same += _in_ranges(self._original, copies, run_all)
        return same


def _in_ranges(original: Tensor, copies: list[Tensor], run_all: RunAll | None) -> list[bool]:
    original, *copies = as_codes([original, *copies])
    if run_all is None or any(tensor.fetch for tensor in (original, *copies)):
        return same_bytes(original, copies)
    starts = range(0, original.nbytes, _RANGE_BYTES)
    parts = run_all([partial(same_bytes, original, copies, x, _RANGE_BYTES) for x in starts])
    return list(map(all, zip(*parts, strict=True)))


def _storage(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, math.prod(tensor.shape), tensor.big_endian, tensor.fortran


def same_bytes(
    original: Tensor, copies: Sequence[Tensor], first: int = 0, most: int = sys.maxsize
) -> list[bool]:
    """From byte `first` on. Each copy must be as long as the original, which is read only once."""
    same, size = [True] * len(copies), min(original.nbytes, first + most)
    streams: list[Stream] = []
    try:
        for tensor in (original, *copies):
            streams.append(tensor.open())
        for start in range(first, size, _CHUNK):
            cancel.check()
            length, (expected, found) = min(size - start, _CHUNK), _buffers.pair
            original.read_into(streams[0], start, memoryview(expected)[:length])
            for i, copy in enumerate(copies):
                if same[i]:
                    copy.read_into(streams[i + 1], start, memoryview(found)[:length])
                    same[i] = not _memcmp(expected, found, length)
    finally:
        for stream in streams:
            stream.close()
    return same
