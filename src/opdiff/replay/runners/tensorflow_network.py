"""A TensorFlow model, or a recorded training step, as a `Network`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import OUTPUT_TYPE, Graph, Op, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.formats import tf_debug_dump, tf_nodes
from opdiff.frameworks import tensorflow_models
from opdiff.frameworks.inputs import Input
from opdiff.frameworks.tensorflow_runner import (
    RESOURCE,
    VARIANT,
    NodeCall,
    NodeRunner,
    attributes,
    signature,
)
from opdiff.replay.program import Node
from opdiff.replay.runners.network import IsUsual, run_in_order
from opdiff.replay.runners.steering import steers

_FED = ("Placeholder", "Data")
_VARIABLES = ("Variable", "VariableV2")
# Any of their inputs may say where to read or how much to make, floats too.
_STEERED = """CropAndResize ExtractGlimpse ExtractGlimpseV2 ImageProjectiveTransformV2
    ImageProjectiveTransformV3 PartitionedCall StatefulPartitionedCall""".split()  # noqa: SIM905


class TensorFlowNetwork:
    """A value is named as an edge is: `node` for the first output, then `node:1`.

    A list of tensors is no value: it is made anew for each node that reads it.
    In a recorded step, whatever reads the session's state gives what it gave then.
    """

    framework = "tensorflow"

    def __init__(self, path: Path, graph_def: Any, graph: Graph, step: Run | None = None) -> None:
        self.path, self._step = path, step
        self._runner = NodeRunner(path, graph_def)
        self._defs = {node.name: node for node in graph_def.node}
        self._stored: dict[str, str] = {}  # each constant, and the Const that holds it
        self._arrays: dict[str, Array] = {}
        self._calls: dict[str, list[NodeCall]] = {}  # what runs for each node, itself last
        self._lists: dict[str, list[NodeCall]] = {}  # what makes each list of tensors
        read = {port for op in graph.ops.values() for port in op.inputs}
        fed = (op.name for op in graph.ops.values() if op.type in _FED)
        self.inputs = {name: Port(name, 0) for name in fed if Port(name, 0) in read}
        nodes = (self._node(op) for op in graph.order if op.type not in (*_FED, OUTPUT_TYPE))
        self.nodes = {node.name: node for node in nodes if any(node.outputs)}
        for node in self.nodes.values():
            if node.type == "Const":
                self._stored[node.name] = node.name
            elif node.type == "Identity" and node.inputs and node.inputs[0] in self._stored:
                self._stored[node.name] = self._stored[node.inputs[0]]
        made = {value for node in self.nodes.values() for value in node.outputs}
        results = dict.fromkeys(map(_value, graph.outputs))
        self.outputs = [value for value in results if value in made and value not in self._stored]

    @staticmethod
    def load(path: Path) -> TensorFlowNetwork:
        graph_def, results = tensorflow_models.load(path)
        ops = {n.name: Op(n.name, n.op, inputs=tf_nodes.producers(n)) for n in graph_def.node}
        unread = (
            Port(name, 0) for name, readers in Graph("", ops).consumers.items() if not readers
        )
        ports = tuple(map(tf_nodes.port_of, results)) or tuple(unread)
        ops[""] = Op("", OUTPUT_TYPE, inputs=ports)
        return TensorFlowNetwork(path, graph_def, Graph("", ops))

    @staticmethod
    def of_step(folder: Path) -> TensorFlowNetwork:
        """From the folder of one step of a DumpingDebugHook."""
        step = tf_debug_dump.read_run(folder)
        if step.graph is None:
            raise OpdiffError(Message("tensorflow.graph_missing", folder=folder))
        graph_def = tensorflow_models.step_graph(tf_debug_dump.graph_files(folder))
        return TensorFlowNetwork(folder, graph_def, step.graph, step)

    @property
    def declared(self) -> list[Input]:
        if self._step:
            return [Input(name, x.dtype, x.shape) for name, x in self.recorded_inputs.items()]
        return [tensorflow_models.declared(self._defs[name]) for name in self.inputs]

    @property
    def recorded_inputs(self) -> dict[str, Array]:
        return {name: self._recorded(name) for name in self.inputs if self._step}

    def is_constant(self, value: str) -> bool:
        return value in self._stored

    def constant(self, value: str) -> Array | None:
        if (name := self._stored.get(value)) is None:
            return None
        if name not in self._arrays:
            self._arrays[name] = tensorflow_models.constant(self._defs[name], self.path)
        return self._arrays[name]

    def run(
        self, nodes: Sequence[Node], feeds: Mapping[str, Array], outputs: Sequence[str]
    ) -> Mapping[str, Array]:
        return run_in_order(self, self._run_node, nodes, feeds, outputs)

    def trial(
        self, node: Node, feeds: Mapping[str, Array], is_usual: IsUsual
    ) -> Mapping[str, Array]:
        """In another process, unless all that steers the kernel is as it was in the reference."""
        is_safe = node is self.nodes.get(node.name) and all(
            is_usual(name, x, _steers(node, name, x)) for name, x in feeds.items()
        )
        run_node = partial(self._run_node, is_apart=not is_safe)
        return run_in_order(self, run_node, [node], feeds, [x for x in node.outputs if x])

    def _run_node(
        self, node: Node, inputs: Sequence[Array], slots: Sequence[int], is_apart: bool = False
    ) -> list[Array]:
        stated = self.nodes.get(node.name)
        if not stated or (node.type, len(inputs)) != (stated.type, len(stated.inputs)):
            raise OpdiffError(Message("frameworks.no_node", path=self.path, name=node.name))
        if node.name not in self._calls:
            return [self._recorded(stated.outputs[slot]) for slot in slots]
        *before, call = self._calls[node.name]
        changed = {k: v for k, v in node.attrs.items() if v != stated.attrs.get(k)}
        feeds = dict(zip(stated.inputs, inputs, strict=True))
        return self._runner.run([*before, call._replace(changed=changed)], feeds, slots, is_apart)

    def _node(self, op: Op) -> Node:
        definition = self._defs.get(op.name)
        try:
            (takes, gives), attrs = signature(definition), attributes(definition)
        except (KeyError, AttributeError):  # another program's, which fails only if it is run
            takes, gives, attrs = [0] * len(op.inputs), [0] * max(len(op.outputs), 1), {}
        reads = [_value(port) for port in op.inputs[: len(takes)]]  # oneDNN adds edges of its own
        made = [_value(Port(op.name, slot)) for slot in range(len(gives))]
        # BatchNorm's gradient reads the first scratch output. Only a GPU fills the others.
        scratch = [x for k, x in enumerate(made) if tf_nodes.is_scratch(Port(op.name, k), op.type)]
        self._arrays |= dict.fromkeys(scratch[1:], np.zeros((), np.float32))
        self._stored |= {value: value for value in scratch[1:]}
        arrays = [x if dtype != VARIANT else "" for x, dtype in zip(made, gives, strict=True)]
        outputs = tuple(value for value in arrays if value not in scratch[1:])
        node = Node(op.name, op.type, tuple(reads), outputs, attrs, scratch=tuple(scratch[:1]))
        has_state = RESOURCE in takes or op.type in _VARIABLES or traits(op.type) & Trait.SOURCE
        if definition is None or (self._step and has_state):
            inputs = tuple(x for x, dtype in zip(reads, takes, strict=False) if dtype != RESOURCE)
            return node._replace(inputs=inputs, is_opaque=True)
        before = {x.node.name: x for value in reads for x in self._lists.get(value, ())}
        calls = self._calls[op.name] = [*before.values(), NodeCall(definition, reads, made, {})]
        self._lists |= {value: calls for value in made if value not in arrays}
        if not before:
            return node
        inside = {value for call in calls for value in call.outputs}
        outside = (value for call in calls for value in call.inputs if value not in inside)
        return node._replace(inputs=tuple(dict.fromkeys(outside)), is_opaque=True)

    def _recorded(self, value: str) -> Array:
        name, slot = tf_nodes.port_of(value)
        record = self._step and self._step.find(name)
        tensor = record.outputs.get(slot) if record else None
        if not isinstance(tensor, Tensor):
            raise OpdiffError(Message("frameworks.no_value_given", path=self.path, name=value))
        return np.asarray(tensor.read())


def _steers(node: Node, value: str, array: Array) -> bool:
    """Unlike ONNX, TensorFlow often takes sizes or indices as the first input."""
    is_count = array.dtype.kind in "iu" and array.itemsize > 1
    return is_count or node.type in _STEERED or steers(node, value, array)


def _value(port: Port) -> str:
    return str(port) if port.slot else port.op
