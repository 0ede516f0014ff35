"""Bringing values and constants into float16's range, for a device that has no wider type."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from opdiff.core.dtypes import FLOAT16, Array
from opdiff.frameworks.onnx_nodes import attributes, reads
from opdiff.remedies.equivalents.sketch import Inapplicable, Sketch, require

# Other samples are larger than this one, so a scaled value leaves them room.
_ROOMY = FLOAT16.largest / 16
_MOST_HALVINGS = 14  # at once: 2 to the power of minus this is float16's least normal number
_MOST_NODES = 16

# Operators for which halving the first operand halves the result,
_KINDS = """Abs AveragePool CumSum Expand Flatten Gather GlobalAveragePool GlobalMaxPool Identity
    LeakyRelu MaxPool Neg ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape
    Slice Squeeze Transpose Unsqueeze"""
_PROPORTIONAL = frozenset(_KINDS.split())
# for which halving all of them does,
_ADDITIVE = frozenset({"Add", "Concat", "Max", "Mean", "Min", "Sub", "Sum"})
# for which halving either of the first two does, if a bias is halved too,
_BILINEAR = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "Mul"})
# and for which it changes nothing, if epsilon is quartered.
_NORMS = frozenset({"InstanceNormalization", "LayerNormalization", "RMSNormalization"})


def scaled(sketch: Sketch) -> Mapping[str, str]:
    """Divide by a power of two before an overflow, and multiply back once the values are small.

    The factor is carried through the readers whose values are too large as well, as in an
    RMSNorm that is spelled out.
    """
    require(sketch.input.dtype == np.float32)
    for halvings in range(1, _MOST_HALVINGS + 1):
        scaler = _Scaler(Sketch(sketch.specimen, sketch.node))
        scaler.carry(halvings)
        if scaler.peak <= _ROOMY:
            require(halvings > 1)  # else nothing was too large
            return _Scaler(sketch).carry(halvings)
    raise Inapplicable


class _Scaler:
    def __init__(self, sketch: Sketch) -> None:
        self.sketch, self.value, self.peak = sketch, sketch.specimen.value, 0.0
        self.halved: dict[str, tuple[str, float]] = {}  # a value's stand-in, and how many times

    def carry(self, halvings: int) -> dict[str, str]:
        """The values that are whole again, by the model's names."""
        sketch, model, whole = self.sketch, self.sketch.specimen.model, dict[str, str]()
        sketch.replaced = []
        for node in model.nodes:
            is_first = node is sketch.node
            if not is_first and self.halved.keys().isdisjoint(reads(node)):
                continue
            require(len(sketch.replaced) < _MOST_NODES and len(node.output) == 1)
            sketch.replaced.append(node)
            made, (y, times) = node.output[0], self._rescaled(node, halvings * is_first)
            peak = _peak(self.value(made))
            self.peak = max(self.peak, self._inner_peak(node, halvings), peak / 2**times)
            if peak > _ROOMY and times and made not in model.outputs:
                self.halved[made] = y, times
            else:
                require(peak <= FLOAT16.largest)
                whole[made] = self._multiplied(y, times)
        return whole

    def _inner_peak(self, node: NodeProto, halvings: int) -> float:
        """Of the sum that a mean or a norm holds before it divides."""
        if node is not self.sketch.node:
            return 0.0
        x = np.abs(self.value(node.input[0])) / 2.0**halvings
        if node.op_type in _NORMS | {"ReduceL2"}:
            return _peak(np.square(x).sum(-1))
        if node.op_type in ("ReduceMean", "GlobalAveragePool"):
            y = self.value(node.output[0])
            return _peak(y) / 2**halvings * x.size / max(y.size, 1)
        return 0.0

    def _rescaled(self, node: NodeProto, more: int) -> tuple[str, float]:
        """The node on halved operands, and how many times its result is then halved."""
        kind, attrs = node.op_type, attributes(node)
        times = [self.halved.get(name, ("", 0.0))[1] for name in node.input]
        times[0] += more
        if kind == "Mul" and node.input[0] == node.input[1]:
            times[1] = times[0]
        if kind in _ADDITIVE:
            times = [result := max(times)] * len(times)
        elif kind in _BILINEAR:
            times[2:] = [result := times[0] + times[1]] * len(times[2:])
        elif kind == "Div":
            result = times[0] - times[1]
        elif kind == "Pow":
            exponent = self.value(node.input[1])
            require(node.input[1] in self.sketch.specimen.fixed and exponent.size == 1)
            result = times[0] * exponent.item()
        elif kind in _NORMS:
            result, attrs["epsilon"] = 0, attrs.get("epsilon", 1e-5) / 4 ** times[0]
        elif kind == "Cast":
            require(self.value(node.output[0]).dtype == np.float32)
            result = times[0]
        else:
            powers = {"Sqrt": 0.5, "Reciprocal": -1, "ReduceSumSquare": 2}
            require(kind in _PROPORTIONAL or kind in powers)
            result = times[0] * powers.get(kind, 1)
        operands = {x: self._halved(*x) for x in dict.fromkeys(zip(node.input, times, strict=True))}
        inputs = (operands[each] for each in zip(node.input, times, strict=True))
        return self.sketch.add(kind, *inputs, **attrs), result

    def _halved(self, name: str, times: float) -> str:
        stand_in, done = self.halved.get(name, (name, 0.0))
        if name and times and name in self.sketch.specimen.fixed:
            return self.sketch.named(np.asarray(self.value(name) * np.float32(2.0**-times)))
        return self._multiplied(stand_in, done - times) if name else name

    def _multiplied(self, y: str, doublings: float) -> str:
        """In steps, each of which float16 can hold."""
        steps = math.ceil(abs(doublings) / _MOST_HALVINGS)
        for _ in range(steps):
            y = self.sketch.add("Mul", y, 2.0 ** (doublings / steps))
        return y


def split_factor(sketch: Sketch) -> str:
    """A product with a constant that float16 cannot hold, as two products with its root."""
    kind, (x, factor) = sketch.node.op_type, sketch.node.input
    if kind == "Mul" and x in sketch.specimen.fixed:
        x, factor = factor, x
    require(factor in sketch.specimen.fixed)
    value = sketch.specimen.value(factor)
    require(value.dtype == np.float32 and _is_out_of_range(value))
    root = np.array(2.0 ** round(math.log2(_peak(value)) / 2), np.float32)
    return sketch.add(kind, sketch.add(kind, x, root), np.asarray(value / root))


def clipped_constants(sketch: Sketch) -> str:
    """A mask's huge constant, or a tiny epsilon, as one that float16 holds.

    This changes the node's result, so only the model's outputs can show that it is harmless.
    """
    inputs: list[str | Array] = list(sketch.node.input)
    for slot, name in enumerate(sketch.node.input):
        if name in sketch.specimen.fixed:
            value = sketch.specimen.value(name)
            if value.dtype == np.float32 and _is_out_of_range(value):
                least = np.finfo(np.float16).smallest_subnormal
                sizes = np.abs(value).clip(least, FLOAT16.largest / 2)
                inputs[slot] = np.asarray(np.sign(value) * sizes, np.float32)
    require(not all(isinstance(each, str) for each in inputs))
    return sketch.add(sketch.node.op_type, *inputs, **attributes(sketch.node))


def _is_out_of_range(value: Array) -> bool:
    return bool(peak := _peak(value)) and not FLOAT16.least_normal <= peak <= FLOAT16.largest


def _peak(value: Array) -> float:
    return float(np.abs(value).max(initial=0, where=np.isfinite(value)))
