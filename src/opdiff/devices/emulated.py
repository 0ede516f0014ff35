"""`--device emulator[:FUSION]`: opdiff's own model of an Ascend chip, with its dumps."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import cast, get_args

from opdiff.core.arguments import check_choice
from opdiff.core.dtypes import BY_NAME, FLOAT16
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.run import ModelFiles
from opdiff.devices.protocol import (
    TIME_LIMIT,
    Arrays,
    BuildOptions,
    Built,
    Device,
    DeviceDumps,
    Ran,
    Source,
)
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.foreign import load
from opdiff.emulation.fusion import Fusion
from opdiff.emulation.planting import Fault
from opdiff.emulation.quantisation import Calibration
from opdiff.formats.graphs import write_graph
from opdiff.frameworks.onnx_model import OnnxModel

_ALL_PASSES = "ALL"  # as ATC's switch file has it


class EmulatedDevice(Device):
    name = "emulator"
    frameworks = ("onnx", "tensorflow", "caffe")
    precisions = ("float16", "bfloat16", "int8")
    default_precision = "float16"
    supports = frozenset({"keep_float32", "keep_unquantised", "passes_off"})
    toolchain = "atc"

    def __init__(
        self, fusion: str = "", limit: float = TIME_LIMIT, faults: Sequence[Fault] = ()
    ) -> None:
        """Each of `faults` names its node, and is planted in any model that has it."""
        check_choice("fusion", fusion or "basic", get_args(Fusion))
        self._fusion, self._faults = cast(Fusion, fusion or "basic"), faults

    def build(self, source: Source, options: BuildOptions, folder: Path) -> Built:
        if options.precision == "int8" and source.framework != "onnx":
            raise OpdiffError(Message("networks.int8_needs_onnx", path=source.path))
        for name in options.passes_off:
            check_choice("--pass-off", name, (_ALL_PASSES,))
        model = load(ModelFiles(str(source.path), str(source.weights) if source.weights else None))
        faults = [fault for fault in self._faults if fault.op in model.by_name]
        fusion: Fusion = "off" if _ALL_PASSES in options.passes_off else self._fusion
        return _EmulatedBuild(model, options, fusion, faults)


class _EmulatedBuild(Built):
    def __init__(
        self, model: OnnxModel, options: BuildOptions, fusion: Fusion, faults: Sequence[Fault]
    ) -> None:
        self._model, self._options, self._fusion, self._faults = model, options, fusion, faults
        self._last: Emulator | None = None

    def run(self, inputs: Arrays) -> Ran:
        emulator, start = self._compiled(inputs), time.perf_counter()
        return Ran(emulator.run(self._faults).outputs, time.perf_counter() - start)

    def dump(self, inputs: Arrays, folder: Path) -> DeviceDumps:
        emulator, rules = self._compiled(inputs), None
        outputs = emulator.write_dumps(folder / "npu", self._faults).outputs
        emulator.write_graph(graph := folder / "graph.json")
        if emulator.quantised:
            write_graph(emulator.quantised.rules, rules := folder / "quant.json")
        return DeviceDumps(outputs, folder / "npu", graph, rules)

    def passes(self) -> Sequence[str]:
        return (_ALL_PASSES,)

    def _compiled(self, inputs: Arrays) -> Emulator:
        """The emulator compiles for the very inputs, and calibrates on them."""
        if not (self._last and self._last.inputs is inputs):
            precision, skipped = self._options.precision, self._options.keep_unquantised
            self._last = Emulator(
                self._model,
                inputs,
                BY_NAME["bfloat16"] if precision == "bfloat16" else FLOAT16,
                fusion=self._fusion,
                int8=precision == "int8" and Calibration(skipped=skipped),
                keep=self._options.keep_float32,
            )
        return self._last
