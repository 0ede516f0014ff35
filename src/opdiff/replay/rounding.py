"""One draw of rounding errors: what a sound device may do to the values that it works on."""

from __future__ import annotations

import itertools
import math

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.optypes import Trait
from opdiff.core.thresholds import MAGNIFIED

SOFTMAX = Trait.EXPONENTIAL | Trait.IGNORES_MASK
_GOLDEN = 0x9E3779B97F4A7C15


def typical_rounding(step: float) -> float:
    """The relative error of an average rounding, where that of the worst is `step`."""
    return step / 2


class Rounding:
    """Moves values by one draw of rounding errors.

    Draws 2k and 2k + 1 of a `paired` series are opposite, so that each tie goes both ways.
    """

    def __init__(self, step: float = 0.0, draw: int = 0, paired: bool = False) -> None:
        self.step, self._paired = step, paired
        seed, is_opposite = divmod(draw, 2) if paired else (draw, 0)
        self.number = 2 * seed + is_opposite  # of the same draw in a paired series
        self._size = typical_rounding(step) * MAGNIFIED * (-1 if is_opposite else 1)
        self._uses = itertools.count(seed << 16)

    def __call__(self, values: Array, reader: Trait, is_constant: bool = False) -> Array:
        """`values` as an operator with the traits `reader` might hold them."""
        is_copied = reader & Trait.MOVES and not reader & Trait.CONVERTS
        if not self.step or is_copied or getattr(values, "dtype", np.dtype(int)).kind != "f":
            return values
        # Equal values round alike. To an operator that picks the first of equals, they must not.
        # Nor to Softmax, which may have read them before they were rounded into equals.
        bits = values.astype(np.float32, copy=False).reshape(-1).view(np.uint32)
        if reader & Trait.ROUTES or reader & SOFTMAX == SOFTMAX:
            bits = bits + _hashed(np.arange(bits.size, dtype=np.uint32), next(self._uses))
        factors = _hashed(bits, next(self._uses)).view(np.int32).astype(np.float32)
        factors *= self._size * math.sqrt(3) / 2**31  # even noise, whose rms is the size
        moved = values + values * factors.reshape(values.shape).astype(values.dtype, copy=False)
        # An exponent of 2 is exact, and so is a dumped value that is only compared or converted.
        keep = ~np.isfinite(moved)
        if is_constant or reader & (Trait.THRESHOLD | Trait.CONVERTS):
            keep |= is_held(values, self.step)
        elif self._paired and not reader & Trait.ROUTES:  # masks and counts stay exact
            keep |= is_held(values, self.step) & (values == np.rint(values))
        return np.where(keep, values, moved) if keep.any() else np.asarray(moved)


class Nearest(Rounding):
    """Really rounds what a matrix unit reads, in place of a draw."""

    def __call__(self, values: Array, reader: Trait, is_constant: bool = False) -> Array:
        is_rounded = reader & Trait.MATRIX and values.dtype.kind == "f"
        return nearest(values, self.step) if is_rounded else values


class NearestWeights(Nearest):
    """Real rounding of a matrix unit's constant factor alone."""

    def __call__(self, values: Array, reader: Trait, is_constant: bool = False) -> Array:
        return super().__call__(values, reader) if is_constant else values


EXACT = Rounding()


def nearest(values: Array, step: float) -> Array:
    """The nearest floats that round by `step`, whatever their range."""
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fraction / step) * step, exponent))


def is_held(values: Array, step: float) -> Array:
    """Where floats that round by `step` hold the values exactly, whatever their range."""
    spare = np.finfo(values.dtype).nmant + 1 + round(math.log2(step))
    return values.view(f"u{values.itemsize}") & ((1 << max(spare, 0)) - 1) == 0


def _hashed(bits: Array, seed: int) -> Array:
    """Scrambles the bits by two products, several times faster than drawing random numbers."""
    key = ((seed + 1) * _GOLDEN % 2**64) ** 2 >> 48
    mixed = bits * np.uint32(key & 0xFFFFFFFF | 1)
    mixed ^= mixed >> 15
    mixed *= np.uint32(_GOLDEN >> 32)
    return mixed
