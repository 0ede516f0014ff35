"""Copies of an ONNX model that show more of it, or hold less of it. This module imports onnx."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from opdiff.core.dtypes import Array
from opdiff.frameworks.model_files import parts_of
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import outside_values, reads

_INLINE_BYTES = 1 << 30  # of weights; one file cannot hold twice that


class Cut(NamedTuple):
    """Some nodes of a model, which together make one value."""

    nodes: tuple[str, ...]  # in the model's order
    target: str


class Cutter:
    def __init__(self, model: OnnxModel, value: Callable[[str], Array | None]) -> None:
        """`value` gives each tensor as the reference has it, and None for any other value."""
        self.model, self._value = model, value
        self._order = {node.name: place for place, node in enumerate(model.nodes)}
        # A compiler folds what follows from constants and shapes, so a cut must too.
        self._varying = {each.name for each in model.inputs}
        self._of_inputs = set(self._varying)
        for node in model.nodes:
            if not self._of_inputs.isdisjoint(reads(node)):
                self._of_inputs.update(filter(None, node.output))
            if not self._varying.isdisjoint(reads(node)) and node.op_type not in ("Shape", "Size"):
                self._varying.update(filter(None, node.output))

    def cone(self, target: str, among: Collection[str] | None = None) -> Cut:
        """The nodes that compute `target` from data, as far back as they are `among` these."""

        def is_inside(value: str, node: str) -> bool:
            return value in self._varying and (among is None or node in among)

        return Cut(tuple(node.name for node in self._behind([target], is_inside)), target)

    def piece(self, cut: Cut) -> tuple[GraphProto, dict[str, Array]] | None:
        """The cut as a graph, and its inputs from the reference. None if one is no tensor."""
        nodes = [self.model.by_name[name] for name in cut.nodes]
        nodes[:0] = self._behind(outside_values(nodes), lambda x, _: x not in self._of_inputs)
        values = {x: self._value(x) for x in (*outside_values(nodes), cut.target)}
        arrays = {name: array for name, array in values.items() if array is not None}
        if len(arrays) < len(values):
            return None
        result = described(cut.target, arrays.pop(cut.target))
        feeds = {name: array for name, array in arrays.items() if name in self._varying}
        stored = [
            numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds
        ]
        inputs = [described(name, array) for name, array in feeds.items()]
        return helper.make_graph(nodes, "cut", inputs, [result], stored), feeds

    def side_by_side(self, graphs: Mapping[str, GraphProto]) -> ModelProto:
        """One model of graphs that share nothing. Each key is a prefix for its graph's names."""
        joined = GraphProto(name="cut")
        for prefix, graph in graphs.items():
            joined.MergeFrom(onnx.compose.add_prefix_graph(graph, prefix))
        return self.model.around(joined)

    def _behind(
        self, values: Iterable[str], is_inside: Callable[[str, str], bool]
    ) -> list[NodeProto]:
        found, pending = dict[str, NodeProto](), list(values)
        while pending:
            maker = self.model.producers.get(value := pending.pop())
            if maker and maker.op not in found and is_inside(value, maker.op):
                found[maker.op] = self.model.by_name[maker.op]
                pending += reads(found[maker.op])
        return [found[name] for name in sorted(found, key=self._order.__getitem__)]


def save_exposed(model: OnnxModel, outputs: Iterable[onnx.ValueInfoProto], path: Path) -> None:
    """The whole model with further outputs. Protobuf merges what is appended to a message."""
    if parts_of("onnx", Path(model.path), None)[1:]:  # its weights are in other files
        save_model(OnnxModel.load(model.path).proto, path)
    else:
        shutil.copyfile(model.path, path)
    with path.open("ab") as file:
        file.write(ModelProto(graph=GraphProto(output=outputs)).SerializeToString())


def described(name: str, array: Array) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, kind, array.shape)


def save_model(proto: ModelProto, path: Path) -> None:
    is_large = sum(len(each.raw_data) for each in proto.graph.initializer) > _INLINE_BYTES
    onnx.save_model(proto, path, save_as_external_data=is_large, location=f"{path.stem}.data")
