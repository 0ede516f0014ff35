"""The back end for a recording and its model: one forced run, and one more for each draw."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.files import reserve
from opdiff.core.graph import Graph, Op, Port
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.run import Run
from opdiff.formats.calls import place_of
from opdiff.replay.program import Program, Runner
from opdiff.replay.protocol import Declined, Site
from opdiff.replay.rounding import EXACT, Rounding
from opdiff.replay.runners.pytorch.forced import Step, run_forced
from opdiff.replay.sources.recorded.tree import Tree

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
            reserve(stream, values.nbytes)
            stream.write(np.ascontiguousarray(values).data)

    def read(self, port: Port, shape: Shape, box: Box) -> Array:
        found = self.stored.get(port)
        if found is None or found.shape != shape or not math.prod(shape):
            raise Declined(Message("declined.no_node"))
        return np.array(np.memmap(self.path, found.dtype, "r", found.offset, shape)[box])


@dataclass
class _Forced(Runner):
    """The user's code cannot be looked into, so its programs have no nodes."""

    backend: WithModel
    port: Port
    part_size = _PART

    def sample(self, program: Program, centre: Sequence[int]) -> Box:
        return boxes.slab(program.shape, centre, _PART)

    def run(self, program: Program, box: Box, rounding: Rounding) -> Array:
        return self.backend.results(rounding, self.port).read(self.port, program.shape, box)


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

    def replays(self, site: Site) -> Iterator[Program]:
        port, shape = Port(site.op.name, site.slot), site.result.actual.shape
        found = self._exact.stored.get(port)
        if not found:
            raise Declined(Message("declined.no_node"))
        if found.shape != shape:
            raise Declined(Message("declined.shapes"))
        if found.traits & Trait.RANDOM:
            raise Declined(Message("declined.opaque"))
        yield Program(_Forced(self, port), (), {}, "", shape, found.traits, "model")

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
