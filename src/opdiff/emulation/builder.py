"""Writing a small ONNX graph by hand."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from opdiff.core.dtypes import Array
from opdiff.frameworks.onnx_nodes import reads

Shapes = Mapping[str, Sequence[int | str]]


class Builder:
    def __init__(self, scope: str = "") -> None:
        self.scope = scope  # keeps new values' names apart from those of an existing model
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []

    def add(self, kind: str, name: str, /, *inputs: str | Array, **attributes: Any) -> str:
        """Append a node and return its output. Inputs are value names, or arrays to store."""
        values = [self.value(f"{name}.{slot}", given) for slot, given in enumerate(inputs)]
        output = f"{self.scope}{name}.out"
        self.nodes.append(helper.make_node(kind, values, [output], name, **attributes))
        return output

    def value(self, name: str, given: str | Array) -> str:
        if isinstance(given, str):
            return given
        self.weights.append(numpy_helper.from_array(np.asarray(given), self.scope + name))
        return self.scope + name

    def model(self, name: str, inputs: Shapes, outputs: Shapes, opset: int = 13) -> ModelProto:
        """A new model, with float32 inputs and outputs."""
        graph = helper.make_graph(self.nodes, name, _floats(inputs), _floats(outputs), self.weights)
        return helper.make_model(
            graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]
        )

    def replacing(self, original: ModelProto) -> ModelProto:
        """`original` with these nodes in place of its own, and the weights that they read."""
        used = {value for node in self.nodes for value in reads(node)}
        used.update(info.name for info in original.graph.output)
        stored = {tensor.name: tensor for tensor in (*original.graph.initializer, *self.weights)}
        graph = helper.make_graph(
            self.nodes,
            original.graph.name,
            [info for info in original.graph.input if info.name not in stored],
            original.graph.output,
            [tensor for name, tensor in stored.items() if name in used],
            sparse_initializer=original.graph.sparse_initializer,
        )
        return ModelProto(
            ir_version=max(original.ir_version, 8),
            opset_import=original.opset_import,
            functions=original.functions,
            graph=graph,
        )


def _floats(shapes: Shapes) -> list[ValueInfoProto]:
    return [helper.make_tensor_value_info(k, TensorProto.FLOAT, v) for k, v in shapes.items()]
