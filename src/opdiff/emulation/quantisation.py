"""Post-training int8 quantisation, in the form of AMCT's deployable models."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from opdiff.core.dtypes import FLOAT16, INT8, INT32, Array
from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.emulation.builder import Builder
from opdiff.emulation.fusion import fuse
from opdiff.emulation.kernel import Kernel
from opdiff.emulation.trace import Trace
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import attributes, reads

Range = tuple[float, float]
_DTYPES = {"AscendQuant": INT8, "AscendDequant": FLOAT16}


class Calibration(NamedTuple):
    ranges: Mapping[str, Range] = {}  # by value; the rest are those of the traced inputs
    skipped: Collection[str] = ()  # layers that stay in floats


class Int8Layer(NamedTuple):
    """A convolution or matrix product with constant weights."""

    plain: tuple[NodeProto, ...]  # with the BatchNorm that is folded into it
    quantised: tuple[NodeProto, ...]  # AscendQuant, the product and AscendDequant

    @property
    def name(self) -> str:
        return str(self.plain[0].name)

    @property
    def input(self) -> str:
        return str(self.plain[0].input[0])

    @property
    def output(self) -> str:
        return str(self.plain[-1].output[0])


class Quantised(NamedTuple):
    model: OnnxModel
    rules: Graph  # which of the plain model's nodes each of its nodes stands for
    layers: list[Int8Layer]


def quantisable(trace: Trace) -> list[tuple[Kernel, tuple[NodeProto, ...]]]:
    """Each layer's kernel, and those of its nodes that weights and a bias stand for."""
    found = []
    for kernel in fuse(trace, "basic"):
        if kernel.layouts not in ("convolution", "matrix") or kernel.attrs.get("transpose_x1"):
            continue
        x, weights = kernel.inputs[:2]
        is_plain = kernel.layouts == "convolution" or len(trace[weights].shape) == 2
        is_fixed = all(map(trace.is_constant, kernel.inputs[1:3]))
        if is_plain and is_fixed and trace[x].dtype == np.float32:
            head, *rest = kernel.originals
            found.append((kernel, (head, *(n for n in rest if n.op_type == "BatchNormalization"))))
    return found


def quantise(trace: Trace, calibration: Calibration | bool = True) -> Quantised:
    ranges, skipped = calibration if isinstance(calibration, Calibration) else Calibration()
    chosen = {x[-1].name: (k, x) for k, x in quantisable(trace) if x[0].name not in skipped}
    absorbed = {node.name for _, nodes in chosen.values() for node in nodes}
    net, layers = Builder("int8:"), []
    quantisers: dict[str, NodeProto] = {}  # layers that read one value share one
    for node in trace.model.nodes:
        if node.name in chosen:
            kernel, plain = chosen[node.name]
            if (x := kernel.inputs[0]) not in quantisers:
                span = ranges.get(x, (trace[x].low, trace[x].high))
                quantisers[x] = _add_quantiser(net, plain[0].name, x, span)
            _add_product(net, kernel, plain, quantisers[x], trace)
            layers.append(Int8Layer(plain, (quantisers[x], *net.nodes[-2:])))
        elif node.name not in absorbed:
            net.nodes.append(node)
    model = OnnxModel(net.replacing(trace.model.proto), trace.model.path)
    return Quantised(model, _rules(model, layers), layers)


def _add_quantiser(net: Builder, layer: str, x: str, span: Range) -> NodeProto:
    low, high = min(span[0], 0), max(span[1], 0)
    scale = float(np.float32(255 / (high - low))) if 1e-30 < high - low < np.inf else 1.0
    offset = float(np.clip(-128 - np.rint(low * scale), -128, 127))
    net.add("AscendQuant", f"{layer}.quant", x, scale=scale, offset=offset, dst_type="INT8")
    return net.nodes[-1]


def _add_product(
    net: Builder, kernel: Kernel, plain: tuple[NodeProto, ...], quantiser: NodeProto, trace: Trace
) -> None:
    head, scale = plain[0], attributes(quantiser)["scale"]
    weights, *bias = map(trace.array, kernel.inputs[1 : 2 if head.op_type == "MatMul" else 3])
    is_by_row = kernel.layouts == "convolution" or kernel.attrs.get("transpose_x2")
    others = tuple(range(1, weights.ndim)) if is_by_row else 0
    steps = np.abs(weights).max(others, keepdims=True).astype(np.float64) / 127  # by channel
    # A channel that training has switched off must still hold its bias in an int32.
    least = np.abs(bias[0]).reshape(steps.shape) * (scale / 2**23) if bias else 0
    steps = np.maximum(steps, np.maximum(least, 1e-12)).astype(np.float32)
    constants: list[Array] = [np.ascontiguousarray(np.rint(weights / steps), np.int8)]
    constants += [np.rint(each * scale / steps.ravel()).astype(np.int32) for each in bias]
    sums = net.add(head.op_type, head.name, quantiser.output[0], *constants)
    net.nodes[-1].attribute.extend(helper.make_attribute(*x) for x in attributes(head).items())
    packed = (steps.ravel() / scale).astype(np.float32).view(np.uint32).astype(np.uint64)
    net.add("AscendDequant", f"{head.name}.dequant", sums, packed)
    net.nodes[-1].output[0] = plain[-1].output[0]


def _rules(model: OnnxModel, layers: list[Int8Layer]) -> Graph:
    owners = {node.name: layer for layer in reversed(layers) for node in layer.quantised}
    ops = [Op(given.name, "Data", outputs=(TensorInfo(),)) for given in model.inputs]
    ports = {op.name: Port(op.name, 0) for op in ops}
    for node in model.nodes:
        if node.op_type == "Constant":
            continue
        inputs = tuple(ports[name] for name in reads(node) if name in ports)
        ports |= {name: Port(node.name, slot) for slot, name in enumerate(node.output)}
        outputs = tuple(TensorInfo(origin=ports[name]) for name in node.output)
        op = Op(node.name, node.op_type, len(ops), inputs, outputs, originals=(node.name,))
        if layer := owners.get(node.name):
            origin = Port(layer.plain[-1].name, 0) if node.op_type == "AscendDequant" else None
            op = op._replace(
                outputs=(TensorInfo(_DTYPES.get(node.op_type, INT32), origin=origin),),
                originals=tuple(each.name for each in layer.plain),
                is_multiop=True,
                attrs=attributes(node) if node.op_type == "AscendQuant" else {},
            )
        ops.append(op)
    return Graph(model.proto.graph.name, {op.name: op for op in ops})
