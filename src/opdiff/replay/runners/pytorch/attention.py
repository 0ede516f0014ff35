"""Attention in NumPy, from its projections on: rotary positions, the cache, the mask, the heads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.optypes import Trait
from opdiff.replay.checks import require
from opdiff.replay.runners.pytorch.formulas import Key, Reader

_QUERIES = 256  # whose scores are held at once


class Operand(NamedTuple):
    """The queries, the keys or the values: some columns of one tensor."""

    calls: Sequence[Key]  # those in the cache first
    width: int
    columns: Array


class Rotation(NamedTuple):
    """Rotary positions. The angles are those of the tables or, with none, of the base."""

    is_interleaved: bool  # a pair is two neighbours, and not one value from each half
    base: float = 0.0
    tables: Sequence[Sequence[Key]] = ()  # the cosines and the sines, of each call
    columns: slice = slice(None)  # of the tables, which may hold each angle twice


class Attention(NamedTuple):
    """One call. A row is one of its tokens, counted through the batch."""

    queries: Operand
    keys: Operand
    values: Operand
    batch: int
    size: int  # of a head
    scale: float
    rotation: Rotation | None
    mask: Key | None
    is_causal: bool

    @property
    def projections(self) -> list[Key]:
        return [key for x in (self.queries, self.keys, self.values) for key in x.calls]

    @property
    def inputs(self) -> list[Key]:
        tables = self.rotation.tables if self.rotation else ()
        return [*self.projections, *itertools.chain(*tables), *filter(None, [self.mask])]

    def key_columns(self, columns: Array) -> Array:
        """The columns of the keys that those of the result need."""
        heads = np.unique(columns // self.size // self._group)
        return (heads[:, None] * self.size + np.arange(self.size)).ravel()

    def mixed(self, read: Reader, rows: Array, columns: Array) -> Array:
        """That part of the result."""
        heads, at = np.unique(columns // self.size, return_inverse=True)
        shared, of_head = np.unique(heads // self._group, return_inverse=True)
        found = np.empty((len(rows), len(heads), self.size), np.float32)
        items, places = self._places(read, rows)
        scale = read.settings.get("scale", self.scale)
        for item in np.unique(items).tolist():
            q = self._turned(read, self.queries, item, heads)
            k = self._turned(read, self.keys, item, shared)
            v, own = self._heads(read, self.values, item, shared), np.flatnonzero(items == item)
            require(len(k) == len(v))
            for some in np.split(own, range(_QUERIES, len(own), _QUERIES)):
                is_seen = self._seen(read, item, places[some], len(q), len(k))
                sees = is_seen.any(1)
                found[some[~sees]] = self._without_keys(read, v)[of_head]
                some, is_seen = some[sees], is_seen[sees]
                used = np.flatnonzero(is_seen.any(0))  # padding may hold anything
                for head, other in enumerate(of_head if len(used) else ()):
                    scores = read.rounding(q[places[some], head] @ k[used, other].T, Trait.MATRIX)
                    scores = np.where(is_seen[:, used], scores * scale, -np.inf)
                    weights = np.exp(scores - scores.max(1, keepdims=True))
                    weights = read.rounding(weights / weights.sum(1, keepdims=True), Trait.MATRIX)
                    found[some, head] = weights @ v[used, other]
        return found[:, at, columns % self.size]

    def rotated(self, operand: Operand, read: Reader, rows: Array, columns: Array) -> Array:
        """That part of this call's queries or keys, after their rotation."""
        heads, at = np.unique(columns // self.size, return_inverse=True)
        found = np.empty((len(rows), len(heads), self.size), np.float32)
        (items, places), length = self._places(read, rows), self._length(read, self.queries)
        for item in np.unique(items).tolist():
            turned = self._turned(read, operand, item, heads)
            require(len(turned) >= length)
            found[items == item] = turned[-length:][places[items == item]]
        return found[:, at, columns % self.size]

    @property
    def _group(self) -> int:
        """How many heads of queries share one of keys."""
        return len(self.queries.columns) // len(self.keys.columns)

    def _without_keys(self, read: Reader, values: Array) -> Array:
        """What a query of the left padding gets. A mask that is added leaves all keys level."""
        is_added = self.mask and read.view(self.mask).tensor.dtype.kind == "float"
        return np.asarray(values.mean(0)) if is_added else np.zeros_like(values[0])

    def _places(self, read: Reader, rows: Array) -> tuple[Array, Array]:
        """Each row's sequence, and its place among that one's queries."""
        length = self._length(read, self.queries)
        require(rows.max() < self.batch * length)
        return np.divmod(rows, length)

    def _length(self, read: Reader, operand: Operand) -> int:
        return sum(read.view(x).tensor.size for x in operand.calls) // self.batch // operand.width

    def _heads(self, read: Reader, operand: Operand, item: int, heads: Array) -> Array:
        """Of one sequence: by token, head and column."""
        columns = operand.columns.reshape(-1, self.size)[heads]
        cuts = slice(item, item + 1), slice(None), slice(columns.min(), columns.max() + 1)
        parts = (_by_item(read, x, self.batch, operand.width, cuts) for x in operand.calls)
        return np.concatenate([x[0] for x in parts])[:, columns - columns.min()]

    def _turned(self, read: Reader, operand: Operand, item: int, heads: Array) -> Array:
        x = self._heads(read, operand, item, heads)
        if not (rotation := self.rotation):
            return x
        if rotation.tables:
            cos, sin = (_table(read, calls, item)[:, rotation.columns] for calls in rotation.tables)
        else:
            speeds = rotation.base ** -(np.arange(0, self.size, 2) / self.size)
            angles = np.arange(self._length(read, self.keys))[:, None] * speeds
            cos, sin = np.cos(angles), np.sin(angles)
        pairs = cos.shape[1]
        require(cos.shape == sin.shape and len(cos) >= len(x) and 0 < 2 * pairs <= self.size)
        cos, sin = cos[-len(x) :, None], sin[-len(x) :, None]
        first, second = slice(pairs), slice(pairs, 2 * pairs)
        if rotation.is_interleaved:
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        a, b = x[..., first], x[..., second]
        x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
        return x

    def _seen(self, read: Reader, item: int, places: Array, length: int, count: int) -> Array:
        """Which of the `count` keys each of these queries sees."""
        is_seen = (np.arange(count) <= places[:, None] + count - length) | (not self.is_causal)
        if not self.mask:
            return is_seen
        shape = read.view(self.mask).shape
        require(fits_as_mask(shape, self.batch, length))
        rows = places if len(shape) > 2 and shape[-2] > 1 else np.zeros_like(places)
        items = slice(item, item + 1) if shape[0] > 1 else slice(1)
        cuts = items, slice(rows.min(), rows.max() + 1)
        # A static cache is longer than its keys, and a sliding one is shorter.
        mask = _by_item(read, self.mask, shape[0], shape[-1], cuts)[0, rows - rows.min(), :count]
        is_open = mask == 0 if mask.dtype.kind == "f" else mask != 0
        return is_seen & np.pad(is_open, [(0, 0), (count - mask.shape[1], 0)])


def fits_as_mask(shape: Shape, batch: int, length: int) -> bool:
    """As that of the padding alone, or as one with a row for each query."""
    if len(shape) == 4:
        return shape[0] in (1, batch) and shape[1] == 1 and shape[2] in (1, length)
    return len(shape) == 2 and shape[0] == batch


def _table(read: Reader, calls: Sequence[Key], item: int) -> Array:
    """One table may serve all the sequences."""
    parts = [read(key, (), (1, 1, *read.view(key).shape)[-3:]) for key in calls]
    require(len({x.shape[-1] for x in parts}) == 1)
    return np.concatenate([x[item % len(x)] for x in parts])


def _by_item(read: Reader, key: Key, batch: int, width: int, cuts: Sequence[slice]) -> Array:
    return read(key, cuts, (batch, read.view(key).tensor.size // batch // width, width))
