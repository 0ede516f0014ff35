"""A Caffe model as a `Network`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.formats.prototxt import LayerText
from opdiff.frameworks.caffe_model import CaffeModel
from opdiff.replay.program import Node
from opdiff.replay.runners.network import Network, run_in_order

# Old files spell types in capitals, as INNER_PRODUCT. These do not become the new name by rule.
_OLD_TYPES = {name.upper(): name for name in ("AbsVal", "ArgMax", "BNLL", "ELU", "LRN", "MVN")}
_OLD_TYPES |= {"RELU": "ReLU", "TANH": "TanH", "RNN": "RNN", "LSTM": "LSTM"}


class CaffeNetwork:
    """A node reads its layer's bottoms, then its blobs. Each of its attributes is a list."""

    framework = "caffe"

    def __init__(self, path: Path, weights: Path | None) -> None:
        self._model = model = CaffeModel(path, weights)
        self.path, self.declared = model.path, model.inputs
        self.recorded_inputs: Mapping[str, Array] = {}
        self.inputs = {blob: model.input_port(blob) for blob in model.fed}
        self.nodes: dict[str, Node] = {}
        self._layers = {layer.name: layer for layer, _ in model.layers}
        self._blobs: dict[str, Array] = {}
        values = {port: blob for blob, port in model.fed.items()}
        for layer, producers in model.layers:
            stored = model.blobs.get(layer.name, [])
            blobs = {f"{layer.name}:blob{index}": blob for index, blob in enumerate(stored)}
            self._blobs |= blobs
            tops = [Port(layer.name, slot) for slot in range(len(layer.tops))]
            values |= {x: str(x) if x.slot or x.op in model.fed else x.op for x in tops}
            inputs = (*(values[port] for port in producers), *blobs)
            if outputs := tuple(values[port] for port in tops):
                node = Node(layer.name, _type(layer), inputs, outputs, _parameters(layer))
                self.nodes[layer.name] = node
        read = {value for node in self.nodes.values() for value in node.inputs}
        self.outputs = [x for node in self.nodes.values() for x in node.outputs if x not in read]

    def is_constant(self, value: str) -> bool:
        return value in self._blobs

    def constant(self, value: str) -> Array | None:
        return self._blobs.get(value)

    def run(
        self, nodes: Sequence[Node], feeds: Mapping[str, Array], outputs: Sequence[str]
    ) -> Mapping[str, Array]:
        return run_in_order(self, self._run_node, nodes, feeds, outputs)

    trial = Network.trial

    def _run_node(self, node: Node, inputs: Sequence[Array], slots: Sequence[int]) -> list[Array]:
        stated = self.nodes.get(node.name)
        if not stated or (node.type, node.attrs) != (stated.type, stated.attrs):
            raise OpdiffError(Message("frameworks.no_node", path=self.path, name=node.name))
        layer = self._layers[node.name]
        count = len(layer.bottoms)
        tops = self._model.run(layer, inputs[:count], inputs[count:])
        if missing := [slot for slot in slots if slot >= len(tops)]:
            raise OpdiffError(Message("frameworks.no_top", slot=missing[0], layer=layer.name))
        return [tops[slot] for slot in slots]


def _type(layer: LayerText) -> str:
    is_old = layer.block.key == "layers"
    return _OLD_TYPES.get(layer.type, layer.type.title().replace("_", "")) if is_old else layer.type


def _parameters(layer: LayerText) -> dict[str, Any]:
    """By their full names, as `convolution_param.stride`."""
    found: dict[str, Any] = {}
    for block in layer.block.fields:
        for field in block.fields if block.key.endswith("_param") else ():
            if not field.fields:
                found.setdefault(f"{block.key}.{field.key}", []).append(_literal(field.text))
    return found


def _literal(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)
