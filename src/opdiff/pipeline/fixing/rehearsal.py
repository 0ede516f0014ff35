"""What a narrow type costs the outputs, value by value, as measured on the reference.

A build takes minutes, and a run of the reference takes little. So the reference is asked which
nodes to keep in float32, and the device only whether that was enough.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from opdiff.core import thresholds
from opdiff.core.dtypes import Array, DType
from opdiff.core.errors import OpdiffError
from opdiff.emulation.storage import Overflow, rounded
from opdiff.emulation.trace import evaluate
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import reads
from opdiff.pipeline.fixing.trials import Exercise
from opdiff.pipeline.on_device.judging import distance
from opdiff.replay.program import Node
from opdiff.replay.runners.steering import steers

_MOST_RUNS = 300  # after which values are taken in groups, and the list may be longer than need be


class Narrowing(NamedTuple):
    """Some values in the narrow type, all others exact, and the outputs' error that this gives."""

    values: Sequence[str]
    overflow: Overflow
    error: float


class Rehearsal:
    def __init__(
        self, model: OnnxModel, exercise: Exercise, dtype: DType, kept: Collection[str]
    ) -> None:
        """A value stays exact if its maker and all its readers are `kept`."""
        self._model, self._exercise, self._dtype, self._kept = model, exercise, dtype, set(kept)
        self._floats: dict[str, bool] = {}  # in order, and whether each is too large
        self._constants = set(filter(model.is_constant, model.consumers))
        self._usual: dict[tuple[str, str], int] = {}  # a hash of what steers each node
        self._runs = 0
        for node, outputs in evaluate(model, exercise.inputs, self._surveyed):
            if self._constants.issuperset(reads(node)):
                self._constants.update(outputs)

    def like(self, error: float) -> Narrowing | None:
        """The mildest narrowing that does about as much harm as a device's `error`, if any does.

        Every device rounds its constants. Most round all values, and some make infinities.
        """
        constants = [name for name in self._floats if name in self._constants]
        values = list(self._floats)
        ways: dict[Overflow, list[list[str]]] = {"saturate": [constants, values], "inf": [values]}
        found = (self._narrowed(x, overflow) for overflow, groups in ways.items() for x in groups)
        return next((each for each in found if thresholds.CLEARLY * each.error > error), None)

    def whole(self) -> Narrowing:
        return self._narrowed(list(self._floats), "saturate")

    def nodes_to_keep(self, narrowing: Narrowing, aim: float, least: int = 1) -> list[str]:
        """Those of the costliest values, until the rest add up to `aim`. The cheapest are first.

        It halves the costliest group of values, so one in a thousand takes about twenty runs.
        Costs add up in squares: errors that cancel for this sample would not for another.
        """
        groups, nodes = [(-narrowing.error, 0, narrowing.values)], dict[str, None]()
        while (rest := math.hypot(*(x[0] for x in groups))) > aim or (rest and len(nodes) < least):
            values = heapq.heappop(groups)[2]
            if len(values) <= 1 or self._runs >= _MOST_RUNS:
                nodes |= dict.fromkeys(node for name in values for node in self._keepers(name))
                continue
            for part in self._parts(values):
                error = self._narrowed(part, narrowing.overflow).error
                heapq.heappush(groups, (-error, self._runs, part))
        return list(reversed(nodes))

    def _parts(self, values: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
        """Those that are too large and the others, or else two halves."""
        large, others = ([x for x in values if self._floats[x] is each] for each in (True, False))
        half = len(values) // 2
        return (large, others) if large and others else (values[:half], values[half:])

    def _keepers(self, value: str) -> list[str]:
        """The nodes that must yet be kept for this value to stay exact."""
        model = self._model
        is_made = value in model.producers and not model.is_constant(value)
        makers = [model.producers[value].op] if is_made else []
        names = (*makers, *(node.name for node in model.consumers.get(value, ())))
        return [name for name in names if name not in self._kept]

    def _surveyed(self, node: NodeProto, feeds: Mapping[str, Array]) -> dict[str, Array]:
        given = self._given(node, feeds)
        self._usual |= _steering(node, given)
        outputs = self._model.run([node], given)
        for name, array in (given | outputs).items():
            is_float = isinstance(array, np.ndarray) and array.dtype == np.float32
            if is_float and name not in self._floats and self._keepers(name):
                peak = np.abs(array).max(initial=0, where=np.isfinite(array))
                self._floats[name] = bool(peak > self._dtype.largest)
        return outputs

    def _narrowed(self, values: Sequence[str], overflow: Overflow) -> Narrowing:
        model, (inputs, expected), chosen = self._model, self._exercise, set(values)

        def stored(arrays: Mapping[str, Array]) -> dict[str, Array]:
            return {
                name: rounded(x, self._dtype, overflow).astype(x.dtype) if name in chosen else x
                for name, x in arrays.items()
            }

        def run(node: NodeProto, feeds: Mapping[str, Array]) -> dict[str, Array]:
            given = stored(self._given(node, feeds))
            is_safe = _steering(node, given).items() <= self._usual.items()
            return model.run([node], given, way="here" if is_safe else "apart")

        self._runs += 1
        outputs = dict(expected)
        with suppress(OpdiffError):  # a rounded size or index can stop the model
            for _, made in evaluate(model, inputs, run):
                outputs |= stored({name: x for name, x in made.items() if name in expected})
            return Narrowing(values, overflow, distance(outputs, expected))
        return Narrowing(values, overflow, math.inf)

    def _given(self, node: NodeProto, feeds: Mapping[str, Array]) -> dict[str, Array]:
        found = ((x, feeds[x] if x in feeds else self._model.constant(x)) for x in reads(node))
        return {name: array for name, array in found if array is not None}


def _steering(node: NodeProto, given: Mapping[str, Array]) -> dict[tuple[str, str], int]:
    """A hash of each value with which the node could crash the reference, if it changed."""
    plain = Node(node.name, node.op_type, tuple(node.input), tuple(node.output), {})
    arrays = ((k, x) for k, x in given.items() if isinstance(x, np.ndarray))
    return {(node.name, k): hash(x.tobytes()) for k, x in arrays if steers(plain, k, x)}
