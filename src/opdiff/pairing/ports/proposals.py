"""What the names of modules suggest, before any value is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.run import OpRecord
from opdiff.pairing.calls.records import call_of, split_inputs
from opdiff.pairing.ports.streams import Outlet, Stream


class Strip(NamedTuple):
    """Some columns of one of the reference's streams."""

    stream: Stream
    columns: Array


Strips = tuple[Strip, ...]  # side by side


def whole(*streams: Stream) -> Strips:
    return tuple(Strip(x, np.arange(x.width)) for x in streams)


def is_whole(strips: Strips) -> bool:
    """Whether they are all of one stream, in its own order."""
    return len(strips) == 1 and np.array_equal(strips[0].columns, np.arange(strips[0].stream.width))


class Proposals:
    def __init__(self, theirs: Sequence[Stream], modules: Mapping[str, Sequence[str]]) -> None:
        """`modules` has the reference's for each of ours: one, or those that ours fuses."""
        self._modules = modules
        self._by_outlet: dict[Outlet, list[Stream]] = {}
        self._ranks: dict[str, int] = {}
        for stream in theirs:
            self._by_outlet.setdefault(stream.outlet, []).append(stream)
            self._ranks.setdefault(stream.outlet.module, stream.outlet.rank)

    def by_name(self, ours: Stream) -> Strips:
        """The same input or output of the same module, or those of its parts end to end."""
        paths, outlet = self._modules.get(ours.outlet.module, ()), ours.outlet
        outlets = [outlet._replace(rank=self._ranks.get(x, 0), module=x) for x in paths]
        is_joined = (outlet.way == "outputs") == (outlet.phase == "forward")
        if len(outlets) > 1 and is_joined:
            parts = [x for each in outlets for x in self._by_outlet.get(each, ())[:1]]
            fits = (
                sum(x.width for x in parts) == ours.width and len({x.leading for x in parts}) == 1
            )
            return whole(*parts) if fits else ()
        if len(outlets) > 1 and outlet.way == "outputs":
            return ()  # the parts' gradients would have to be added up
        for other in self._by_outlet.get(outlets[0], ()) if outlets else ():
            is_alike = (other.width, other.is_float) == (ours.width, ours.is_float)
            if is_alike and (not outlet.label.isdigit() or _has_same_slots(ours, other)):
                return whole(other)
        return ()

    def shifted(self, strips: Strips, layers: int) -> Strips:
        """The same columns of the same streams, that many layers on."""
        found = []
        for stream, columns in strips:
            outlet = stream.outlet.in_layer(stream.outlet.layer + layers)
            alike = [x for x in self._by_outlet.get(outlet, ()) if x.width == stream.width]
            if not alike or (layers and outlet == stream.outlet):
                return ()
            found.append(Strip(alike[0], columns))
        return tuple(found)


def is_same_code(ours: Stream, strips: Strips) -> bool:
    """Whether both are one place of one class, which then needs no values to confirm it."""
    if len(strips) != 1 or ours.call.type != strips[0].stream.call.type:
        return False
    own, other = (x.outlet.module.rpartition(".")[2] for x in (ours, strips[0].stream))
    return own == other and not own.isdigit()  # a list may have gained or lost an item


def _has_same_slots(ours: Stream, theirs: Stream) -> bool:
    """Positions mean the same only if both calls have as many."""
    if ours.outlet.way == "outputs":
        return len(ours.call.outputs) == len(theirs.call.outputs)
    is_first = ours.outlet.label == "0" and ours.call.type == theirs.call.type
    return is_first or _positional(ours.call) == _positional(theirs.call)


def _positional(record: OpRecord) -> int:
    return len(split_inputs(record)[0].keys() - call_of(record).keywords.keys())
