"""An ONNX model as a `Network`. This module imports onnx."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from onnx import NodeProto, defs, helper

from opdiff.core.dtypes import Array
from opdiff.core.graph import Port
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import attributes, reads
from opdiff.replay.program import Node


class OnnxNetwork:
    def __init__(self, model: OnnxModel) -> None:
        self._runner, self.outputs = model, model.outputs
        self.is_constant, self.constant = model.is_constant, model.constant
        self.nodes = {proto.name: self._node(proto) for proto in model.nodes}
        self.inputs = {each.name: Port(model.input_name(each.name), 0) for each in model.inputs}

    @cached_property
    def model(self) -> OnnxModel:
        """With all its weights, so that it can be edited and saved."""
        return self._runner.whole()

    def run(
        self, nodes: Sequence[Node], feeds: Mapping[str, Array], outputs: Sequence[str]
    ) -> Mapping[str, Array]:
        return self._runner.run(self.protos(nodes), feeds, outputs)

    def protos(self, nodes: Sequence[Node]) -> list[NodeProto]:
        return [self._proto(node) for node in nodes]

    def _node(self, proto: NodeProto) -> Node:
        attrs = {} if proto.op_type == "Constant" else attributes(proto)
        if proto.op_type in ("Softmax", "LogSoftmax"):
            attrs.setdefault("axis", -1 if self._runner.opset >= 13 else 1)
        captured = tuple(value for value in reads(proto) if value not in proto.input)
        inputs, outputs = tuple(proto.input), tuple(proto.output)
        defaults = _defaults(proto.op_type, self._runner.opset)
        return Node(proto.name, proto.op_type, inputs, outputs, attrs, captured, defaults)

    def _proto(self, node: Node) -> NodeProto:
        stated = self._runner.by_name.get(node.name)
        if stated and node is self.nodes[node.name]:
            return stated
        domain = stated.domain if stated and stated.op_type == node.type else None
        return helper.make_node(
            node.type, node.inputs, node.outputs, node.name, domain=domain, **node.attrs
        )


@cache
def _defaults(kind: str, opset: int) -> dict[str, Any]:
    if not defs.has(kind, opset):
        return {}
    known = (x.default_value for x in defs.get_schema(kind, opset).attributes.values())
    return attributes(NodeProto(attribute=[x for x in known if x.type]))
