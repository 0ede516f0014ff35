"""An ONNX model whose nodes can be named, cut out and run one at a time.

This module imports onnx, so import it only where a model is given.
"""

from __future__ import annotations

import graphlib
import heapq
import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from opdiff.core import limits
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, check_size
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.frameworks import onnx_amct
from opdiff.frameworks.inputs import Input
from opdiff.frameworks.onnx_file import Place, read_outline
from opdiff.frameworks.onnx_nodes import attributes, bodies, outside_values, reads
from opdiff.frameworks.onnx_sessions import Way, session_for
from opdiff.frameworks.onnx_weights import array_at, array_of, load_external


class OnnxModel:
    """Takes over `proto`: its nodes are given unique names. `places` has the weights it lacks."""

    def __init__(
        self, proto: ModelProto, path: str = "model", places: Mapping[str, Place] | None = None
    ) -> None:
        self.proto, self.path, self._places = proto, path, places or {}
        graph = proto.graph
        name_nodes(graph.node)
        self.by_name = {node.name: node for node in graph.node}
        self.producers = {
            value: Port(node.name, slot)
            for node in graph.node
            for slot, value in enumerate(node.output)
            if value
        }
        self._stored: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        self._stored |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self._stored |= {n.output[0]: n for n in graph.node if n.op_type == "Constant"}
        # Old exporters list their weights as inputs too.
        self.inputs = [self._input(info) for info in graph.input if info.name not in self._stored]
        self.outputs = [info.name for info in graph.output]
        self.nodes = self._in_order(list(graph.node))
        self._constants: dict[str, Array] = {}
        self._sessions: dict[tuple[bytes, Way], Any] = {}
        self.evaluated: dict[str, None] = {}  # the nodes that onnxruntime left to `onnx.reference`
        self.reuse_memory = False  # through one arena for the whole process

    @staticmethod
    def load(path: PathLike, is_outline: bool = False) -> OnnxModel:
        """An outline runs as well, in little memory, but its `proto` lacks the large weights."""
        path, places = Path(path), dict[str, Place]()
        try:
            check_size(path, limits.GRAPH_BYTES)
            if is_outline:
                proto, places = read_outline(path)
            else:
                proto = ModelProto.FromString(path.read_bytes())
        except OSError as error:
            raise OpdiffError(
                Message("core.unreadable", path=path, cause=error.strerror)
            ) from error
        except DecodeError:
            proto = ModelProto()
        if not proto.graph.node or not proto.opset_import:
            raise OpdiffError(Message("frameworks.not_onnx", path=path))
        places |= load_external(proto, path, is_outline)
        return OnnxModel(proto, str(path), places)

    def whole(self) -> OnnxModel:
        return OnnxModel.load(self.path) if self._places else self

    @cached_property
    def opset(self) -> int:
        """The version of the standard operator set."""
        standard = (o.version for o in self.proto.opset_import if o.domain in ("", "ai.onnx"))
        return max(standard, default=1)

    @cached_property
    def consumers(self) -> Mapping[str, list[NodeProto]]:
        """For each value that is read, the nodes that read it, in order."""
        found: dict[str, list[NodeProto]] = {}
        for node in self.nodes:
            for value in reads(node):
                found.setdefault(value, []).append(node)
        return found

    def input_name(self, value: str) -> str:
        """Nodes and values are named apart in ONNX, so an input may share a node's name."""
        return f"{value}_input" if value in self.by_name else value

    def is_constant(self, value: str) -> bool:
        return value in self._stored

    def constant(self, value: str) -> Array | None:
        """The array of an initializer or a Constant node. It is shared: do not change it."""
        if value in self._stored and value not in self._constants:
            try:
                if value in self._places:
                    return array_at(self._stored[value], self._places[value])
                self._constants[value] = array_of(self._stored[value])
            except (ValueError, TypeError, LookupError) as error:
                raise OpdiffError(
                    Message("frameworks.damaged_constant", path=self.path, name=value, error=error)
                ) from error
        return self._constants.get(value)

    def submodel(
        self,
        nodes: Sequence[NodeProto],
        feeds: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
    ) -> ModelProto:
        """A model of `nodes` alone, which holds the constants they read.

        Its inputs are typed after `feeds`. Its outputs default to the last node's.
        """
        values = self._gather(nodes, feeds)
        wanted = list(outputs or filter(None, nodes[-1].output))
        results = self.run(nodes, feeds, wanted)
        graph = helper.make_graph(
            nodes,
            "submodel",
            [_describe(name, values[name], shaped=True) for name in values if name in feeds],
            [_describe(name, results[name], shaped=True) for name in wanted],
            [numpy_helper.from_array(values[name], name) for name in values if name not in feeds],
        )
        return self.around(graph)

    def run(
        self,
        nodes: Sequence[NodeProto],
        feeds: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        way: Way = "here",
    ) -> dict[str, Array]:
        """Run `nodes` as written, by value name. By default every output is returned.

        `nodes` are in order, and may be edited copies or new nodes. What `feeds` lacks is taken
        from the constants. Weights are passed as inputs, so that they are never copied and all
        nodes of one kind share a session.
        """
        values = self._gather(nodes, feeds)
        if outputs is None:
            outputs = [value for node in nodes for value in node.output if value]
        standard = partial(self._run_standard, way)
        if not any(node.name in self._amct for node in nodes):
            return standard(nodes, values, outputs)
        for node in nodes:
            if node.name in self._amct:
                attrs = {**attributes(node), **self._amct[node.name]}
                values[node.output[0]] = onnx_amct.run(node, attrs, values, standard)
            else:
                values |= self.run([node], values, way=way)
        return {name: values[name] for name in outputs}

    @cached_property
    def _amct(self) -> Mapping[str, Mapping[str, Any]]:
        return onnx_amct.survey(self.nodes)

    def _run_standard(
        self,
        way: Way,
        nodes: Sequence[NodeProto],
        values: Mapping[str, Array],
        outputs: Sequence[str],
    ) -> dict[str, Array]:
        graph = GraphProto(name="nodes", node=nodes)
        alias = _anonymise(graph.node, values)
        graph.input.extend(_describe(alias[name], array) for name, array in values.items())
        graph.output.extend(onnx.ValueInfoProto(name=alias[name]) for name in outputs)
        try:
            session = self._session(graph, way)
            results = session.run(None, {alias[k]: v for k, v in values.items()})
        except MemoryError:
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            named = ", ".join(f"{node.name} ({node.op_type})" for node in nodes[:3])
            raise OpdiffError(
                Message(
                    "frameworks.onnxruntime_fails",
                    path=self.path,
                    nodes=named,
                    error=str(error).strip(),
                )
            ) from error
        if session.is_evaluated:
            self.evaluated |= dict.fromkeys(node.name for node in nodes)
        return dict(zip(outputs, results, strict=True))

    def _session(self, graph: GraphProto, way: Way) -> Any:
        key = graph.SerializeToString(), way
        if key not in self._sessions:
            self._sessions[key] = session_for(self.around(graph), way, self.reuse_memory)
        return self._sessions[key]

    def around(self, graph: GraphProto) -> ModelProto:
        # Before version 4 an initializer had to be an input. Versions past 10 add only dtypes,
        # and onnx writes them before onnxruntime accepts them.
        return ModelProto(
            ir_version=min(max(self.proto.ir_version, 4), 10),
            opset_import=self.proto.opset_import,
            functions=self.proto.functions,
            graph=graph,
        )

    def _gather(self, nodes: Sequence[NodeProto], feeds: Mapping[str, Array]) -> dict[str, Array]:
        values = {}
        for name in outside_values(nodes):
            if (value := feeds[name] if name in feeds else self.constant(name)) is None:
                raise OpdiffError(Message("frameworks.no_value_given", path=self.path, name=name))
            values[name] = np.asarray(value) if isinstance(value, np.generic) else value
        return values

    def _input(self, info: onnx.ValueInfoProto) -> Input:
        tensor = info.type.tensor_type
        if tensor.elem_type not in helper.get_all_tensor_dtypes():
            raise OpdiffError(
                Message("frameworks.onnx_input_not_tensor", path=self.path, name=info.name)
            )
        dims = tuple(
            d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in tensor.shape.dim
        )
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return Input(info.name, dtype, dims if tensor.HasField("shape") else None)

    def _in_order(self, nodes: list[NodeProto]) -> list[NodeProto]:
        """Producers first, otherwise in file order."""
        place = {node.name: index for index, node in enumerate(nodes)}
        known = {*self.producers, *self._stored, *(given.name for given in self.inputs)}
        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        needed = list(self.outputs)
        for index, node in enumerate(nodes):
            values = reads(node)
            needed += values
            sorter.add(index, *(place[self.producers[v].op] for v in values if v in self.producers))
        if missing := [value for value in needed if value not in known]:
            raise OpdiffError(Message("frameworks.no_producer", path=self.path, name=missing[0]))
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            name = nodes[error.args[1][0]].name
            raise OpdiffError(Message("frameworks.cycle", path=self.path, name=name)) from error
        ordered = []
        ready = sorted(sorter.get_ready())
        while ready:
            ordered.append(nodes[index := heapq.heappop(ready)])
            sorter.done(index)
            for freed in sorter.get_ready():
                heapq.heappush(ready, freed)
        return ordered


