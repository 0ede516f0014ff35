"""TensorFlow's nodes as the emulator compiles them. Ascend IR keeps most of their names."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from opdiff.core.layouts import Shape
from opdiff.core.optypes import Trait, traits
from opdiff.emulation.kernel import Lowered
from opdiff.emulation.stand_ins import ShapeOf, StandIn
from opdiff.replay.program import Node
from opdiff.replay.runners.network import Foreign

_ALIKE = ("Abs", "Add", "Erf", "Exp", "Log", "Mul", "Neg", "Pow", "Relu", "Sigmoid", "Sqrt", "Sub")
_AS_ONNX = {name: name for name in (*_ALIKE, "Tanh")} | {"AddV2": "Add", "RealDiv": "Div"}
# Fusion, elided reshapes, folded shapes and shapes that depend on values go by ONNX's names.
_ROLES = {
    **{name: name for name in ("Conv2D", "Identity", "MatMul", "Range", "Shape", "Size", "Tile")},
    **dict.fromkeys(("ExpandDims", "Reshape", "Squeeze"), "Reshape"),
    **dict.fromkeys(("PlaceholderWithDefault", "Snapshot", "StopGradient"), "Identity"),
    **dict.fromkeys(("Rank", "ShapeN"), "Shape"),
    **dict.fromkeys(("Slice", "StridedSlice"), "Slice"),
    **dict.fromkeys(("If", "StatelessIf", "StatelessWhile", "While"), "Loop"),
    **{f"NonMaxSuppression{x}": "NonMaxSuppression" for x in ("", "V2", "V3", "V4", "V5")},
    **dict.fromkeys(("Unique", "Where"), "NonZero"),
    "BroadcastTo": "Expand",
}
_TYPES = {
    "FusedBatchNorm": "BatchNorm",
    "FusedBatchNormV3": "BatchNorm",
    "FusedBatchNormGrad": "BatchNormGrad",
    "FusedBatchNormGradV3": "BatchNormGrad",
    "IteratorGetNext": "GetNext",
    "Max": "ReduceMax",
    "Mean": "ReduceMean",
    "Min": "ReduceMin",
    "Softmax": "SoftmaxV2",
    "Sum": "ReduceSum",
}
_IN_ANY_LAYOUT = frozenset({"Elu", "LeakyRelu", "Relu6", "Relu6Grad", "ReluGrad"})
_ON_IMAGES = frozenset({"AvgPool", "BatchNorm", "DepthwiseConv2dNative", "MaxPool", "MaxPoolGrad"})
# The slots of the image and the filter, where -1 is the result; and of the inputs that remain.
_CONVOLUTIONS = {
    "Conv2D": ("Conv2D", 0, 1, (0, 1)),
    "Conv2DBackpropFilter": ("Conv2DBackpropFilterD", 0, -1, (0, 2)),
    "Conv2DBackpropInput": ("Conv2DBackpropInputD", -1, 1, (1, 2)),
}
_FILTER = ("FRACTAL_Z", "HWCN")


def stand_in(node: Node, _: Foreign) -> StandIn:
    if node.type == "BiasAdd" and node.attrs.get("data_format") == "NHWC":
        return StandIn("Add")
    if node.type in _AS_ONNX:
        return StandIn(_AS_ONNX[node.type])
    # Whatever the inputs do not decide must not be folded, as a random draw is not.
    role = "RandomUniform" if traits(node.type) & Trait.SOURCE else _ROLES.get(node.type)
    return StandIn(role or f"tensorflow.{node.type}", partial(_operator, node))


def _operator(node: Node, shape: ShapeOf) -> Lowered:
    kind = _TYPES.get(node.type, node.type)
    attrs = {k: v for k, v in node.attrs.items() if not isinstance(v, float) or math.isfinite(v)}
    if node.type in _CONVOLUTIONS:
        return _convolution(node, shape)
    if node.type == "MatMul":
        flags = {f"transpose_x{n}": attrs[f"transpose_{x}"] for n, x in enumerate("ab", 1)}
        return Lowered("MatMulV2", flags, "matrix")
    if kind in _ON_IMAGES and len(shape(node.inputs[0])) == 4:
        image = ("NC1HWC0", attrs["data_format"])
        return Lowered(kind, attrs, "image", forms=(image,) * (4 if kind == "MaxPoolGrad" else 2))
    return Lowered(kind, attrs, "any" if kind in _IN_ANY_LAYOUT else "plain")


def _convolution(node: Node, shape: ShapeOf) -> Lowered:
    kind, image_slot, filter_slot, kept = _CONVOLUTIONS[node.type]
    values, axes = (*node.inputs, node.outputs[0]), node.attrs["data_format"]
    image, weights = shape(values[image_slot]), shape(values[filter_slot])
    attrs = {name: node.attrs[name] for name in ("strides", "dilations", "data_format")}
    attrs["pads"] = [x for k in (0, 1) for x in _pads(node, axes.index("HW"[k]), image, weights[k])]
    attrs["groups"] = image[axes.index("C")] // weights[2]
    if -1 in (image_slot, filter_slot):
        attrs["input_size" if image_slot == -1 else "filter_size"] = list(shape(values[-1]))
    filters = _FILTER if attrs["groups"] == 1 else ("HWCN", "HWCN")
    forms = tuple(filters if slot == filter_slot else ("NC1HWC0", axes) for slot in (-1, *kept))
    return Lowered(kind, attrs, "convolution", [values[slot] for slot in kept], forms)


def _pads(node: Node, axis: int, image: Shape, size: int) -> list[Any]:
    if node.attrs["padding"] != "SAME":
        return list(node.attrs.get("explicit_paddings", [0] * 8)[2 * axis : 2 * axis + 2])
    reach = (size - 1) * node.attrs["dilations"][axis] + 1
    total = max(reach - ((image[axis] - 1) % node.attrs["strides"][axis] + 1), 0)
    return [total // 2, total - total // 2]
