"""What the emulator's compiler is told about a node of another framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from onnx import NodeProto, helper

from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.emulation.kernel import Lowered
from opdiff.replay.program import Node

DOMAIN = "opdiff.foreign"
ShapeOf = Callable[[str], Shape]  # by a value's name


class StandIn(NamedTuple):
    """With no `lower`, it is a true ONNX node that computes the same.

    Otherwise `role` only chooses the passes that apply, and `lower` makes its operator from the
    values' shapes.
    """

    role: str
    lower: Callable[[ShapeOf], Lowered] | None = None
    attrs: Mapping[str, Any] = MappingProxyType({})
    constants: Mapping[str, Array] = MappingProxyType({})  # if any, all inputs but the first

    def proto(self, node: Node) -> NodeProto:
        inputs = [node.inputs[0], *self.constants] if self.constants else node.inputs
        domain = DOMAIN if self.lower else None
        return helper.make_node(
            self.role, inputs, node.outputs, node.name, None, domain, **self.attrs
        )
