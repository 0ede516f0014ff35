"""Quantised codes, seen as the values that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from opdiff.core.dtypes import Array, DType
from opdiff.core.tensor import Elementwise, Tensor
from opdiff.core.view import View

# Where a scale comes from. Two sets of codes can be compared without one, with a step of 1.
Provenance = Literal["stated", "fitted", "none"]


class Scale(NamedTuple):
    """value = (code - zero) * step"""

    step: float
    zero: float
    shift: float = 0.0  # what the reference's codes have more than the device's


@dataclass(eq=False)
class Coding:
    """One tensor's codes. Finding the scale may read values, so that waits until it is needed."""

    dtype: DType
    provenance: Provenance
    against_codes: bool  # the reference holds codes too
    find: Callable[[], Scale]
    is_clipped: bool = True

    @cached_property
    def scale(self) -> Scale:
        return self.find()

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest value that the codes can hold."""
        low, high = self.values(np.array(code_range(self.dtype))).tolist()
        return (low, high) if self.is_clipped else (-np.inf if low else 0.0, np.inf)

    def unclipped(self) -> Coding:
        """The same scale with no end to its range, but for a zero that stands for ReLU."""
        return replace(self, is_clipped=False, find=lambda: self.scale)

    def values(self, codes: Array) -> Array:
        values = np.asarray(np.subtract(codes, self.scale.zero, dtype=np.float32))
        values *= np.float32(self.scale.step)
        return values


@dataclass(frozen=True)
class Decoded(Elementwise):
    """The `fetch` of a tensor of values, which remembers what the file holds."""

    stored: Tensor
    coding: Coding
    is_reference: bool = False

    def converted(self, held: Array) -> Array:
        coding = self.coding
        if not self.is_reference:
            values = coding.values(held)
        elif coding.against_codes:
            values = coding.values(held.astype(np.float32) - np.float32(coding.scale.shift))
        else:  # ATC drops a ReLU where zero is the least code, as quantising then does its work
            values = held if coding.ends[0] else np.maximum(held, 0)
        return np.asarray(values, np.float32)


def decoded(tensor: Tensor, coding: Coding, is_reference: bool = False) -> Tensor:
    return Decoded(tensor, coding, is_reference).tensor


def as_codes(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The codes behind the tensors, if all are decoded alike. Else the tensors themselves."""
    fetches = [x.fetch for x in tensors if isinstance(x.fetch, Decoded)]
    ways = {(x.coding, x.is_reference, x.stored.dtype, x.stored.big_endian) for x in fetches}
    is_alike = len(fetches) == len(tensors) and len(ways) == 1
    return [x.stored for x in fetches] if is_alike else tensors


def coding_of(view: View | None) -> Coding | None:
    fetch = view.tensor.fetch if view else None
    if isinstance(fetch, Decoded):
        return fetch.coding
    return coding_of(source) if view and (source := _unpacked_from(view)) else None


def as_stored(view: View) -> View:
    """The codes behind a view of values. Any other view is returned as it is."""
    fetch = view.tensor.fetch
    if isinstance(fetch, Decoded):
        return view._replace(tensor=fetch.stored)
    if (source := _unpacked_from(view)) and coding_of(source):
        return as_stored(source).head(view.tensor.size).reshaped(view.shape)
    return view


def _unpacked_from(view: View) -> View | None:
    """A tiled view that is reshaped, or cut to its start, is computed from the whole one."""
    fetch = view.tensor.fetch
    source = fetch.args[0] if isinstance(fetch, partial) and fetch.args else None
    return source if isinstance(source, View) else None


def code_range(dtype: DType) -> tuple[int, int]:
    """Simulators keep int8 codes in floats."""
    bits = dtype.bits if dtype.kind == "int" else 8
    low = 0 if dtype.name.startswith("u") else -(1 << bits - 1)
    return low, low + (1 << bits) - 1


def unpacked_steps(packed: Array, are_roots: bool = False) -> Array:
    """A dequantiser's steps: floats, or the low halves of 64-bit words, read as float32."""
    if packed.dtype.kind != "f":
        return np.asarray(packed.ravel().astype(np.uint32).view(np.float32))
    steps = packed.ravel().astype(np.float32)
    return steps * steps if are_roots else steps
