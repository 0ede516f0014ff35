"""The back end for a recording and its model: one forced run, and one more for each draw."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.graph import Graph, Op, Port
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.run import Run
from opdiff.formats.calls import place_of
from opdiff.replay.protocol import Declined, Site
from opdiff.replay.rounding import EXACT, Rounding
from opdiff.replay.runners.pytorch.forced import Step, run_forced
from opdiff.replay.sources.recorded.tree import Tree

if TYPE_CHECKING:
    from opdiff.core.result import Basis

_PART = 1 << 18  # elements
_MOST_RERUNS = 2  # for tensors that a draw left out; then all are kept


class _Stored(NamedTuple):
    offset: int
    dtype: Any
    shape: Shape
    traits: Trait


class _ForcedResults:
    """What one forced run computed. It waits in a file, as there can be many such runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stored: dict[Port, _Stored] = {}
        self.left_out: set[Port] = set()
        path.touch()

    def add(self, port: Port, values: Array, traits: Trait) -> None:
        with self.path.open("ab") as stream:
            self.stored[port] = _Stored(stream.tell(), values.dtype, values.shape, traits)
            stream.write(np.ascontiguousarray(values).data)

    def read(self, port: Port, shape: Shape, box: Box) -> Array:
        found = self.stored.get(port)
        if found is None or found.shape != shape or not math.prod(shape):
            raise Declined(Message("declined.no_node"))
        return np.array(np.memmap(self.path, found.dtype, "r", found.offset, shape)[box])


class ForcedReplay(NamedTuple):
    backend: WithModel
    port: Port
    shape: Shape
    traits: Trait
    is_guess: bool = False

    @property
    def basis(self) -> Basis:
        return "model"

    def sample(self, centre: Sequence[int]) -> Box:
        return boxes.slab(self.shape, centre, _PART)

    def parts(self) -> Iterator[Box]:
        return boxes.slabs(self.shape, _PART)

    def run(self, box: Box, rounding: Rounding = EXACT) -> Array:
        return self.backend.results(rounding, self.port).read(self.port, self.shape, box)

    def contract(self, rounding: Rounding = EXACT) -> None:
        return None

    def on_reference(self) -> None:
        return None


class WithModel(Tree):
    def __init__(self, model: Any, step: Step, actual: Run, graph: Graph, scratch: Path) -> None:
        super().__init__(actual, graph)
        self._run_forced = partial(run_forced, model, step, actual)
        self._paths = (scratch / f"draw{number}" for number in itertools.count())
        self._results: dict[tuple[float, int], _ForcedResults] = {}
        self._wanted: set[Port | None] = set()

    def traits_of(self, op: Op, slot: int) -> Trait:
        if op.type == "Variable":  # the replay takes the device's, so they may only be rounded
            return Trait.INPUT
        found = self._exact.stored.get(Port(op.name, slot))
        return found.traits if found else Trait.NONE

    def replays(self, site: Site) -> Iterator[ForcedReplay]:
        port, shape = Port(site.op.name, site.slot), site.result.actual.shape
        found = self._exact.stored.get(port)
        if not found:
            raise Declined(Message("declined.no_node"))
        if found.shape != shape:
            raise Declined(Message("declined.shapes"))
        if found.traits & Trait.RANDOM:
            raise Declined(Message("declined.opaque"))
        yield ForcedReplay(self, port, shape, found.traits)

    def results(self, rounding: Rounding, wanted: Port | None = None) -> _ForcedResults:
        """Large weight gradients seldom need a draw, and would fill the disk with each."""
        key = rounding.step, rounding.number
        if key in self._results and wanted in self._results[key].left_out:
            self._results.pop(key).path.unlink()
            self._wanted.add(wanted)
        if key not in self._results:
            results = self._results[key] = _ForcedResults(next(self._paths))

            def report(port: Port, values: Array, traits: Trait) -> None:
                is_bulk = rounding.step and values.size > _PART and not place_of(port.op)
                if is_bulk and port != wanted and not self._is_wanted(port):
                    results.left_out.add(port)
                else:
                    results.add(port, values, traits)

            self._run_forced(Rounding(*key, paired=True), report)
        return self._results[key]

    def _is_wanted(self, port: Port) -> bool:
        return port in self._wanted or len(self._wanted) > _MOST_RERUNS

    @cached_property
    def _exact(self) -> _ForcedResults:
        return self.results(EXACT)
