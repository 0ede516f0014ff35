"""Caffe's layers as the emulator compiles them. Those that fuse are true ONNX nodes."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.emulation.kernel import Layouts, Lowered
from opdiff.emulation.stand_ins import ShapeOf, StandIn
from opdiff.replay.program import Node
from opdiff.replay.runners.network import Foreign

_ROLES = {"Dropout": "Identity", "Flatten": "Flatten", "Reshape": "Flatten"}
_TYPES = {"InnerProduct": "FullyConnection", "Softmax": "SoftmaxV2", "TanH": "Tanh"}
_ON_IMAGES = frozenset({"Deconvolution", "LRN", "Pooling", "PReLU"})


def stand_in(node: Node, network: Foreign) -> StandIn:
    blobs = [x for x in map(network.constant, node.inputs) if x is not None]
    bottoms = len(node.inputs) - len(blobs)
    if node.type == "Eltwise" and bottoms == 2 and not _stated(node, "eltwise_param.coeff"):
        if _stated(node, "eltwise_param.operation", "SUM") in ("SUM", 1):
            return StandIn("Add")
    elif bottoms == 1 and node.type in _RULES and (found := _RULES[node.type](node, blobs)):
        return found
    # With scale_train off, Dropout scales at inference.
    role = _ROLES.get(node.type) if _stated(node, "dropout_param.scale_train", True) else None
    return StandIn(role or f"caffe.{node.type}", partial(_operator, node))


def _operator(node: Node, shape: ShapeOf) -> Lowered:
    attrs = {k.partition(".")[2]: v if v[1:] else v[0] for k, v in node.attrs.items()}
    are_images = all(len(shape(name)) == 4 for name in (*node.inputs[:1], *node.outputs))
    layouts: Layouts = "image" if node.type in _ON_IMAGES and are_images else "plain"
    return Lowered(_TYPES.get(node.type, node.type), attrs, layouts)


def _stated(node: Node, name: str, default: Any = None) -> Any:
    return node.attrs.get(name, [default])[-1]


def _named(node: Node, **arrays: Array) -> dict[str, Array]:
    return {f"{node.name}:{role}": np.asarray(x, np.float32) for role, x in arrays.items()}


def _convolution(node: Node, blobs: list[Array]) -> StandIn | None:
    def pair(name: str, default: int) -> list[int]:
        both = node.attrs.get(f"convolution_param.{name}", [default])
        rows, columns = both[0], both[-1]
        return [
            _stated(node, f"convolution_param.{name}_h", rows),
            _stated(node, f"convolution_param.{name}_w", columns),
        ]

    if not blobs or blobs[0].ndim != 4 or _stated(node, "convolution_param.axis", 1) != 1:
        return None
    attrs = {
        "strides": pair("stride", 1),
        "pads": pair("pad", 0) * 2,
        "dilations": pair("dilation", 1),
        "group": _stated(node, "convolution_param.group", 1),
    }
    bias = {"bias": blobs[1].ravel()} if blobs[1:] else {}
    return StandIn("Conv", None, attrs, _named(node, weights=blobs[0], **bias))


def _batch_norm(node: Node, blobs: list[Array]) -> StandIn | None:
    if len(blobs) != 3 or not _stated(node, "batch_norm_param.use_global_stats", True):
        return None
    count = blobs[2].flat[0]  # the statistics are stored as sums
    mean, variance = (x.ravel() * (1 / count if count else 0) for x in blobs[:2])
    ones, epsilon = np.ones_like(mean), float(_stated(node, "batch_norm_param.eps", 1e-5))
    constants = _named(node, gamma=ones, beta=0 * ones, mean=mean, variance=variance)
    return StandIn("BatchNormalization", None, {"epsilon": epsilon}, constants)


def _scale(node: Node, blobs: list[Array]) -> StandIn | None:
    is_by_channel = all(_stated(node, f"scale_param.{x}", 1) == 1 for x in ("axis", "num_axes"))
    if not blobs or not is_by_channel:
        return None
    gamma, ones = blobs[0].ravel(), np.ones(blobs[0].size)
    beta = blobs[1].ravel() if blobs[1:] else 0 * ones
    constants = _named(node, gamma=gamma, beta=beta, mean=0 * ones, variance=ones)
    return StandIn("BatchNormalization", None, {"epsilon": 0.0}, constants)


def _relu(node: Node, _: list[Array]) -> StandIn:
    slope = float(_stated(node, "relu_param.negative_slope", 0))
    return StandIn("LeakyRelu", attrs={"alpha": slope}) if slope else StandIn("Relu")


_RULES = {"BatchNorm": _batch_norm, "Convolution": _convolution, "ReLU": _relu, "Scale": _scale}
