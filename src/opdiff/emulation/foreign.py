"""A TensorFlow or Caffe model in the form that the emulator works on.

Each node has a stand-in, an ONNX node that tells the compiler's passes what part it plays. The
model's own framework still runs it, unless a pass has rewritten it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from onnx import NodeProto, TensorProto, helper

from opdiff.core.dtypes import Array
from opdiff.core.optypes import Trait, traits
from opdiff.core.run import ModelFiles
from opdiff.emulation import caffe_stand_ins, tensorflow_stand_ins
from opdiff.emulation.kernel import Lowered
from opdiff.emulation.stand_ins import ShapeOf, StandIn
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import outside_values
from opdiff.frameworks.onnx_sessions import Way
from opdiff.replay.program import Node
from opdiff.replay.runners.network import Foreign, Network
from opdiff.replay.runners.onnx_network import OnnxNetwork
from opdiff.replay.sources.loading import load_network

_DIALECTS = {"caffe": caffe_stand_ins.stand_in, "tensorflow": tensorflow_stand_ins.stand_in}
_OPSET = 17


def load(files: ModelFiles) -> OnnxModel:
    """A model of any framework, ready for the emulator."""
    return emulated(load_network(files))


def emulated(network: Network) -> OnnxModel:
    if isinstance(network, OnnxNetwork):
        return network.model
    return ForeignModel(cast(Foreign, network))


class ForeignModel(OnnxModel):
    def __init__(self, network: Foreign) -> None:
        self.network = network
        self._drawn: dict[str, Mapping[str, Array]] = {}
        nodes = _needed(network)
        self.stand_ins: dict[str, StandIn] = {
            node.name: _DIALECTS[network.framework](node, network) for node in nodes
        }
        self._derived = {k: v for x in self.stand_ins.values() for k, v in x.constants.items()}
        protos = [self.stand_ins[node.name].proto(node) for node in nodes]
        stored = [TensorProto(name=x) for x in outside_values(protos) if self.is_constant(x)]
        # Only their names count here. `inputs` has their types.
        fed = [helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in network.inputs]
        results = list(map(helper.make_empty_tensor_value_info, network.outputs))
        graph = helper.make_graph(protos, network.path.stem, fed, results, stored)
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)])
        super().__init__(proto, str(network.path))
        self.inputs = list(network.declared)

    def is_constant(self, value: str) -> bool:
        return value in self._derived or self.network.is_constant(value)

    def constant(self, value: str) -> Array | None:
        return self._derived[value] if value in self._derived else self.network.constant(value)

    def lowered(self, node: str, shape: ShapeOf) -> Lowered:
        lower = self.stand_ins[node].lower
        assert lower
        return lower(shape)

    def run(
        self,
        nodes: Sequence[NodeProto],
        feeds: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        way: Way = "here",
    ) -> dict[str, Array]:
        values = self._gather(nodes, feeds)
        for node in nodes:
            if node is self.by_name.get(node.name) and not self.stand_ins[node.name].constants:
                values |= self._run_own(node, values)
            else:
                values |= super().run([node], values, way=way)
        made = [value for node in nodes for value in node.output if value]
        return {name: values[name] for name in (made if outputs is None else outputs)}

    def _run_own(self, node: NodeProto, values: Mapping[str, Array]) -> Mapping[str, Array]:
        """Numbers are drawn once, or no two runs could be compared."""
        if node.name in self._drawn:
            return self._drawn[node.name]
        made = list(filter(None, node.output))
        results = self.network.run([self.network.nodes[node.name]], values, made)
        if traits(node.op_type) & Trait.RANDOM:
            self._drawn[node.name] = results
        return results


def _needed(network: Foreign) -> list[Node]:
    """The nodes that the results depend on, each cut after its last output that counts."""
    wanted, kept = set(network.outputs), []
    for node in reversed(list(network.nodes.values())):
        slots = [slot for slot, value in enumerate(node.outputs) if value in wanted]
        if slots and not network.is_constant(node.outputs[0]):
            wanted.update(node.reads)
            kept.append(node._replace(outputs=node.outputs[: slots[-1] + 1]))
    return kept[::-1]
