"""Writing the nodes that take another's place, in the model's own opset."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, defs, helper

from opdiff.core.dtypes import Array
from opdiff.frameworks.onnx_nodes import attributes, defaults, reads
from opdiff.remedies.equivalents.specimen import Specimen

Operand = str | float | Sequence[int] | Array  # a value's name, or a constant


class Inapplicable(Exception):
    """This means has no graph for this node."""


def require(condition: object) -> None:
    if not condition:
        raise Inapplicable


class Sketch:
    """A means adds nodes here, and returns the value that stands for the node's result."""

    def __init__(self, specimen: Specimen, node: NodeProto) -> None:
        self.specimen, self.node, self.opset = specimen, node, specimen.model.opset
        self.attrs = defaults(node.op_type, self.opset) | attributes(node)
        self.x: str = node.input[0]
        self.replaced = [node]
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.pinned: set[int] = set()  # the axes of `x` whose length the graph relies on
        self._numbers = itertools.count()

    @property
    def input(self) -> Array:
        return self.specimen.value(self.x)

    @property
    def result(self) -> Array:
        return self.specimen.value(self.node.output[0])

    def operand(self, slot: int) -> str:
        """The name of an optional input, or nothing."""
        return str(self.node.input[slot]) if slot < len(self.node.input) else ""

    def setting(self, name: str, slot: int) -> Any:
        """What is an attribute in some opsets, and a constant input in others. None if absent."""
        if not (given := self.operand(slot)):
            return self.attrs.get(name)
        require(given in self.specimen.fixed)
        return self.specimen.value(given).tolist()

    def run(self, x: Array) -> Array:
        """What the reference makes of another `x`."""
        feeds = {name: self.specimen.value(name) for name in reads(self.node)} | {self.x: x}
        return self.specimen.model.run([self.node], feeds)[self.node.output[0]]

    def pin(self, axes: Iterable[int]) -> None:
        """Rely on the length of these axes of `x`, which must not be dynamic."""
        self.pinned.update(axes)
        require(all(self.specimen.extents(self.x)[axis] for axis in self.pinned))

    def add(self, kind: str, /, *inputs: Operand, **settings: Any) -> str:
        """Append a node, and return its output. A setting is an input where the opset says so."""
        require(defs.has(kind, self.opset))
        schema, names = defs.get_schema(kind, self.opset), list(map(self.named, inputs))
        slots = [each.name for each in schema.inputs]
        for key in [key for key in settings if key not in schema.attributes]:
            require(key in slots)
            names += [""] * (slots.index(key) + 1 - len(names))
            names[slots.index(key)] = self.named(settings.pop(key))
        name = self.fresh(kind)
        node = helper.make_node(kind, names, [made := f"{name}_out"], name, **settings)
        specimen, given = self.specimen, reads(node)
        if all(x in self.constants or x in specimen.fixed for x in given):
            # Some compilers refuse a node that reads only constants.
            feeds = {x: specimen.value(x) for x in given if x not in self.constants}
            self.constants |= specimen.model.run([node], feeds | self.constants)
        else:
            self.nodes.append(node)
        return made

    def again(self, x: str, **changes: Any) -> str:
        """The node itself, on `x`. An attribute that is changed to None is left out."""
        attrs = {k: v for k, v in (attributes(self.node) | changes).items() if v is not None}
        return self.add(self.node.op_type, x, *self.node.input[1:], **attrs)

    def named(self, operand: Operand) -> str:
        """A number takes the dtype of `x`, and a list is of indices."""
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.int64 if np.ndim(operand) else self.input.dtype)
        self.constants[name := self.fresh("constant")] = operand
        return name

    def fresh(self, stem: str) -> str:
        """A name that the model does not have, though it was mended before."""
        model = self.specimen.model
        while True:
            name = f"{self.node.name}_fix{next(self._numbers)}_{stem}"
            values = (name, f"{name}_out")
            is_taken = any(x in model.producers or model.is_constant(x) for x in values)
            if not (is_taken or name in model.by_name):
                return name

    def give(self, value: str, output: str) -> None:
        """Let `value`, which was made here, be the model's value `output`."""
        if not any(value in node.output for node in self.nodes):
            value = self.add("Identity", value)
            require(value not in self.constants)
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [output if name == value else name for name in names]

    def last(self, axis: int) -> tuple[list[int], list[int]]:
        """The order of axes that puts this one last, and the order that undoes it."""
        order = [*np.delete(np.arange(self.input.ndim), axis).tolist(), axis % self.input.ndim]
        return order, np.argsort(order).tolist()

    def transposed(self, x: str, order: list[int]) -> str:
        return x if order == sorted(order) else self.add("Transpose", x, perm=order)
