"""Tensors as torch.save writes them, read without PyTorch. The pickle is scanned, never run."""

import math
import os
import zipfile
from functools import partial
from typing import BinaryIO

import numpy as np

from opdiff.core import limits
from opdiff.core.dtypes import BY_NAME, DType
from opdiff.core.errors import DamagedFile
from opdiff.core.layouts import Shape, show
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.dump import damaged, shape_fault
from opdiff.formats.torch_pickle import Strided, tensors_in

_PICKLE_BYTES = 16 * limits.MIB
_LOCAL_HEADER_BYTES = 30
_STORAGES = {
    "Half": "float16", "Float": "float32", "Double": "float64", "Byte": "uint8", "Char": "int8",
    "Short": "int16", "Int": "int32", "Long": "int64", "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}  # fmt: skip


def read_tensor(path: str, dtype: DType, shape: Shape) -> Tensor | Unreadable:
    """The one tensor in `path`, whose dtype and shape an index states."""
    try:
        if not os.path.isfile(path):
            raise DamagedFile(Message("msprobe.no_file"))
        tensors = list(read_tensors(path).values())
        if len(tensors) != 1:
            raise DamagedFile(Message("msprobe.not_one_tensor"))
        if isinstance(found := tensors[0], Tensor) and (found.dtype, found.shape) != (dtype, shape):
            raise DamagedFile(Message("msprobe.other_shape", dtype=dtype, shape=show(shape)))
        return found
    except OSError as error:
        cause: str = Message("msprobe.unreadable", cause=error.strerror)
    except DamagedFile as error:
        cause = error.message
    return Unreadable(damaged(os.path.basename(path), cause))


def read_tensors(path: str) -> dict[str, Tensor | Unreadable]:
    """By their keys, if the file holds a dict or a list."""
    try:
        with open(path, "rb") as file:
            with zipfile.ZipFile(file) as archive:
                members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            file.seek(_start(file, members["data.pkl"]))
            views = tensors_in(file.read(min(members["data.pkl"].file_size, _PICKLE_BYTES)))
            return {
                name: _tensor(file, path, view, members[f"data/{view.storage}"])
                for name, view in views.items()
            }
    except (zipfile.BadZipFile, KeyError, ValueError, NotImplementedError) as error:
        raise DamagedFile(Message("msprobe.not_saved_by_torch")) from error


def _tensor(
    file: BinaryIO, path: str, view: Strided, member: zipfile.ZipInfo
) -> Tensor | Unreadable:
    kind, _, first, shape, strides = view
    kind = kind.removesuffix("Storage")
    dtype = BY_NAME.get(_STORAGES.get(kind, kind.lower()))
    if dtype is None or dtype.bits < 8 or dtype.kind == "opaque":
        return Unreadable(Message("msprobe.unknown_dtype", dtype=kind), damaged=False)
    if shape_fault(shape):
        raise ValueError
    start, size = _start(file, member), member.file_size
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


def _gathered(stored: Tensor, shape: Shape, strides: Shape) -> bytes:
    raw = np.empty(stored.nbytes, np.uint8)
    with stored.open() as stream:
        stored.read_into(stream, 0, raw.data)
    width = stored.dtype.nbytes(1)
    steps = [stride * width if n > 1 else 0 for n, stride in zip(shape, strides, strict=True)]
    return np.ndarray(shape, f"V{width}", raw.data, strides=steps).tobytes()
