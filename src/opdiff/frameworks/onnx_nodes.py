"""What ONNX nodes state, and what they read. This module imports onnx."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from onnx import GraphProto, NodeProto, defs, helper


def attributes(node: NodeProto) -> dict[str, Any]:
    """A node's attributes as Python values, with text decoded."""
    values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in values.items()}


@cache
def defaults(kind: str, opset: int) -> dict[str, Any]:
    """What an operator's attributes are where a node does not state them. Do not change it."""
    if not defs.has(kind, opset):
        return {}
    known = (x.default_value for x in defs.get_schema(kind, opset).attributes.values())
    return attributes(NodeProto(attribute=[x for x in known if x.type]))


def reads(node: NodeProto) -> list[str]:
    """The values a node reads, once each: its inputs, then those its If or Loop bodies capture."""
    values = list(filter(None, node.input))
    for body in bodies(node):
        own = {info.name for info in body.input} | {tensor.name for tensor in body.initializer}
        own.update(value for inner in body.node for value in inner.output)
        used = (*outside_values(body.node), *(info.name for info in body.output))
        values += [value for value in used if value not in own]
    return list(dict.fromkeys(values))


def outside_values(nodes: Sequence[NodeProto]) -> list[str]:
    """What `nodes` read and do not produce, in order of first use."""
    made = {value for node in nodes for value in node.output}
    return list(dict.fromkeys(v for node in nodes for v in reads(node) if v not in made))


def bodies(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]
