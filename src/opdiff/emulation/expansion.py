"""ONNX nodes that ATC's parser replaces with a small graph, and the names of its operators."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from opdiff.emulation.foreign import ForeignModel
from opdiff.emulation.kernel import Kernel
from opdiff.emulation.operators import TracedNode, lower
from opdiff.emulation.trace import Trace

_EXPANDED = frozenset(
    {"ArgMax", "Clip", "Gather", "Gemm", "LayerNormalization", "RandomNormalLike", "Resize"}
    | {"ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"}
    | {"Split", "TopK", "Transpose"}
)


def is_expanded(node: NodeProto, trace: Trace) -> bool:
    if isinstance(trace.model, ForeignModel):
        return False
    if node.op_type in ("Conv", "ConvTranspose"):
        return len(trace[node.input[0]].shape) == 3
    return node.op_type in _EXPANDED


def expand(kernels: Iterable[Kernel], trace: Trace, suffix: str = "") -> Iterator[Kernel]:
    """The kernels in their pieces, under their compiled names. Every node gains `suffix`."""
    counter = itertools.count(1)
    for kernel in kernels:
        for piece in _pieces(kernel, trace):
            spellings = {
                node.name: f"PartitionedCall_{node.name}_{piece.type}_{next(counter)}{suffix}"
                if is_expanded(node, trace)
                else node.name + suffix
                for node in piece.originals
                if node.name in kernel.name
            }
            yield piece._replace(name=_respelled(kernel.name, spellings))


def _respelled(name: str, spellings: dict[str, str]) -> str:
    """A fused operator's name begins with those of some of its nodes."""
    first = max(filter(name.startswith, spellings), key=len, default="")
    if not first:
        return name
    others = {old: new for old, new in spellings.items() if old != first}
    return spellings[first] + _respelled(name[len(first) :], others)


class _Pieces:
    """Nodes that compute one node's result together."""

    def __init__(self, node: TracedNode) -> None:
        self.whole, self.trace = node.proto, node.trace
        self.result = node.proto.output[0]
        self.nodes: list[NodeProto] = []

    def add(self, kind: str, *inputs: str, like: str = "", **attrs: Any) -> str:
        """The new value has the shape of `like`, or else of the whole's result."""
        value = f"{self.whole.name}:piece{len(self.nodes)}"
        self.trace.add_inner(value, like or self.result, self.whole)
        self.nodes.append(helper.make_node(kind, inputs, [value], value, **attrs))
        return value

    def number(self, role: str, value: float) -> str:
        array = np.array(value, self.trace[self.result].dtype)
        return self.trace.add_constant(f"{self.whole.name}:{role}", array)


def _gemm(node: TracedNode, pieces: _Pieces) -> None:
    flags = {key: node.get(key, 0) for key in ("transA", "transB")}
    product = pieces.add("Gemm", *node.inputs[:2], **flags)
    scaled = pieces.add("Mul", product, pieces.number("alpha", node.get("alpha", 1)))
    for addend in node.inputs[2:]:
        beta = pieces.number("beta", node.get("beta", 1))
        if node.trace.is_constant(addend):
            array = np.asarray(node.trace.array(addend) * node.trace.array(beta))
            pieces.add("Add", scaled, node.trace.add_constant(f"{node.proto.name}:addend", array))
        else:
            pieces.add("Add", scaled, pieces.add("Mul", addend, beta, like=addend))


def _norm(node: TracedNode, pieces: _Pieces) -> None:
    x, keeps = node.inputs[0], node.get("keepdims", 1)
    axes = node.get("axes", slot=1) or list(range(node.rank))
    listed = node.trace.add_constant(f"{node.proto.name}:axes", np.array(axes, np.int64))
    squares = pieces.add("Mul", x, x, like=x)
    if node.trace.model.opset < 13:
        pieces.add("Sqrt", pieces.add("ReduceSum", squares, axes=axes, keepdims=keeps))
    else:
        pieces.add("Sqrt", pieces.add("ReduceSum", squares, listed, keepdims=keeps))


def _random(node: TracedNode, pieces: _Pieces) -> None:
    settings = {key: value for key, value in node.attrs.items() if key in ("dtype", "seed")}
    standard = pieces.add("RandomNormalLike", *node.inputs, **settings)
    scaled = pieces.add("Mul", standard, pieces.number("scale", node.get("scale", 1)))
    pieces.add("Add", scaled, pieces.number("mean", node.get("mean", 0)))


# By the kernel's type. A Gemm keeps that type only where one matrix product cannot compute it.
_SPLITS: dict[str, Callable[[TracedNode, _Pieces], None]] = {
    "Gemm": _gemm,
    "RandomNormalLike": _random,
    "ReduceL2": _norm,
}


def _pieces(kernel: Kernel, trace: Trace) -> list[Kernel]:
    if kernel.type not in _SPLITS or not is_expanded(kernel.body[0], trace):
        return [kernel]
    node = TracedNode(kernel.body[0], trace)
    has_open_axes = kernel.type == "ReduceL2" and (
        node.get("noop_with_empty_axes") or not all(map(trace.is_constant, node.inputs[1:]))
    )
    if has_open_axes or not trace.dynamic.isdisjoint(node.inputs):
        return [kernel]
    pieces = _Pieces(node)
    _SPLITS[kernel.type](node, pieces)
    pieces.nodes[-1].output[0] = pieces.result
    return [lower(each, trace)._replace(originals=kernel.originals) for each in pieces.nodes]
