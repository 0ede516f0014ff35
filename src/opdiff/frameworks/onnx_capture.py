"""Every tensor of an ONNX model. Nodes run one at a time, so nothing is fused or kept long."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from opdiff.core.dtypes import Array
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.formats import notes
from opdiff.formats.recording import Recording
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import reads


class _ComputedNode(NamedTuple):
    node: NodeProto
    results: Mapping[str, Array]
    is_random: bool


class OnnxCapture:
    framework = "onnx"

    def __init__(self, path: Path, reuse_memory: bool = False) -> None:
        self._model = OnnxModel.load(path, is_outline=True)
        self._model.reuse_memory = reuse_memory
        self.inputs = self._model.inputs

    def write(self, feeds: Mapping[str, Array], recording: Recording) -> None:
        with recording.writing_behind():
            self._write(feeds, recording)

    def _write(self, feeds: Mapping[str, Array], recording: Recording) -> None:
        model = self._model
        ports = dict(model.producers)

        def source_name(value: str) -> str:
            name = recording.free_name(model.input_name(value))
            ports[value] = Port(name, 0)
            return name

        def port_of(value: str) -> Port:
            if value not in ports:
                recording.add(source_name(value), "Const", {})
            return ports[value]

        for name, array in feeds.items():
            recording.add_arrays(source_name(name), "Data", {0: array})
        random = []
        for node, results, is_random in self._steps(feeds):
            outputs = {slot: results[value] for slot, value in enumerate(node.output) if value}
            values = [*filter(None, node.input), *(v for v in reads(node) if v not in node.input)]
            recording.add_arrays(node.name, node.op_type, outputs, list(map(port_of, values)))
            if is_random:
                random.append(node.name)
        recording.add_results(list(map(port_of, model.outputs)))
        recording.notes += notes.about_random(random)
        if model.evaluated:
            recording.notes.append(
                Message("readings.evaluated", ops=notes.some([*model.evaluated]))
            )

    def _steps(self, feeds: Mapping[str, Array]) -> Iterator[_ComputedNode]:
        live = dict(feeds)
        unread = Counter({value: len(nodes) for value, nodes in self._model.consumers.items()})
        for node in self._model.nodes:
            step = _ComputedNode(node, self._run(node, live), self._is_random(node, live))
            live |= step.results
            unread.subtract(reads(node))
            for value in (*reads(node), *step.results):
                if unread[value] <= 0:
                    live.pop(value, None)
            yield step

    def _run(self, node: NodeProto, live: Mapping[str, Array]) -> Mapping[str, Array]:
        stored = self._model.constant(node.output[0]) if node.op_type == "Constant" else None
        return self._model.run([node], live) if stored is None else {node.output[0]: stored}

    def _is_random(self, node: NodeProto, live: Mapping[str, Array]) -> bool:
        if node.op_type == "Dropout" and (training := "".join(node.input[2:3])):
            return bool(np.any(live.get(training, self._model.constant(training))))
        functions = (f for f in self._model.proto.functions if f.name == node.op_type)
        return _draws([node, *(inner for function in functions for inner in function.node)])


def _draws(nodes: Iterable[NodeProto]) -> bool:
    return any(
        traits(node.op_type) & Trait.RANDOM or any(_draws(each.g.node) for each in node.attribute)
        for node in nodes
    )
