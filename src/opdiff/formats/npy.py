"""NumPy's .npy files. The header is matched, never evaluated, and nothing is unpickled."""

import re
from functools import lru_cache

import numpy as np

from opdiff.core.compact import NO_SLOTS
from opdiff.core.dtypes import BFLOAT16, BY_NAME, DTYPES
from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.dump import Dump, Form, OpenFile, form_of, place

_DESCR = re.compile(rb"""['"]descr['"]\s*:\s*(?:['"]([<>|=]?)([^'"]{1,32})['"]|\[)""")
_ORDER = re.compile(rb"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(rb"""['"]shape['"]\s*:\s*\(([\d,L ]{0,4000})\)""")
_DTYPES = {
    np.dtype(dtype.name).str[1:].encode(): dtype for dtype in DTYPES if dtype.name == dtype.decoded
} | {b"f1": BY_NAME["float8_e5m2"], b"bfloat16": BFLOAT16}


def read(source: OpenFile) -> Dump:
    head = source.head
    start = 10 if head[6:7] == b"\x01" else 12
    length = int.from_bytes(head[8:start], "little")
    form, big_endian, fortran = _parse(source.header(start, length))
    size = form.nbytes if isinstance(form, Form) else 0
    tensor = place(source, ("output", 0), form, start + length, size)
    if (big_endian or fortran) and isinstance(tensor, Tensor):
        tensor = tensor._replace(big_endian=big_endian, fortran=fortran)
    return Dump("npy", NO_SLOTS, {0: tensor})


@lru_cache(maxsize=4096)
def _parse(header: bytes) -> tuple[Form | Unreadable, bool, bool]:
    descr, order, shape = _DESCR.search(header), _ORDER.search(header), _SHAPE.search(header)
    if not (descr and order and shape):
        raise DamagedFile(Message("formats.bad_npy_header"))
    byte_order, code = descr.groups(b"")
    # ml_dtypes saves bfloat16 as '<V2'. Two bytes of no type are '|V2'.
    dtype = BFLOAT16 if (byte_order, code) == (b"<", b"V2") else _DTYPES.get(code)
    if dtype is None:
        if kind := _OTHER_KINDS.get(code[:1]):
            return Unreadable(Message(f"npy_kind.{kind}"), damaged=False), False, False
        name = code.decode("ascii", "replace")
        return Unreadable(Message("formats.unknown_npy_dtype", dtype=name)), False, False
    dims = [int(extent) for extent in re.findall(rb"\d+", shape[1])]
    big_endian = byte_order == b">" and dtype.bits > 8
    return form_of(dtype, dims, "ND"), big_endian, order[1] == b"True" and len(dims) > 1


_OTHER_KINDS = {
    b"": "records",
    b"O": "objects",
    b"S": "strings",
    b"U": "strings",
    b"M": "dates",
    b"m": "durations",
    b"V": "bytes",
}
