"""A tensor of the port, as it is made up of parts of the reference's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opdiff.core.calls import rank_of
from opdiff.core.dtypes import Array
from opdiff.core.graph import Port
from opdiff.core.layouts import Shape
from opdiff.core.tensor import Tensor
from opdiff.formats.calls import place_of
from opdiff.pairing.ports.proposals import Strips
from opdiff.pairing.ports.streams import Spot, rows_of


class Patch(NamedTuple):
    """Rows and columns of one of the reference's tensors, and their place in ours."""

    spot: Spot
    source: Tensor
    width: int  # of the source's rows
    rows: Array
    columns: Array
    at_rows: Array
    at_column: int

    @property
    def is_all(self) -> bool:
        counts = self.source.size // self.width, self.width
        return all(map(np.array_equal, (self.rows, self.columns), map(np.arange, counts)))

    @property
    def port(self) -> Port:
        """Of the operator that made the source. An input's is the code which computed it."""
        op, way, slot = self.spot
        if way == "outputs" or not (place := place_of(op)):
            return Port(op, slot)
        return Port(f"{place.call}.{'input' if place.side == 'forward' else 'grad'}{slot}", 0)

    @property
    def place(self) -> tuple[Array, slice]:
        return self.at_rows, slice(self.at_column, self.at_column + len(self.columns))


class Mosaic(NamedTuple):
    shape: Shape
    width: int
    patches: tuple[Patch, ...]

    def tensor(self) -> Tensor:
        """The reference's values in our form. They are put together only when they are read."""
        first = self.patches[0]
        if len(self.patches) == 1 and first.is_all and not first.source.fortran:
            return first.source._replace(shape=self.shape)
        return computed(first.source, self.shape, self.values)

    def values(self, source_of: Callable[[Patch], Tensor] | None = None) -> Array:
        sources = [source_of(x) if source_of else x.source for x in self.patches]
        found = np.empty(
            (math.prod(self.shape) // self.width, self.width), sources[0].dtype.decoded
        )
        for patch, source in zip(self.patches, sources, strict=True):
            part = rows_of(source, patch.width, patch.rows)
            found[patch.place] = part[:, _compact(patch.columns)]
        return found.reshape(self.shape)


class Overlay:
    """The reverse of mosaics: the reference's tensors, with our values where we have any."""

    def __init__(self, ours: Iterable[tuple[str, Tensor, Mosaic]]) -> None:
        """Each of our tensors comes with its operator. The earlier ones prevail."""
        self._patches: dict[object, list[tuple[Patch, Tensor, int]]] = {}
        for op, tensor, mosaic in ours:
            for patch in mosaic.patches:
                key = rank_of(op), _source_key(patch.spot.op, patch.source)
                self._patches.setdefault(key, []).append((patch, tensor, mosaic.width))

    def over(self, op: str, source: Tensor, rank: int = 0) -> Tensor | None:
        """A tensor of that operator of the reference, if this rank has any of its values."""
        if not (patches := self._patches.get((rank, _source_key(op, source)))):
            return None
        patch, ours, _ = patches[0]
        if patch.is_all and ours.size == source.size and not ours.fortran:
            return ours._replace(shape=source.shape)
        return computed(source, source.shape, partial(_overlaid, source, patches))


def computed(like: Tensor, shape: Shape, make: Callable[[], Array]) -> Tensor:
    """A tensor with the file and the dtype of another, whose values `make` gives."""
    return Tensor(like.path, 0, like.dtype, shape, fetch=partial(_bytes_of, like, make))


def patches_of(strips: Strips, rows: Array) -> Iterator[Patch]:
    """For these rows of the reference's streams, which may lie in several calls."""
    at = 0
    for stream, columns in strips:
        owners = np.searchsorted(stream.starts, rows, "right") - 1
        order = np.argsort(owners, kind="stable")
        for chosen in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            part = owners[chosen[0]]
            own = rows[chosen] - stream.starts[part]
            spot, source = stream.spots[part], stream.parts[part]
            yield Patch(spot, source, stream.width, own, columns, chosen, at)
        at += len(columns)


def _source_key(op: str, tensor: Tensor) -> str:
    """Copies of an activation share a file. So may two weights that only happen to be equal."""
    return tensor.path if place_of(op) else op


def _overlaid(source: Tensor, patches: Sequence[tuple[Patch, Tensor, int]]) -> Array:
    found = source.read().copy()
    for patch, ours, width in reversed(patches):
        values = rows_of(ours, width, patch.at_rows)[:, patch.place[1]]
        found.reshape(-1, patch.width)[np.ix_(patch.rows, patch.columns)] = values
    return found


def _compact(columns: Array) -> Array | slice:
    is_range = np.all(np.diff(columns) == 1)
    return slice(columns[0], columns[-1] + 1) if is_range else columns


def _bytes_of(like: Tensor, make: Callable[[], Array]) -> bytes:
    return like.dtype.encode(make()).tobytes()
