"""Whether a consumer's input holds the very bytes that its producer wrote."""

import ctypes
import os
import sys
import threading
from collections.abc import Sequence

from opdiff.core import cancel
from opdiff.core.tensor import Stream, Tensor

_CHUNK = 1 << 20  # each read must win the GIL back
# Unlike `==`, it releases the GIL.
_memcmp = ctypes.CDLL("msvcrt" if os.name == "nt" else None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.pair = (ctypes.create_string_buffer(_CHUNK), ctypes.create_string_buffer(_CHUNK))


_buffers = _Buffers()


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
