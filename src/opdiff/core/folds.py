"""The two filter rearrangements that are not pad, split and permute. Tiling follows them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.errors import LayoutError
from opdiff.core.messages import Message

_CANONICAL = "NCDHW"


def _extents(letters: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape[letters.index(x)] if x in letters else 1 for x in _CANONICAL)


def _to_canonical(array: Array, letters: str) -> Array:
    order = [letters.index(x) for x in _CANONICAL if x in letters]
    return array.transpose(order).reshape(_extents(letters, array.shape))


def _from_canonical(array: Array, letters: str) -> Array:
    present = [x for x in _CANONICAL if x in letters]
    array = array.reshape([array.shape[_CANONICAL.index(x)] for x in present])
    return array.transpose([present.index(x) for x in letters])


class GroupDiagonal(NamedTuple):
    """Grouped convolution: `shared` groups lie along the diagonal of each wider filter."""

    letters: str
    shape: tuple[int, ...]
    groups: int
    shared: int
    folded_letters: str = "G" + _CANONICAL

    @staticmethod
    def of(letters: str, shape: tuple[int, ...], groups: int, c0: int) -> GroupDiagonal | None:
        if groups < 2:
            return None
        n, c, *_ = _extents(letters, shape)
        if n % groups:
            raise LayoutError(Message("core.uneven_groups", channels=n, groups=groups))
        shared = math.lcm(c0 // math.gcd(c, c0), 16 // math.gcd(n // groups, 16))
        return GroupDiagonal(letters, shape, groups, min(groups, shared))

    @property
    def folded_shape(self) -> tuple[int, ...]:
        n, c, *space = _extents(self.letters, self.shape)
        diagonals = -(-self.groups // self.shared)
        return (diagonals, self.shared * n // self.groups, self.shared * c, *space)

    def apply(self, array: Array) -> Array:
        folded = np.zeros(self.folded_shape, array.dtype)
        folded[self._places()] = _to_canonical(array, self.letters)
        return folded

    def undo(self, folded: Array) -> Array:
        return _from_canonical(folded[self._places()], self.letters)

    def _places(self) -> tuple[Array, Array, Array]:
        n, c, *_ = _extents(self.letters, self.shape)
        per_group = n // self.groups
        group, within = np.divmod(np.arange(n)[:, None], per_group)
        diagonal, place = np.divmod(group, self.shared)
        return diagonal, place * per_group + within, place * c + np.arange(c)


class PixelQuads(NamedTuple):
    """C04 filters: each pixel's channels are padded to 4, and the pixels form one long axis."""

    letters: str
    shape: tuple[int, ...]
    folded_letters: str = "NC"

    @staticmethod
    def of(letters: str, shape: tuple[int, ...], groups: int, c0: int) -> PixelQuads:
        if groups > 1 or _extents(letters, shape)[1] > 4:
            raise LayoutError(Message("core.c04_channels"))
        return PixelQuads(letters, shape)

    @property
    def folded_shape(self) -> tuple[int, ...]:
        n, _, *space = _extents(self.letters, self.shape)
        return (n, 4 * math.prod(space))

    def apply(self, array: Array) -> Array:
        pixels = np.moveaxis(_to_canonical(array, self.letters), 1, -1)
        return np.pad(pixels, [(0, 0)] * 4 + [(0, 4 - pixels.shape[-1])]).reshape(self.folded_shape)

    def undo(self, folded: Array) -> Array:
        n, c, *space = _extents(self.letters, self.shape)
        pixels = folded.reshape(n, *space, 4)[..., :c]
        return _from_canonical(np.moveaxis(pixels, -1, 1), self.letters)


Fold = GroupDiagonal | PixelQuads
