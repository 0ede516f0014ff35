"""A model with one sample: the values that it holds, and what is the same for every sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from onnx import GraphProto, ModelProto, NodeProto, helper, shape_inference

from opdiff.core.dtypes import Array
from opdiff.core.optypes import Trait, traits
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import reads

_SHAPE_OPERAND = 64  # elements. Shape inference reads no larger constant


class Specimen:
    def __init__(self, model: OnnxModel, known: Callable[[str], Array | None]) -> None:
        """`known` gives the model's inputs, and any other value that need not be computed."""
        self.model, self._known = model, known
        self._values: dict[str, Array] = {}

    def value(self, name: str) -> Array:
        """What the reference holds for this sample."""
        if not self._has(name):
            pending, needed = [name], set[str]()
            while pending:
                if (port := self.model.producers.get(pending.pop())) and port.op not in needed:
                    needed.add(port.op)
                    pending += [x for x in reads(self.model.by_name[port.op]) if not self._has(x)]
            nodes = [node for node in self.model.nodes if node.name in needed]
            self._values |= self.model.run(nodes, self._values, [name])
        return self._values[name]

    def extents(self, name: str) -> Sequence[int | None]:
        """A value's shape, with None for each axis that may be dynamic."""
        shape = self.value(name).shape
        if name in self.fixed:
            return shape
        inferred = self._inferred.get(name, ())
        if len(inferred) != len(shape):
            return [None] * len(shape)
        return [ours if ours == x else None for ours, x in zip(shape, inferred, strict=True)]

    @cached_property
    def fixed(self) -> set[str]:
        """The values that no input can change: constants, fixed shapes, and what those make."""
        model = self.model
        found = set(filter(model.is_constant, model.consumers))
        for node in model.nodes:
            if self._measures_fixed(node) or (
                found.issuperset(reads(node)) and not traits(node.op_type) & Trait.RANDOM
            ):
                found.update(node.output)
        return found

    def _measures_fixed(self, node: NodeProto) -> bool:
        return node.op_type in ("Shape", "Size") and all(self._inferred.get(node.input[0], [0]))

    def _has(self, name: str) -> bool:
        if name not in self._values:
            found = self.model.constant(name)
            if found is not None or (found := self._known(name)) is not None:
                self._values[name] = found
        return name in self._values

    @cached_property
    def _inferred(self) -> dict[str, list[int]]:
        """From the inputs alone: a file's other shapes are often those of one traced sample."""
        proto, names = self.model.proto, {each.name for each in self.model.inputs}
        graph = GraphProto(
            node=self.model.nodes, input=[x for x in proto.graph.input if x.name in names]
        )
        for each in proto.graph.initializer:
            if math.prod(each.dims) <= _SHAPE_OPERAND:
                graph.initializer.append(each)
            else:
                info = helper.make_tensor_value_info(each.name, each.data_type, each.dims)
                graph.input.append(info)
        bare = ModelProto(
            ir_version=max(proto.ir_version, 4),
            opset_import=proto.opset_import,
            functions=proto.functions,
            graph=graph,
        )
        graph = shape_inference.infer_shapes(bare, data_prop=True).graph
        return {
            info.name: [max(each.dim_value, 0) for each in info.type.tensor_type.shape.dim]
            for info in (*graph.input, *graph.value_info)
            if info.type.tensor_type.HasField("shape")
        }
