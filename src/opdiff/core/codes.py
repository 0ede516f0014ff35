"""Quantised codes, seen as the values that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from opdiff.core.dtypes import FLOAT32, Array, DType
from opdiff.core.tensor import Tensor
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

    @cached_property
    def scale(self) -> Scale:
        return self.find()

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest value that the codes can hold."""
        low, high = self.values(np.array(code_range(self.dtype))).tolist()
        return low, high

    def values(self, codes: Array) -> Array:
        centred = np.subtract(codes, self.scale.zero, dtype=np.float32)
        return np.asarray(centred * np.float32(self.scale.step))


@dataclass(frozen=True)
class Decoded:
    """The `fetch` of a tensor of values, which remembers what the file holds."""

    stored: Tensor
    coding: Coding
    is_reference: bool = False

    def __call__(self) -> bytes:
        held, coding = self.stored.stored(), self.coding
        if not self.is_reference:
            values = coding.values(held)
        elif coding.against_codes:
            values = coding.values(held.astype(np.float32) - np.float32(coding.scale.shift))
        else:  # ATC drops a ReLU where zero is the least code, as quantising then does its work
            values = held if coding.ends[0] else np.maximum(held, 0)
        return np.asarray(values, np.float32).tobytes("F" if self.stored.fortran else "C")


def decoded(tensor: Tensor, coding: Coding, is_reference: bool = False) -> Tensor:
    fetch = Decoded(tensor, coding, is_reference)
    return tensor._replace(offset=0, dtype=FLOAT32, big_endian=False, fetch=fetch)


def coding_of(view: View | None) -> Coding | None:
    fetch = view and view.tensor.fetch
    return fetch.coding if isinstance(fetch, Decoded) else None


def as_stored(view: View) -> View:
    """The codes behind a view of values. Any other view is returned as it is."""
    fetch = view.tensor.fetch
    return view._replace(tensor=fetch.stored) if isinstance(fetch, Decoded) else view


def code_range(dtype: DType) -> tuple[int, int]:
    """Simulators keep int8 codes in floats."""
    bits = dtype.bits if dtype.kind == "int" else 8
    low = 0 if dtype.name.startswith("u") else -(1 << bits - 1)
    return low, low + (1 << bits) - 1
