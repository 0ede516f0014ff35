"""One float32 run of a model, and what a compiler and a calibrator learn from it."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from opdiff.core.dtypes import BY_NAME, Array
from opdiff.core.errors import OpdiffError
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import reads

# Operators whose result's shape depends on values, and which of their inputs decide it.
_SHAPED_BY = {
    **dict.fromkeys(
        ("Compress", "ConstantOfShape", "If", "Loop", "NonMaxSuppression", "NonZero", "Range"),
        slice(None),
    ),
    **dict.fromkeys(
        ("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "TopK"),
        slice(1, None),
    ),
    "Unique": slice(None),
}


class Value(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    low: float = 0.0
    high: float = 0.0
    rms: float = 0.0

    @staticmethod
    def of(array: Array) -> "Value":
        if array.dtype.kind != "f" or not array.size:
            return Value(array.shape, array.dtype)
        return Value(array.shape, array.dtype, float(array.min()), float(array.max()), rms(array))

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def rms(array: Array) -> float:
    flat = array.ravel()
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / max(flat.size, 1))


def evaluate(
    model: OnnxModel,
    inputs: Mapping[str, Array],
    run: Callable[[NodeProto, Mapping[str, Array]], dict[str, Array]] | None = None,
) -> Iterator[tuple[NodeProto, dict[str, Array]]]:
    """Each node with its outputs. A value is held only until its last reader has run.

    `run` computes a node in the reference's place, from the values that are held.
    """
    held = dict(inputs)
    for node in model.nodes:
        if (stored := model.constant(node.output[0])) is not None:
            yield node, {node.output[0]: stored}
            continue
        outputs = run(node, held) if run else model.run([node], held)
        yield node, outputs
        held.update((name, array) for name, array in outputs.items() if name in model.consumers)
        for name in reads(node):
            if model.consumers[name][-1] is node:
                held.pop(name, None)


class Trace:
    """Shapes are those of the given inputs, as they are under ATC's --input_shape."""

    def __init__(self, model: OnnxModel, inputs: Mapping[str, Array]) -> None:
        self.model, self.inputs = model, inputs
        given = {name: inputs.get(name, model.constant(name)) for name in model.outputs}
        self.outputs = {name: array for name, array in given.items() if array is not None}
        self.dynamic: set[str] = set()  # values whose shape may be another on the device
        self.sequences: set[str] = set()
        self.inner: dict[str, NodeProto] = {}  # values between the pieces of a node
        self._values: dict[str, Value] = {}
        for name, array in inputs.items():
            self._measure(name, array)
        self._folded: dict[str, Array] = {}
        computed = [node for node, outputs in evaluate(model, inputs) if self._note(node, outputs)]
        self.nodes = _needed(computed, model.outputs)  # those left for the device to run

    def __getitem__(self, name: str) -> Value:
        if name not in self._values:
            self._measure(name, self.array(name))
        return self._values[name]

    def is_constant(self, name: str) -> bool:
        return name in self._folded or self.model.is_constant(name)

    def array(self, name: str) -> Array:
        """The value of a constant."""
        stored = self.model.constant(name)
        return self._folded[name] if stored is None else stored

    def add_constant(self, name: str, array: Array) -> str:
        self._folded[name] = array
        return name

    def add_inner(self, name: str, like: str, node: NodeProto) -> None:
        """A value that only the device has, so its range is not known."""
        self.inner[name] = node
        self._values[name] = Value(self[like].shape, self[like].dtype)

    def producer(self, name: str) -> NodeProto | None:
        port = self.model.producers.get(name)
        return self.model.by_name[port.op] if port else None

    def _measure(self, name: str, array: Array) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.name not in BY_NAME:
            raise OpdiffError(Message("emulation.not_numbers", path=self.model.path, name=name))
        self._values[name] = Value.of(array)

    def _note(self, node: NodeProto, outputs: dict[str, Array]) -> bool:
        """Record a node's outputs. False if the compiler can compute them."""
        self.outputs.update((k, v) for k, v in outputs.items() if k in self.model.outputs)
        for name, array in outputs.items():
            if isinstance(array, list) and name not in self.model.outputs:
                self.sequences.add(name)
            else:
                self._measure(name, array)
        varying = [name for name in reads(node) if not self.is_constant(name)]
        is_dynamic = not self.dynamic.isdisjoint(varying)
        measures = node.op_type in ("Shape", "Size")
        if (measures and not is_dynamic) or not (varying or traits(node.op_type) & Trait.RANDOM):
            self._folded.update(outputs)
            return False
        deciding = reads(node) if node.op_type in ("If", "Loop") else list(node.input)
        deciding = deciding[_SHAPED_BY.get(node.op_type, slice(0))]
        if (is_dynamic and not measures) or set(deciding) & set(varying):
            self.dynamic.update(outputs)
        return True


def _needed(nodes: list[NodeProto], outputs: list[str]) -> list[NodeProto]:
    wanted = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]
