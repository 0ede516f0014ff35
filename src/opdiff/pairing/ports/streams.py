"""What passes one place of a module, over all its calls, as one table with a row for each token.

So it does not matter how the tokens were batched, or how they were split into prefill and decode.
"""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from opdiff.core import limits
from opdiff.core.calls import rank_of
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor
from opdiff.pairing.calls.records import call_of, split_inputs, tensors
from opdiff.pairing.calls.tensors import view_of

Way = Literal["inputs", "outputs"]
_NUMBER = re.compile(r"\d+")
_READ_WHOLE = 1 << 17  # elements


class Spot(NamedTuple):
    """Where a record holds a tensor."""

    op: str
    way: Way
    slot: int


class Outlet(NamedTuple):
    """One input or output of one module."""

    rank: int
    module: str
    phase: str
    way: Way
    label: str  # its keyword, or else its position

    @property
    def layer(self) -> int:
        found = _NUMBER.search(self.module)
        return int(found[0]) if found else 0

    def in_layer(self, layer: int) -> Outlet:
        return self._replace(module=_NUMBER.sub(str(layer), self.module, 1))


@dataclass(eq=False)
class Stream:
    outlet: Outlet
    width: int
    is_float: bool
    call: OpRecord  # the first
    spots: list[Spot] = field(default_factory=list)
    parts: list[Tensor] = field(default_factory=list)
    leading: tuple[Shape, ...] = ()  # of each part: the axes that count its rows
    place: int = 0  # in the order in which the streams began

    @cached_property
    def starts(self) -> Array:
        """Each part's first row, and then the number of rows."""
        return np.cumsum([0, *map(math.prod, self.leading)])

    @property
    def count(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def content(self) -> object:
        """Equal for streams that hold the same bytes."""
        return self.width, *map(identity, self.parts)

    @property
    def family(self) -> object:
        """Equal for the same stream of every layer."""
        return self.outlet.in_layer(0), self.call.type, self.width

    def take(self, rows: Array, columns: Array | slice = slice(None)) -> Array:
        """Those values. Of a large tensor, only the rows that are needed are read."""
        if len(self.parts) == 1:
            return rows_of(self.parts[0], self.width, rows)[:, columns]
        width = len(np.arange(self.width)[columns])
        found = np.empty((len(rows), width), self.parts[0].dtype.decoded)
        owners = np.searchsorted(self.starts, rows, "right") - 1
        order = np.argsort(owners, kind="stable")
        for chosen in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            for owner in owners[chosen[:1]]:
                own = rows[chosen] - self.starts[owner]
                found[chosen] = rows_of(self.parts[owner], self.width, own)[:, columns]
        return found


def identity(tensor: Tensor) -> object:
    """In a recording, equal tensors share a file. msprobe saves each anew."""
    if tensor.summary is None:
        return tensor.path
    return repr(tensor.summary), zlib.crc32(np.ascontiguousarray(tensor.stored()).data)


def streams_of(calls: Sequence[OpRecord]) -> list[Stream]:
    """The streams of modules' calls, in the order in which they began."""
    edges = list(_edges(calls))
    tokens = _token_shapes(edges)
    found: dict[object, Stream] = {}
    members: dict[Stream, list[tuple[Spot, Tensor, Shape]]] = {}
    for outlet, record, spot, tensor in edges:
        is_float, shape = tensor.dtype.kind == "float", tensor.shape
        # After the tokens' axes, heads may be split or not.
        cut = next((n for n in range(len(shape)) if shape[:n] in tokens), max(len(shape) - 1, 0))
        leading = shape[:cut] if is_float else shape
        key = outlet, math.prod(shape[len(leading) :]), is_float
        stream = found.setdefault(key, Stream(*key, record, place=len(found)))
        members.setdefault(stream, []).append((spot, tensor, leading))
    for stream, own in members.items():
        # Gradients arrive in reverse.
        own.sort(key=lambda member: int(_NUMBER.findall(member[0].op)[-1]))
        stream.spots, stream.parts = [x[0] for x in own], [x[1] for x in own]
        stream.leading = tuple(x[2] for x in own)
    return list(members)


def _edges(calls: Sequence[OpRecord]) -> Iterator[tuple[Outlet, OpRecord, Spot, Tensor]]:
    """Calls are listed as they end, but a call has its inputs before those within it run."""
    waiting = {record.name: record for record in calls}
    for record in calls:
        begun, name = list[OpRecord](), record.name
        while name in waiting and len(begun) < limits.NESTING:
            begun.append(waiting.pop(name))
            name = begun[-1].parent or ""
        for each in reversed(begun):
            yield from _edges_of(each, "inputs")
        yield from _edges_of(record, "outputs")


def _edges_of(record: OpRecord, way: Way) -> Iterator[tuple[Outlet, OpRecord, Spot, Tensor]]:
    call, is_input = call_of(record), way == "inputs"
    for slot, tensor in tensors(split_inputs(record)[0] if is_input else record.outputs):
        if tensor.size and tensor.has_values and tensor.dtype.kind != "complex":
            label = (is_input and call.keywords.get(slot)) or str(slot)
            outlet = Outlet(rank_of(record.name), call.module or "", call.phase, way, label)
            yield outlet, record, Spot(record.name, way, slot), tensor


def _token_shapes(edges: Sequence[tuple[Outlet, OpRecord, Spot, Tensor]]) -> set[Shape]:
    """How the first activation counts its rows, in each call."""
    activations = [x for x in edges if x[3].dtype.kind == "float" and len(x[3].shape) > 1]
    return {x[3].shape[:-1] for x in activations if x[0] == activations[0][0]}


def rows_of(tensor: Tensor, width: int, rows: Array) -> Array:
    if tensor.size <= _READ_WHOLE or tensor.fetch:
        return np.asarray(tensor.read().reshape(-1, width)[rows])
    view = view_of(tensor).reshaped((tensor.size // width, width))
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return np.concatenate([view.read((int(run[0]), 0), (len(run), width)) for run in runs])