def name_nodes(nodes: Sequence[NodeProto]) -> None:
    """ATC numbers the unnamed nodes from 0, in file order, with one counter for all types."""
    taken = {node.name for node in nodes}
    seen: set[str] = set()
    unnamed = itertools.count()
    for node in nodes:
        if not node.name or node.name in seen:
            stem = node.name or f"{node.op_type}_{next(unnamed)}"
            names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
            node.name = next(name for name in names if name not in taken)
            taken.add(node.name)
        seen.add(node.name)


def _anonymise(nodes: Sequence[NodeProto], inputs: Iterable[str]) -> dict[str, str]:
    """Number the values, so that like nodes become equal. Returns each value's new name."""
    names = [*inputs, *(value for node in nodes for value in node.output if value)]
    if any(map(bodies, nodes)):  # a body refers to outer values by name
        return {name: name for name in names}
    alias = {name: f"v{number}" for number, name in enumerate(names)} | {"": ""}
    for node in nodes:
        node.name = node.doc_string = ""
        node.ClearField("metadata_props")
        node.input[:] = [alias[name] for name in node.input]
        node.output[:] = [alias[name] for name in node.output]
    return alias


def _describe(name: str, value: Array, shaped: bool = False) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    kind = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, kind, value.shape if shaped else None)
