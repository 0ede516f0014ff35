"""A .safetensors file: the length of a JSON header, the header, and each tensor's plain bytes."""

import math
import os

import orjson

from opdiff.core import limits
from opdiff.core.dtypes import BY_NAME
from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.dump import shape_fault

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


def read_tensors(path: str) -> dict[str, Tensor | Unreadable]:
    with open(path, "rb") as file:
        size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        try:
            header = orjson.loads(file.read(min(length, size, limits.TEXT_BYTES)))
        except orjson.JSONDecodeError:
            header = None
    if not isinstance(header, dict):
        raise DamagedFile(Message("loose.not_safetensors"))
    header.pop("__metadata__", None)
    return {name: _tensor(path, entry, 8 + length, size) for name, entry in header.items()}


def _tensor(path: str, entry: object, base: int, size: int) -> Tensor | Unreadable:
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            if not (dtype := BY_NAME.get(_DTYPES.get(kind, ""))):
                return Unreadable(Message("msprobe.unknown_dtype", dtype=kind), damaged=False)
            is_shape = all(type(n) is int for n in shape) and not shape_fault(shape)
            is_within = 0 <= start <= end <= size - base
            if is_shape and is_within and end - start == dtype.nbytes(math.prod(shape)):
                return Tensor(path, base + start, dtype, tuple(shape))
    raise DamagedFile(Message("loose.not_safetensors"))
