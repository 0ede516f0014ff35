"""What the emulator's compiler is told about a node of another framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from onnx import NodeProto, helper

from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.replay.network import Node

DOMAIN = "opdiff.foreign"
Forms = tuple[tuple[str, str], ...]  # a layout and its axes: for the result, then for each input


class Operator(NamedTuple):
    """A node as an Ascend IR operator. The fields are those of `operators.Lowered`."""

    type: str
    attrs: Mapping[str, Any]
    layouts: Any = "plain"
    inputs: Sequence[str] | None = None
    forms: Forms = ()


class StandIn(NamedTuple):
    """With no `lower`, it is a true ONNX node that computes the same.

    Otherwise `role` only chooses the passes that apply, and `lower` makes its operator from the
    values' shapes.
    """

    role: str
    lower: Callable[[Callable[[str], Shape]], Operator] | None = None
    attrs: Mapping[str, Any] = MappingProxyType({})
    constants: Mapping[str, Array] = MappingProxyType({})  # if any, all inputs but the first

    def proto(self, node: Node) -> NodeProto:
        inputs = [node.inputs[0], *self.constants] if self.constants else node.inputs
        domain = DOMAIN if self.lower else None
        return helper.make_node(
            self.role, inputs, node.outputs, node.name, None, domain, **self.attrs
        )
