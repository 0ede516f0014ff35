"""What every container is read into, and the checks that all of them share."""

import math
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from opdiff.core import limits
from opdiff.core.compact import NO_SLOTS
from opdiff.core.dtypes import UNDEFINED, DType
from opdiff.core.errors import DamagedFile
from opdiff.core.graph import Port
from opdiff.core.layouts import Shape, show
from opdiff.core.messages import Message
from opdiff.core.run import Slots
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.slices import Slicing

COPY_AGAIN = Message("formats.copy_again")

# In the order of GE's numbers.
LAYOUTS = (  # noqa: SIM905
    "NCHW NHWC ND NC1HWC0 FRACTAL_Z NC1C0HWPAD NHWC1C0 FSR_NCHW FRACTAL_DECONV C1HWNC0 "
    "FRACTAL_DECONV_TRANSPOSE FRACTAL_DECONV_SP_STRIDE_TRANS NC1HWC0_C04 FRACTAL_Z_C04 CHWN "
    "FRACTAL_DECONV_SP_STRIDE8_TRANS HWCN NC1KHKWHWC0 BN_WEIGHT FILTER_HWCK "
    "HASHTABLE_LOOKUP_LOOKUPS HASHTABLE_LOOKUP_KEYS HASHTABLE_LOOKUP_VALUE "
    "HASHTABLE_LOOKUP_OUTPUT HASHTABLE_LOOKUP_HITS C1HWNCoC0 MD NDHWC FRACTAL_ZZ FRACTAL_NZ NCDHW "
    "DHWCN NDC1HWC0 FRACTAL_Z_3D CN NC DHWNC FRACTAL_Z_3D_TRANSPOSE FRACTAL_ZN_LSTM FRACTAL_Z_G "
    "RESERVED ALL NULL ND_RNN_BIAS FRACTAL_ZN_RNN YUV YUV_A NCL FRACTAL_Z_WINO C1HWC0 "
    "FRACTAL_NZ_C0_16 FRACTAL_NZ_C0_32 FRACTAL_NZ_C0_2 FRACTAL_NZ_C0_4 FRACTAL_NZ_C0_8"
).split()


class Dump(NamedTuple):
    """The contents of one file."""

    container: str
    inputs: Slots
    outputs: Slots
    buffers: Slots = NO_SLOTS
    workspaces: Slots = NO_SLOTS
    op_name: str = ""
    slicing: Slicing | None = None


class OpenFile(NamedTuple):
    """An open file and its first bytes, which hold all of most headers."""

    path: str
    descriptor: int
    size: int
    head: bytes
    thread: int | None = None

    def read(self, start: int, count: int) -> bytes:
        if start + count <= len(self.head):
            return self.head[start : start + count]
        with open(self.descriptor, "rb", closefd=False) as file:
            file.seek(start)
            return file.read(count)

    def header(self, start: int, length: int) -> bytes:
        if length > limits.HEADER_BYTES:
            raise DamagedFile(
                Message("formats.header_too_large", size=length, limit=limits.HEADER_BYTES)
            )
        if start + length > self.size:
            raise DamagedFile(Message("formats.header_cut", size=length))
        return self.read(start, length)


class Form(NamedTuple):
    """What a header states about a tensor, apart from its place. Most forms repeat."""

    dtype: DType
    shape: Shape
    layout: str
    origin_shape: Shape | None
    nbytes: int


@lru_cache(maxsize=256)
def layout_named(number: int) -> str:
    number &= 0xFF  # the higher bits hold the group count and the block size
    return LAYOUTS[number] if number < len(LAYOUTS) else f"FORMAT_{number}"


def spelled_layout(name: str) -> str | None:
    """The layout that a user means. The vendor's tool leaves out two prefixes."""
    spellings = [prefix + name.upper() for prefix in ("", "HASHTABLE_", "FRACTAL_")]
    return next((known for s in spellings for known in LAYOUTS if known.upper() == s), None)


def shape_fault(shape: Sequence[int]) -> str | None:
    if len(shape) > limits.RANK:
        return Message("formats.too_many_axes", count=len(shape), limit=limits.RANK)
    if any(extent < 0 for extent in shape):
        return Message("formats.impossible_shape", shape=show(tuple(shape)))
    if math.prod(extent or 1 for extent in shape) > limits.ELEMENTS:
        return Message("formats.too_many_elements", shape=show(tuple(shape)), limit=limits.ELEMENTS)
    return None


def form_of(
    dtype: DType | None, shape: Sequence[int], layout: str, origin_shape: Sequence[int] = ()
) -> Form | Unreadable:
    """The reason of an Unreadable continues a sentence about the tensor."""
    if dtype is None:
        return Unreadable(Message("formats.unknown_dtype_number"))
    if dtype.kind == "opaque":
        return Unreadable(Message("formats.opaque_dtype", dtype=dtype.name), False)
    if fault := shape_fault(shape):
        return Unreadable(Message("formats.bad_shape", fault=fault))
    # Writers leave the original shape empty where they lack it, and negative where it is dynamic.
    known = tuple(origin_shape) if origin_shape and not shape_fault(origin_shape) else None
    return Form(dtype, tuple(shape), layout, known, dtype.nbytes(math.prod(shape)))


def place(
    source: OpenFile,
    label: tuple[str, int],
    form: Form | Unreadable,
    offset: int,
    size: int,
    address: int = 0,
    groups: int = 1,
    origin: Port | None = None,
    origin_layout: str | None = None,
) -> Tensor | Unreadable:
    """The tensor that leads the `size` bytes at `offset`, or why they cannot hold it."""
    if isinstance(form, Unreadable):
        return unreadable(source.path, label, *form)
    dtype, shape, layout, origin_shape, nbytes = form
    if dtype is UNDEFINED:
        shape, layout, origin_shape, nbytes = (size,), "ND", None, size
    if nbytes and not size:
        return unreadable(source.path, label, Message("formats.no_values"), False)
    if nbytes and (nbytes > size or offset + nbytes > source.size):
        held = max(0, min(size, source.size - offset))
        return unreadable(
            source.path,
            label,
            Message(
                "formats.too_few_bytes",
                held=held,
                dtype=dtype,
                shape=show(shape),
                needed=nbytes,
                state=Message("formats.corrupt") if nbytes > size else Message("formats.truncated"),
            ),
        )
    start = offset if nbytes else 0
    return Tensor(
        source.path,
        start,
        dtype,
        shape,
        layout,
        origin_shape,
        origin_layout,
        origin,
        groups or 1,
        address,
    )


def unreadable(
    path: str, label: tuple[str, int], cause: str, is_damaged: bool = True
) -> Unreadable:
    file, (role, slot) = os.path.basename(path), label
    reason = Message("formats.about_tensor", file=file, role=role, slot=slot, cause=cause)
    return Unreadable(reason, is_damaged)


def damaged(file: str, cause: object) -> Message:
    """`cause` is a clause, or an error that holds one."""
    return Message("formats.damaged", file=file, cause=cause)
