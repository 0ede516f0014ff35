"""One tensor as torch.save writes it, read without PyTorch. Its pickle is scanned, never run."""

import math
import os
import pickletools
import zipfile
from functools import partial
from typing import BinaryIO

import numpy as np

from opdiff.core.dtypes import DType
from opdiff.core.errors import DamagedFile
from opdiff.core.layouts import Shape, show
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.dump import damaged

_PICKLE_BYTES = 1 << 16
_INTEGERS = frozenset({"BININT", "BININT1", "BININT2", "LONG1"})
_LOCAL_HEADER_BYTES = 30


def read_tensor(path: str, dtype: DType, shape: Shape) -> Tensor | Unreadable:
    """The tensor in `path`, whose dtype and shape are known from elsewhere."""
    try:
        if not os.path.isfile(path):
            raise DamagedFile(Message("msprobe.no_file"))
        with open(path, "rb") as file:
            return _read(file, path, dtype, shape)
    except OSError as error:
        cause: str = Message("msprobe.unreadable", cause=error.strerror)
    except DamagedFile as error:
        cause = error.message
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        cause = Message("msprobe.not_saved_by_torch")
    return Unreadable(damaged(os.path.basename(path), cause))


def _read(file: BinaryIO, path: str, dtype: DType, shape: Shape) -> Tensor:
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in members or "data/0" not in members or "data/1" in members:
        raise DamagedFile(Message("msprobe.not_one_tensor"))
    file.seek(_start(file, members["data.pkl"]))
    first, strides = _view(file.read(min(members["data.pkl"].file_size, _PICKLE_BYTES)), shape)
    start, size = _start(file, members["data/0"]), members["data/0"].file_size
    reach = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    if not math.prod(shape):
        return Tensor(path, 0, dtype, shape)
    if dtype.nbytes(first + reach) > min(size, file.seek(0, os.SEEK_END) - start):
        raise DamagedFile(
            Message("msprobe.too_few_bytes", size=size, dtype=dtype, shape=show(shape))
        )
    start += dtype.nbytes(first)
    if all(n == 1 or strides[k] == math.prod(shape[k + 1 :]) for k, n in enumerate(shape)):
        return Tensor(path, start, dtype, shape)
    stored = Tensor(path, start, dtype, (reach,))
    return Tensor(path, 0, dtype, shape, fetch=partial(_gathered, stored, shape, strides))


def _start(file: BinaryIO, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin. PyTorch never compresses them."""
    file.seek(member.header_offset)
    header = file.read(_LOCAL_HEADER_BYTES)
    if header[:4] != b"PK\3\4" or member.compress_type != zipfile.ZIP_STORED:
        raise DamagedFile(Message("msprobe.repacked"))
    name, extra = (int.from_bytes(header[at : at + 2], "little") for at in (26, 28))
    return member.header_offset + _LOCAL_HEADER_BYTES + name + extra


def _view(pickle: bytes, shape: Shape) -> tuple[int, Shape]:
    """The numbers that follow the storage are the first element, the shape and the strides."""
    numbers: list[int] = []
    for opcode, argument, _ in pickletools.genops(pickle):
        if opcode.name == "BINPERSID":
            numbers.clear()
        elif opcode.name in _INTEGERS and isinstance(argument, int):
            numbers.append(argument)
    rank = len(shape)
    if len(numbers) != 2 * rank + 1 or tuple(numbers[1 : rank + 1]) != shape or min(numbers) < 0:
        raise DamagedFile(Message("msprobe.other_shape", shape=show(shape)))
    return numbers[0], tuple(numbers[rank + 1 :])


def _gathered(stored: Tensor, shape: Shape, strides: Shape) -> bytes:
    raw = np.empty(stored.nbytes, np.uint8)
    with stored.open() as stream:
        stored.read_into(stream, 0, raw.data)
    width = stored.dtype.nbytes(1)
    steps = [stride * width if n > 1 else 0 for n, stride in zip(shape, strides, strict=True)]
    return np.ndarray(shape, f"V{width}", raw.data, strides=steps).tobytes()
