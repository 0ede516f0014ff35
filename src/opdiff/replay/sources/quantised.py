"""Replay of operators that read or write codes. Its results are values, whatever is stored.

A quantised model is replayed on the codes themselves. A float model is replayed on their values,
and its floor then includes what quantising the weights must lose.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opdiff.core.boxes import Box
from opdiff.core.codes import Coding, as_stored, coding_of
from opdiff.core.dtypes import Array
from opdiff.core.graph import Port
from opdiff.core.optypes import Trait
from opdiff.replay.program import Node, Program, Runner
from opdiff.replay.protocol import Backend, Contract, Dumped, Site
from opdiff.replay.rounding import Rounding

_LARGEST_CODE = 127


class OnCodes(NamedTuple):
    """A back end that computes codes from codes."""

    inner: Backend

    def replays(self, site: Site) -> Iterator[Program]:
        inputs = [each and _stored(each) for each in site.inputs]
        stored = site._replace(
            result=_stored(site.result), inputs=inputs, sources=_StoredSources(site.sources)
        )
        coding = coding_of(site.result.actual)
        return (rescaled(x, coding, is_coded=True) for x in self.inner.replays(stored))


class OnValues(NamedTuple):
    """A back end that knows nothing of quantisation."""

    inner: Backend

    def replays(self, site: Site) -> Iterator[Program]:
        has_codes = any(each and coding_of(each.actual) for each in site.inputs)
        loses = "weights" if has_codes else "factors"
        coding = coding_of(site.result.actual)
        return (rescaled(x, coding, loses=loses) for x in self.inner.replays(site))


def rescaled(program: Program, coding: Coding | None, **how: Any) -> Program:
    return program._replace(runner=Rescaling(program.runner, coding, **how))


@dataclass(frozen=True)
class Rescaling(Runner):
    """Brings another runner's result to the values that the device's codes stand for."""

    inner: Runner
    coding: Coding | None  # of the result
    is_coded: bool = False  # `inner` gives codes
    loses: str = ""  # what the device quantises and `inner` does not: "weights", or all "factors"
    reference_loses: str = ""  # the same, between `inner` and the reference
    line: tuple[float, float] = (1.0, 0.0)  # a gain and an offset, where no scale is known

    def sample(self, program: Program, centre: Sequence[int]) -> Box:
        return self.inner.sample(program, centre)

    def parts(self, program: Program) -> Iterator[Box]:
        return self.inner.parts(program)

    def inputs(self, program: Program) -> Mapping[str, Dumped]:
        return self.inner.inputs(program)

    def is_fixed(self, program: Program, value: str) -> bool:
        return self.inner.is_fixed(program, value)

    def settings(self, program: Program, node: Node, box: Box) -> Mapping[str, Any]:
        return self.inner.settings(program, node, box)

    def run(self, program: Program, box: Box, rounding: Rounding) -> Array:
        if self.loses and type(rounding) is Rounding and rounding.step:
            rounding = _Lossy(rounding, self.loses == "factors")
        result, coding = self.inner.run(program, box, rounding), self.coding
        if self.is_coded:
            return coding.values(result) if coding else result
        result = result * np.float32(self.line[0]) + np.float32(self.line[1])
        return np.asarray(result.clip(*coding.ends) if coding else result)

    def contract(self, program: Program, rounding: Rounding) -> Contract | None:
        return self.inner.contract(program, rounding)

    def on_reference(self, program: Program) -> Program | None:
        sound, coding = self.inner.on_reference(program._replace(runner=self.inner)), self.coding
        if sound is None:
            return None
        if coding and not coding.against_codes and not self.is_coded:
            coding = coding.unclipped()
        runner = replace(self, inner=sound.runner, coding=coding, loses=self.reference_loses)
        return sound._replace(runner=runner)


class _Lossy(Rounding):
    """Adds the error of int8 codes with one scale for the tensor, which is the coarsest choice."""

    def __init__(self, rounding: Rounding, has_float_input: bool) -> None:
        super().__init__(rounding.step)
        self._rounding, self._has_float_input = rounding, has_float_input

    def __call__(self, values: Array, reader: Trait, is_constant: bool = False) -> Array:
        moved = self._rounding(values, reader, is_constant)
        is_factor = reader & Trait.MATRIX and values.dtype.kind == "f" and values.ndim > 1
        if not (is_factor and values.size and (is_constant or self._has_float_input)):
            return moved
        # The draw's relative errors are even noise, so they can be scaled to a step.
        distinct = values + np.abs(values).max() * np.float32(math.e)
        noise = (self._rounding(distinct, reader) / distinct - 1) / (self.step * math.sqrt(3))
        step = np.abs(values).max() / _LARGEST_CODE
        return np.asarray(moved + np.nan_to_num(noise) * step * (values != 0), values.dtype)


class _StoredSources(Mapping[Port, Dumped]):
    def __init__(self, sources: Mapping[Port, Dumped]) -> None:
        self._sources = sources

    def __getitem__(self, origin: Port) -> Dumped:
        return _stored(self._sources[origin])

    def __iter__(self) -> Iterator[Port]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def _stored(dumped: Dumped) -> Dumped:
    reference = dumped.reference and as_stored(dumped.reference)
    return dumped._replace(actual=as_stored(dumped.actual), reference=reference)
