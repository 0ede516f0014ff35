"""Telling whether a model's files are still the ones that a reference was made from."""

import os
import zlib
from functools import lru_cache

_BLOCK = 1 << 20


def checksum(path: str) -> str:
    """Size and CRC-32. It guards against a new export, not an attacker, so speed comes first."""
    status = os.stat(path)
    crc = _crc(path, status.st_size, (status.st_ino, status.st_ctime_ns))
    return f"{status.st_size}:{crc:08x}"


def is_unchanged(path: str, recorded: str) -> bool:
    """A file of another size is not read."""
    try:
        return recorded.startswith(f"{os.path.getsize(path)}:") and checksum(path) == recorded
    except OSError:
        return False


@lru_cache(maxsize=1024)  # every step of a series names the same model
def _crc(path: str, size: int, version: tuple[int, int]) -> int:
    value = 0
    with open(path, "rb") as file:
        for _ in range(0, size, _BLOCK):
            value = zlib.crc32(file.read(_BLOCK), value)
    return value
