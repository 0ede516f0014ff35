"""Models that compute the same function, with one tensor moved out of float16's range.

Healthy models stay in range, and a device does not overflow at random. So a fault of range is
planted in the model, and the float32 reference holds the large or tiny values too.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, helper

from opdiff.core.dtypes import FLOAT16, Array
from opdiff.emulation.builder import Builder
from opdiff.emulation.fusion import rewired
from opdiff.emulation.kernel import Kernel
from opdiff.emulation.patterns import scalar
from opdiff.emulation.trace import Trace

_LARGEST_ROOT = 256  # of float16's range


class RescaledModel(NamedTuple):
    model: ModelProto
    node: str  # the one that will go wrong


def overflowing(trace: Trace, kernel: Kernel, excess: float) -> RescaledModel:
    """The result's peak becomes `excess` times the largest float16."""
    return _rescale(trace, kernel, excess * FLOAT16.largest / trace[kernel.outputs[0]].peak)


def vanishing(trace: Trace, kernel: Kernel, share: float) -> RescaledModel:
    """Results below `share` of their RMS round to zero."""
    return _rescale(trace, kernel, FLOAT16.smallest / 2 / (share * trace[kernel.outputs[0]].rms))


def subnormal(trace: Trace, kernel: Kernel, share: float) -> RescaledModel:
    """Results below `share` of their RMS become subnormal."""
    return _rescale(trace, kernel, FLOAT16.least_normal / (share * trace[kernel.outputs[0]].rms))


def overflowing_squares(trace: Trace, kernel: Kernel, excess: float) -> RescaledModel:
    """A LayerNorm's input grows until its peak is `excess` times too large to square."""
    x = kernel.inputs[0]
    factor = _held(excess * _LARGEST_ROOT / trace[x].peak, trace, x)
    epsilon = kernel.attrs["epsilon"] * float(factor) ** 2
    net = Builder("rescaled:")
    renamed = {x: net.add("Mul", f"{kernel.originals[0].name}_gain", x, factor)}
    for node in kernel.originals:
        for name in filter(None, node.input):
            if node.op_type == "Add" and scalar(name, trace) is not None:
                renamed[name] = net.value(f"{node.name}.epsilon", np.array(epsilon, factor.dtype))
        net.nodes.append(rewired(node, [renamed.get(v, v) for v in node.input], node.output))
    if (last := net.nodes[-1]).op_type == "LayerNormalization":
        kept = [each for each in last.attribute if each.name != "epsilon"]
        del last.attribute[:]
        last.attribute.extend([*kept, helper.make_attribute("epsilon", epsilon)])
    return RescaledModel(_spliced(trace, kernel, net), last.name)


def _rescale(trace: Trace, kernel: Kernel, wanted: float) -> RescaledModel:
    """Scale the kernel's weights or, failing that, its result; then divide the result again."""
    value, last = kernel.outputs[0], kernel.originals[-1]
    factor = _held(wanted, trace, value)
    weights = _proportional_weights(trace, kernel, float(factor))
    net = Builder("rescaled:")
    renamed = {k: net.value(f"{last.name}.{k}", v * factor) for k, v in weights.items()}
    result = renamed[value] = f"{value}.unscaled"
    for node in kernel.originals:
        inputs, outputs = ([renamed.get(v, v) for v in vs] for vs in (node.input, node.output))
        net.nodes.append(rewired(node, inputs, outputs))
    if not weights:
        result = net.add("Mul", f"{last.name}_gain", result, factor)
    culprit = net.nodes[-1].name
    net.add("Div", f"{last.name}_restore", result, factor)
    net.nodes[-1].output[0] = value
    return RescaledModel(_spliced(trace, kernel, net), culprit)


def _held(factor: float, trace: Trace, value: str) -> Array:
    """The nearest factor that float16 holds exactly, so that it brings no error of its own."""
    nearest = np.float16(np.clip(factor, FLOAT16.smallest, FLOAT16.largest))
    return np.array(nearest, trace[value].dtype)


def _proportional_weights(trace: Trace, kernel: Kernel, factor: float) -> Mapping[str, Array]:
    """The constants that the result is proportional to, if they can grow and stay in range."""
    operands = kernel.inputs[1:]
    if kernel.layouts not in ("convolution", "matrix") or not all(map(trace.is_constant, operands)):
        return {}
    if factor < 1 or any(trace[name].peak * factor > FLOAT16.largest for name in operands):
        return {}
    norms = [node for node in kernel.originals if node.op_type == "BatchNormalization"]
    names = [*norms[0].input[1:3], *operands[2:]] if norms else operands
    return {name: trace.array(name) for name in names}


def _spliced(trace: Trace, kernel: Kernel, net: Builder) -> ModelProto:
    """The model with `net` in the kernel's place."""
    replaced = {node.name for node in kernel.originals}
    nodes: list[NodeProto] = []
    for node in trace.model.nodes:
        if node.name == kernel.originals[-1].name:
            nodes += net.nodes
        elif node.name not in replaced:
            nodes.append(node)
    net.nodes = nodes
    return net.replacing(trace.model.proto)
