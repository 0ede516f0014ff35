"""The device of `opdiff demo`: the emulator, with one faulty kernel."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from opdiff.devices.emulated import EmulatedDevice
from opdiff.devices.protocol import BuildOptions, Built, Source
from opdiff.emulation.planting import Fault
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import attributes


class DemoDevice(EmulatedDevice):
    """A fault strikes its convolution whenever that pads, so a new name does not escape it."""

    supports = frozenset()

    def __init__(self, model: OnnxModel, faults: Sequence[Fault]) -> None:
        super().__init__()
        self._by_weight = {model.by_name[x.op].input[1]: x for x in faults if x.op}

    def build(self, source: Source, options: BuildOptions, folder: Path) -> Built:
        faults = [
            self._by_weight[weight]._replace(op=node.name)
            for node in OnnxModel.load(source.path).nodes
            for weight in self._by_weight.keys() & node.input
            if any(attributes(node).get("pads", ()))
        ]
        return EmulatedDevice("all", faults=faults).build(source, options, folder)
