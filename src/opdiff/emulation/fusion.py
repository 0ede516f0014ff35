"""Which nodes become one operator, and which become none."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np
from onnx import NodeProto

from opdiff.core.dtypes import Array
from opdiff.emulation import requantisation
from opdiff.emulation.kernel import Kernel, kernel_of
from opdiff.emulation.operators import TracedNode, gelu, layer_norm, lower
from opdiff.emulation.patterns import Pattern, PatternMatch, matches, scalar
from opdiff.emulation.trace import Trace
from opdiff.frameworks.onnx_nodes import attributes, reads

# "basic" leaves LayerNorm and GELU as the nodes that spell them out.
Fusion = Literal["all", "basic", "off"]
Rule = tuple[Pattern, Callable[[PatternMatch, Trace], Kernel | None]]

VIEW = "View"  # the type of a kernel that only gives its input another shape
_RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# For one node behind the product, and for two.
_UB_PASSES = {
    "convolution": ("TbeCommonRules0FusionPass", "TbeConvDoubleInFusionPass"),
    "matrix": ("TbeFullyconnectionElemwiseDequantFusionPass",),
}


def fuse(trace: Trace, fusion: Fusion) -> list[Kernel]:
    """The model as kernels, producers first."""
    rules = {"all": _BASIC + _SPELLED_OUT, "basic": _BASIC, "off": []}[fusion]
    readers: dict[str, set[str]] = {name: {""} for name in trace.model.outputs}
    for node in trace.nodes:
        for name in reads(node):
            readers.setdefault(name, set()).add(node.name)

    def fusions(last: NodeProto) -> Iterator[Kernel]:
        for pattern, build in rules:
            for match in matches(pattern, last.output[0], trace, PatternMatch({}, {})):
                inner = (node.output[0] for node in match.nodes.values() if node is not last)
                is_closed = all(readers[name] <= match.nodes.keys() for name in inner)
                if is_closed and (kernel := build(match, trace)):
                    yield kernel

    kernels = []
    taken: set[str] = set()
    for node in reversed(trace.nodes):
        if node.name not in taken and node.output[0] not in trace.sequences:
            kernels.append(next(fusions(node), None) or _view(node, trace) or lower(node, trace))
            taken.update(original.name for original in kernels[-1].originals)
    return kernels[::-1]


def fold_batch_norm(conv: NodeProto, norm: NodeProto, trace: Trace) -> tuple[Array, Array] | None:
    """The weights and bias of one convolution that does the work of both nodes."""
    names = [*norm.input[1:], *filter(None, conv.input[1:])]
    if not all(map(trace.is_constant, names)):
        return None
    gamma, beta, mean, variance, weights, *bias = map(trace.array, names)
    gain = gamma / np.sqrt(variance.astype(np.float64) + attributes(norm).get("epsilon", 1e-5))
    folded = weights * gain.astype(weights.dtype).reshape(-1, *[1] * (weights.ndim - 1))
    return folded, (((bias[0] if bias else 0) - mean) * gain + beta).astype(weights.dtype)


def rewired(node: NodeProto, inputs: Sequence[str], outputs: Sequence[str]) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:], copy.output[:] = inputs, outputs
    return copy


def _view(node: NodeProto, trace: Trace) -> Kernel | None:
    if not node.input or any(node.output[1:]) or node.output[0] in trace.dynamic:
        return None
    is_idle = (node.op_type == "Dropout" and not _trains(node, trace)) or (
        node.op_type == "Cast" and trace[node.input[0]].dtype == trace[node.output[0]].dtype
    )
    if node.op_type in _RESHAPES or is_idle:
        return Kernel(node.name, VIEW, (node,), (), (node.input[0],), {})
    return None


def _trains(dropout: NodeProto, trace: Trace) -> bool:
    return any(scalar(mode, trace) != 0 for mode in filter(None, dropout.input[2:]))


def _with_epilogue(match: PatternMatch, trace: Trace) -> Kernel | None:
    """A convolution or matrix product with what follows it."""
    head, *rest = match.nodes.values()
    kernel = lower(head, trace)
    if kernel.layouts == "plain":
        return None
    body, inputs, name = [head, *rest], [*kernel.inputs], head.name
    passes: tuple[str, ...] = ()
    while rest and rest[0].op_type == "BatchNormalization":
        passes = ("ConvBatchnormFusionPass",)
        norm = rest.pop(0)
        if (folded := fold_batch_norm(body[0], norm, trace)) is None:
            return None
        inputs[1:] = map(trace.add_constant, (f"{norm.name}:weights", f"{norm.name}:bias"), folded)
        body[:2] = [rewired(head, inputs, norm.output)]
    shape = trace[head.output[0]].shape
    if bias := match.values.get("bias"):
        if not trace.is_constant(bias) or trace[bias].shape != shape[-1:]:
            return None
        inputs.append(bias)
        rest.pop(0)
        passes = ("MatMulBiasAddFusionPass",) if kernel.layouts == "matrix" else ()
    if residual := match.values.get("residual"):
        if trace[residual].shape != shape or len(inputs) < 3 or residual == body[0].output[0]:
            return None
        inputs.append(residual)
    # ATC joins the names of what it fuses in the buffer, but not of what it folds away.
    return kernel._replace(
        name=name + "".join(node.name for node in rest),
        originals=tuple(match.nodes.values()),
        body=tuple(body),
        inputs=tuple(inputs),
        passes=passes,
        ub_pass=_UB_PASSES[kernel.layouts][len(rest) - 1] if rest else "",
    )


def _layer_norm(match: PatternMatch, trace: Trace) -> Kernel | None:
    nodes = list(match.nodes.values())
    x, gamma, beta = inputs = [match.values[name] for name in ("x", "gamma", "beta")]
    shape, epsilon = trace[x].shape, scalar(match.values["epsilon"], trace)
    if epsilon is None or not trace[gamma].shape == trace[beta].shape == shape[-1:]:
        return None
    for mean in (TracedNode(node, trace) for node in nodes if node.op_type == "ReduceMean"):
        if not all(map(trace.is_constant, mean.inputs[1:])) or not mean.get("keepdims", 1):
            return None
        if mean.get("axes", slot=1) not in ([-1], [len(shape) - 1]):
            return None
    lowered = layer_norm(len(shape) - 1, epsilon, inputs)
    kernel = kernel_of(f"{nodes[-1].name}_LayerNorm", lowered, nodes)
    return kernel._replace(passes=("LayerNormONNXFusionPass",))


def _gelu(match: PatternMatch, trace: Trace) -> Kernel:
    nodes = list(match.nodes.values())
    kernel = kernel_of(f"{nodes[-1].name}_Gelu", gelu("none", [match.values["x"]]), nodes)
    return kernel._replace(passes=("GeluONNXFusionPass",))


_CONV: Pattern = ("Conv",)
_CONV_BN: Pattern = ("BatchNormalization", _CONV)
_CONV_BN_SCALE: Pattern = ("BatchNormalization", _CONV_BN)  # Caffe's Scale stands in as one
_BIASED: Pattern = ("Add", ("MatMul",), "bias")
_CONV_BIASED: Pattern = ("Add", ("Conv2D",), "bias")  # TensorFlow's, with its channels last
_HEADS = (_CONV_BN_SCALE, _CONV_BN, _BIASED, _CONV_BIASED)
_SUMS: list[Pattern] = [("Add", core, "residual") for core in (_CONV_BN_SCALE, _CONV_BN, _CONV)]
_RECTIFIED: list[Pattern] = [("Relu", x) for x in (*_SUMS, *_HEADS, _CONV, ("Gemm",))]
_BASIC: list[Rule] = [
    *((pattern, _with_epilogue) for pattern in (*_RECTIFIED, *_SUMS, *_HEADS)),
    *requantisation.RULES,
]

_CENTRED: Pattern = ("Sub", "x", ("ReduceMean", "x"))
_DEVIATION: Pattern = ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2.0)), "epsilon"))
_GATES: list[Pattern] = [
    ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0),
    ("Add", ("Erf", ("Mul", "x", math.sqrt(0.5))), 1.0),
]
_SPELLED_OUT: list[Rule] = [
    (("Add", ("Mul", ("Div", _CENTRED, _DEVIATION), "gamma"), "beta"), _layer_norm),
    *((("Mul", ("Mul", "x", gate), 0.5), _gelu) for gate in _GATES),
    *((("Mul", ("Mul", "x", 0.5), gate), _gelu) for gate in _GATES),
    *((("Mul", ("Mul", gate, 0.5), "x"), _gelu) for gate in _GATES),
]
