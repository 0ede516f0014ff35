"""An ONNX model as a `Network`. This module imports onnx."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from onnx import NodeProto, defs, helper

from opdiff.core.dtypes import Array
from opdiff.core.graph import Port
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import attributes, defaults, reads
from opdiff.frameworks.onnx_sessions import Way
from opdiff.replay.program import Node
from opdiff.replay.runners.network import IsUsual
from opdiff.replay.runners.steering import steers


class OnnxNetwork:
    def __init__(self, model: OnnxModel) -> None:
        self.outline, self.outputs = model, model.outputs
        self.is_constant, self.constant = model.is_constant, model.constant
        self.nodes = {proto.name: self._node(proto) for proto in model.nodes}
        self._functions = {each.name for each in model.proto.functions}
        self.inputs = {each.name: Port(model.input_name(each.name), 0) for each in model.inputs}

    @cached_property
    def model(self) -> OnnxModel:
        """With all its weights, so that it can be edited and saved."""
        return self.outline.whole()

    def run(
        self, nodes: Sequence[Node], feeds: Mapping[str, Array], outputs: Sequence[str]
    ) -> Mapping[str, Array]:
        return self.outline.run(self.protos(nodes), feeds, outputs)

    def trial(
        self, node: Node, feeds: Mapping[str, Array], is_usual: IsUsual
    ) -> Mapping[str, Array]:
        """In another process, unless all that steers the kernel is as it was in the reference."""
        is_function = node.type in self._functions  # anything may steer what is inside
        is_safe = node is self.nodes.get(node.name) and all(
            is_usual(name, x, is_function or steers(node, name, x)) for name, x in feeds.items()
        )
        apart: Way = "second_reading" if node.name in self.outline.evaluated else "apart"
        return self.outline.run(self.protos([node]), feeds, way="here" if is_safe else apart)

    def second_reading(self, node: Node, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        """One node's outputs by `onnx.reference`. Raises OpdiffError."""
        return self.outline.run(self.protos([node]), feeds, way="second_reading")

    def has_newest_form(self, node: Node) -> bool:
        """Whether it has the attributes of the newest version, on which ONNX runs its tests."""
        if not defs.has(node.type, self.outline.opset):
            return False
        used, newest = defs.get_schema(node.type, self.outline.opset), defs.get_schema(node.type)
        return used.attributes.keys() == newest.attributes.keys()

    def protos(self, nodes: Sequence[Node]) -> list[NodeProto]:
        return [self._proto(node) for node in nodes]

    def _node(self, proto: NodeProto) -> Node:
        attrs = {} if proto.op_type == "Constant" else attributes(proto)
        if proto.op_type in ("Softmax", "LogSoftmax"):
            attrs.setdefault("axis", -1 if self.outline.opset >= 13 else 1)
        captured = tuple(value for value in reads(proto) if value not in proto.input)
        inputs, outputs = tuple(proto.input), tuple(proto.output)
        usual = defaults(proto.op_type, self.outline.opset)
        return Node(proto.name, proto.op_type, inputs, outputs, attrs, captured, usual)

    def _proto(self, node: Node) -> NodeProto:
        stated = self.outline.by_name.get(node.name)
        if stated and node is self.nodes[node.name]:
            return stated
        domain = stated.domain if stated and stated.op_type == node.type else None
        return helper.make_node(
            node.type, node.inputs, node.outputs, node.name, domain=domain, **node.attrs
        )
