"""ONNX nodes as Ascend IR operators: their types, attributes, inputs and layouts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from opdiff.emulation.foreign import ForeignModel
from opdiff.emulation.kernel import Kernel, Lowered, kernel_of
from opdiff.emulation.stand_ins import DOMAIN
from opdiff.emulation.trace import Trace
from opdiff.frameworks.onnx_nodes import attributes, outside_values, reads


class TracedNode:
    """An ONNX node with its parameters, whether its opset makes them attributes or inputs."""

    def __init__(self, proto: NodeProto, trace: Trace) -> None:
        self.proto, self.trace = proto, trace
        self.attrs = attributes(proto)
        self.inputs = [name for name in proto.input if name]
        self.shape = trace[proto.input[0]].shape
        self.rank = len(self.shape)
        self.result_shape = trace[proto.output[0]].shape

    def get(self, name: str, default: Any = None, slot: int | None = None) -> Any:
        if slot is not None and any(self.proto.input[slot : slot + 1]):
            return self.trace.array(self.proto.input[slot]).tolist()
        return self.attrs.get(name, default)


_UNCHANGED = (
    *("Abs", "Add", "Ceil", "Cos", "Equal", "Erf", "Exp", "Floor", "Greater"),
    *("Less", "Log", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign"),
    *("Sin", "Softplus", "Sqrt", "Sub", "Tanh"),
)
ELEMENTWISE = {name: name for name in _UNCHANGED} | {
    "And": "LogicalAnd",
    "Div": "RealDiv",
    "GreaterOrEqual": "GreaterEqual",
    "LessOrEqual": "LessEqual",
    "Max": "Maximum",
    "Min": "Minimum",
    "Not": "LogicalNot",
    "Or": "LogicalOr",
    "Where": "SelectV2",
}


def _pads(node: TracedNode, kernel: Sequence[int]) -> list[int]:
    """Before and after, axis by axis. ONNX lists all the befores first."""
    count, mode = len(kernel), node.get("auto_pad", "NOTSET")
    pads = node.get("pads", [0] * 2 * count)
    pairs = list(zip(pads[:count], pads[count:], strict=True))
    if mode.startswith("SAME"):
        strides, dilations = (node.get(key, [1] * count) for key in ("strides", "dilations"))
        for axis in range(count):
            reach = (kernel[axis] - 1) * dilations[axis] + 1
            last = (node.result_shape[2 + axis] - 1) * strides[axis]
            total = max(last + reach - node.shape[2 + axis], 0)
            halves = (total // 2, total - total // 2)
            pairs[axis] = halves if mode == "SAME_UPPER" else halves[::-1]
    return [0, 0] * (count == 1) + [pad for pair in pairs for pad in pair]


def _per_axis(node: TracedNode, name: str) -> list[int]:
    """A spatial parameter, for every axis. One spatial axis becomes two."""
    values = node.get(name, [])
    return [1] * (max(node.rank, 4) - len(values)) + values


def _convolution(node: TracedNode) -> Lowered | None:
    if node.rank > 5:
        return None
    attrs = {
        "strides": _per_axis(node, "strides"),
        "pads": _pads(node, node.trace[node.inputs[1]].shape[2:]),
        "dilations": _per_axis(node, "dilations"),
        "groups": node.get("group", 1),
        "data_format": "NCDHW" if node.rank == 5 else "NCHW",
        "offset_x": int(node.get("offset_x", 0, slot=3)),
    }
    return Lowered("Conv3D" if node.rank == 5 else "Conv2D", attrs, "convolution", node.inputs[:3])


def _matmul(node: TracedNode) -> Lowered | None:
    ranks = [len(node.trace[name].shape) for name in node.inputs]
    if min(ranks[:2]) < 2 or node.get("alpha", 1) != 1 or node.get("beta", 1) != 1:
        return None
    if ranks[2:3] not in ([], [1]):
        return None
    kind, flag = ("MatMulV2", "transpose") if max(ranks) == 2 else ("BatchMatMulV2", "adj")
    attrs = {
        f"{flag}_x1": bool(node.get("transA")),
        f"{flag}_x2": bool(node.get("transB")),
        "offset_x": int(node.get("offset_x", 0, slot=3)),
    }
    return Lowered(kind, attrs, "matrix", node.inputs[:3])


def _pool(node: TracedNode) -> Lowered | None:
    if node.rank != 4 or len(node.proto.output) > 1 or max(_per_axis(node, "dilations")) > 1:
        return None
    attrs = {
        "ksize": _per_axis(node, "kernel_shape"),
        "strides": _per_axis(node, "strides"),
        "padding_mode": "CALCULATED",
        "pads": _pads(node, node.get("kernel_shape")),
        "data_format": "NCHW",
        "global_pooling": False,
        "ceil_mode": bool(node.get("ceil_mode")),
    }
    if node.proto.op_type == "MaxPool":
        return Lowered("MaxPoolV3", attrs, "image")
    return Lowered("AvgPoolV2", attrs | {"exclusive": not node.get("count_include_pad")}, "image")


def _global_pool(node: TracedNode) -> Lowered:
    attrs = {"axes": list(range(2, node.rank)), "keep_dims": True}
    return Lowered("ReduceMeanD", attrs, "image" if node.rank == 4 else "plain")


def _reduce(node: TracedNode) -> Lowered | None:
    if node.get("noop_with_empty_axes"):
        return None
    axes = node.get("axes", slot=1) or list(range(node.rank))
    attrs = {"axes": axes, "keep_dims": bool(node.get("keepdims", 1))}
    return Lowered(f"{node.proto.op_type}D", attrs, inputs=node.inputs[:1])


def _softmax(node: TracedNode) -> Lowered:
    if node.trace.model.opset >= 13:
        axes = [node.get("axis", -1)]
    else:  # the input is flattened from the axis on
        axes = list(range(node.get("axis", 1) % node.rank, node.rank))
    return Lowered(f"{node.proto.op_type}V2", {"axes": axes}, "any")


def layer_norm(axis: int, epsilon: float, inputs: Sequence[str] | None = None) -> Lowered:
    attrs = {"begin_norm_axis": axis, "begin_params_axis": axis, "epsilon": epsilon}
    return Lowered("LayerNorm", attrs, "any", inputs)


def gelu(approximate: str, inputs: Sequence[str] | None = None) -> Lowered:
    return Lowered("GeluV2", {"approximate": approximate}, "any", inputs)


def _layer_norm(node: TracedNode) -> Lowered:
    return layer_norm(node.get("axis", -1) % node.rank, node.get("epsilon", 1e-5))


def _batch_norm(node: TracedNode) -> Lowered:
    attrs = {"epsilon": node.get("epsilon", 1e-5), "data_format": "NCHW", "is_training": False}
    return Lowered("BatchNorm", attrs, "image" if node.rank == 4 else "plain")


def _resize(node: TracedNode) -> Lowered | None:
    mode = node.get("mode", "nearest")
    coordinates = node.get("coordinate_transformation_mode", "half_pixel")
    attrs = {
        "size": list(node.result_shape[2:]),
        "align_corners": coordinates == "align_corners",
        "half_pixel_centers": coordinates.endswith("half_pixel"),
    }
    if node.rank != 4 or node.shape[:2] != node.result_shape[:2] or node.trace.model.opset < 11:
        return None
    if mode == "linear" and coordinates != "tf_crop_and_resize" and not node.get("antialias"):
        return Lowered("ResizeBilinearV2D", attrs, "image", node.inputs[:1])
    if (mode, coordinates, node.get("nearest_mode")) == ("nearest", "asymmetric", "floor"):
        return Lowered("ResizeNearestNeighborV2D", attrs, "image", node.inputs[:1])
    return None


def _slice(node: TracedNode) -> Lowered | None:
    starts, ends = node.get("starts", slot=1), node.get("ends", slot=2)
    axes, steps = node.get("axes", range(len(starts)), 3), node.get("steps", [1] * len(starts), 4)
    if min(steps) < 0:
        return None
    cuts = [slice(None)] * node.rank
    for axis, *cut in zip(axes, starts, ends, steps, strict=True):
        cuts[axis] = slice(*cut)
    bounds = zip(*map(slice.indices, cuts, node.shape), strict=True)
    attrs: dict[str, Any] = dict(zip(("begin", "end", "strides"), map(list, bounds), strict=True))
    attrs |= {f"{name}_mask": 0 for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    return Lowered("StridedSliceD", attrs, inputs=node.inputs[:1])


def _split(node: TracedNode) -> Lowered:
    axis = node.get("axis", 0)
    sizes = [node.trace[name].shape[axis] for name in node.proto.output]
    attrs = {"size_splits": sizes, "split_dim": axis, "num_split": len(sizes)}
    return Lowered("SplitVD", attrs, inputs=node.inputs[:1])


def _gather(node: TracedNode) -> Lowered:
    axis = node.trace.add_constant(f"{node.proto.name}:axis", np.array(node.get("axis", 0), "i4"))
    return Lowered("GatherV2", {"batch_dims": 0}, inputs=[*node.inputs, axis])


def _transpose(node: TracedNode) -> Lowered:
    return Lowered("TransposeD", {"perm": node.get("perm", list(range(node.rank))[::-1])})


def _quant(node: TracedNode) -> Lowered:
    attrs = {"scale": node.get("scale", slot=1), "offset": node.get("offset", slot=2)}
    attrs |= {"sqrt_mode": False, "round_mode": "Round"}
    return Lowered("AscendQuant", attrs, "any", node.inputs[:1])


_RULES: dict[str, Callable[[TracedNode], Lowered | None]] = {
    "AscendDequant": lambda n: Lowered("AscendDequant", {"relu_flag": False}, "any"),
    "AscendQuant": _quant,
    "AveragePool": _pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda n: Lowered("Cast", {}, "any"),
    "Clip": lambda n: Lowered("ClipByValue", {}, "any") if len(n.inputs) == 3 else None,
    "Concat": lambda n: Lowered("ConcatD", {"concat_dim": n.get("axis"), "N": len(n.inputs)}),
    "Conv": _convolution,
    "Expand": lambda n: Lowered("BroadcastToD", {"shape": [*n.result_shape]}, inputs=n.inputs[:1]),
    "Gather": _gather,
    "Gelu": lambda n: gelu(n.get("approximate", "none")),
    "Gemm": _matmul,
    "GlobalAveragePool": _global_pool,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda n: Lowered("LeakyRelu", {"negative_slope": n.get("alpha", 0.01)}, "any"),
    "LogSoftmax": _softmax,
    "MatMul": _matmul,
    "MaxPool": _pool,
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"), _reduce),
    "Resize": _resize,
    "ScatterND": lambda n: (
        None if n.get("reduction", "none") != "none" else Lowered("ScatterNdUpdate", {})
    ),
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Transpose": _transpose,
}


def lower(proto: NodeProto, trace: Trace) -> Kernel:
    """One node as one operator. Without a rule it keeps its ONNX type and attributes."""
    body = _with_sequences(proto, trace)
    values = {*reads(proto), *proto.output}
    lowered = None
    if proto.domain == DOMAIN and isinstance(trace.model, ForeignModel):
        lowered = trace.model.lowered(proto.name, lambda name: trace[name].shape)
        if not values.isdisjoint(trace.dynamic):
            lowered = lowered._replace(layouts="plain", forms=())
    elif values.isdisjoint(trace.dynamic) and values.isdisjoint(trace.sequences):
        if proto.op_type in ELEMENTWISE:
            lowered = Lowered(ELEMENTWISE[proto.op_type], {}, "any")
        elif proto.op_type in _RULES and _has_constant_parameters(proto, trace):
            lowered = _RULES[proto.op_type](TracedNode(proto, trace))
    if lowered is None:
        attrs = {key: value for key, value in attributes(proto).items() if _is_plain(value)}
        direct = [name for name in proto.input if name and name not in trace.sequences]
        indirect = [name for name in outside_values(body) if name not in direct]
        inputs = [name for name in direct + indirect if name not in trace.sequences]
        lowered = Lowered(proto.op_type, attrs, inputs=inputs)
    return kernel_of(proto.name, lowered, body)


def _has_constant_parameters(proto: NodeProto, trace: Trace) -> bool:
    # The other operators with such inputs have a dynamic shape when these vary.
    parameters = proto.input[1:] if proto.op_type.startswith("Reduce") else []
    return all(map(trace.is_constant, filter(None, parameters)))


def _with_sequences(proto: NodeProto, trace: Trace) -> list[NodeProto]:
    """A device holds only tensors, so a list of them is made inside each operator that reads it."""
    lists = (name for name in reads(proto) if name in trace.sequences)
    makers = (trace.producer(name) for name in lists if not trace.is_constant(name))
    nodes = [node for maker in makers if maker for node in _with_sequences(maker, trace)]
    return list({node.name: node for node in (*nodes, proto)}.values())


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(
        isinstance(x, str) or (isinstance(x, int | float) and math.isfinite(x)) for x in items
    )
