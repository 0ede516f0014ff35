"""The operators of AMCT's deployable ONNX models, which onnxruntime lacks.

AscendQuant makes codes. The Conv, Gemm or MatMul behind it takes their offset off, and gives int32
sums; an AveragePool gives means. AscendDequant scales those by channel.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from opdiff.core.codes import unpacked_steps
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_BITS = {"INT4": 4, "INT16": 16}
Attributes = Mapping[str, Any]
Standard = Callable[[Sequence[NodeProto], Mapping[str, Array], Sequence[str]], Mapping[str, Array]]


def _multiplier(attrs: Attributes) -> np.float32:
    return np.float32(attrs["scale"] ** (2 if attrs.get("sqrt_mode") else 1))


def _quant(attrs: Attributes, x: Array) -> Array:
    bits = _BITS.get(attrs.get("dst_type", "")) or int(attrs.get("quant_bit", 8))
    codes = np.rint(x * _multiplier(attrs)) + np.float32(attrs["offset"])
    held = np.nan_to_num(codes).clip(-(1 << bits - 1), (1 << bits - 1) - 1)
    return np.asarray(held, np.int8 if bits <= 8 else np.int16)


def _anti_quant(attrs: Attributes, codes: Array) -> Array:
    """AMCT writes the quantiser's own offset here. Only the compiled operator has its negative."""
    return np.asarray((codes.astype(np.float32) - np.float32(attrs["offset"])) * _multiplier(attrs))


def _dequant(attrs: Attributes, sums: Array, packed: Array) -> Array:
    steps = unpacked_steps(packed, bool(attrs.get("sqrt_mode")))
    steps = steps.reshape(-1, *[1] * (sums.ndim - 2)) if attrs["follows_convolution"] else steps
    values = sums.astype(np.float32) * steps
    return np.asarray(np.maximum(values, 0) if attrs.get("relu_flag") else values)


_FUNCTIONS: Mapping[str, Callable[..., Array]] = {
    "AscendQuant": _quant,
    "AscendAntiQuant": _anti_quant,
    "AscendDequant": _dequant,
}


def survey(nodes: Sequence[NodeProto]) -> dict[str, Attributes]:
    """The nodes that `run` must compute, each with what the nodes before it imply."""
    found: dict[str, Attributes] = {}
    offsets: dict[str, float] = {}  # of the values that hold codes
    convolved: set[str] = set()  # the sums whose channels come second, not last
    for node in nodes:
        kind, first = node.op_type, "".join(node.input[:1])
        if kind in _FUNCTIONS and not node.domain:  # in a domain, the model defines it
            found[node.name] = {"follows_convolution": first in convolved}
            if kind == "AscendQuant":
                offsets[node.output[0]] = sum(x.f for x in node.attribute if x.name == "offset")
        elif kind in (*_PRODUCTS, "AveragePool") and first in offsets:
            found[node.name] = {"offset": offsets[first]}
            convolved.update(node.output if "Conv" in kind else ())
        elif first in offsets:  # such as a Flatten or a MaxPool of codes
            if kind == "Pad":  # AMCT puts a pool's quantiser before its padding
                found[node.name] = {"offset": offsets[first]}
            offsets[node.output[0]] = offsets[first]
        elif first in convolved:
            convolved.update(node.output)
    return found


def run(
    node: NodeProto, attrs: Attributes, values: Mapping[str, Array], standard: Standard
) -> Array:
    """A product is computed in float32, which holds all but huge sums exactly."""
    inputs = {name: values[name] for name in node.input if name}
    if node.op_type in _PRODUCTS:
        feeds = {name: array.astype(np.float32) for name, array in inputs.items()}
        feeds[node.input[0]] -= np.float32(attrs["offset"])
        sums = standard([node], feeds, node.output)[node.output[0]]
        return np.asarray(np.rint(sums).clip(-(2.0**31), 2.0**31 - 128), np.int32)
    if node.op_type not in _FUNCTIONS:
        codes, offset = inputs[node.input[0]], np.float32(attrs["offset"])
        feeds = inputs | {node.input[0]: codes.astype(np.float32) - offset}
        result = standard([node], feeds, node.output)[node.output[0]]
        return np.asarray(result + offset, codes.dtype) if node.op_type == "Pad" else result
    try:
        return _FUNCTIONS[node.op_type](attrs, *inputs.values())
    except (KeyError, TypeError, ValueError) as error:
        raise OpdiffError(
            Message("quantisation.bad_node", name=node.name, type=node.op_type, error=error)
        ) from error
