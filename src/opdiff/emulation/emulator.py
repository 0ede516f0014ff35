"""A model compiled once for the emulated device, then run as often as needed."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import EncodeError

from opdiff.core.dtypes import FLOAT16, Array, DType
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.files import PathLike, output_folder, publish, vacated
from opdiff.core.graph import Graph
from opdiff.core.messages import Message, sentences
from opdiff.emulation import planting, recording
from opdiff.emulation.compiler import Step, compile_steps
from opdiff.emulation.device import Device, Executed
from opdiff.emulation.faults import KINDS
from opdiff.emulation.fusion import Fusion, fuse
from opdiff.emulation.planting import Fault, Planted, Planter
from opdiff.emulation.quantisation import quantise
from opdiff.emulation.recording import DumpMode
from opdiff.emulation.storage import Overflow
from opdiff.emulation.trace import Trace
from opdiff.formats.graphs import write_graph
from opdiff.frameworks.onnx_model import OnnxModel


class Outcome(NamedTuple):
    outputs: dict[str, Array]  # the model's, as the device returned them
    planted: list[Planted]
    # Faults of range rescale the model. Then this is a new emulator, and the dumps answer to
    # its model, graph and reference.
    emulator: Emulator


class Emulator:
    def __init__(
        self,
        model: OnnxModel,
        inputs: Mapping[str, Array],
        precision: DType = FLOAT16,
        *,
        overflow: Overflow = "saturate",
        fusion: Fusion = "all",
        int8: bool = False,
        keep: Collection[str] = (),
    ) -> None:
        """`keep` names nodes that stay in float32, as ATC's --keep_dtype does."""
        self.model, self.inputs, self.precision = model, inputs, precision
        self.fusion, self.keep = fusion, keep
        trace = Trace(model, inputs)
        self.expected = trace.outputs  # the float32 model's
        self.quantised = quantise(trace) if int8 else None
        if self.quantised:
            trace = Trace(self.quantised.model, inputs)
        self.kernels = fuse(trace, fusion)
        steps = compile_steps(trace, self.kernels, precision, keep)
        self.device = Device(trace, steps, overflow, {})

    @property
    def graph(self) -> Graph:
        name = self.model.proto.graph.name or "model"
        return Graph(name, {step.op.name: step.op for step in self.device.steps})

    def keeping(self, keep: Collection[str]) -> Emulator:
        """The same model with other nodes in float32. This costs far less than a new emulator."""
        other = copy.copy(self)
        steps = compile_steps(self.device.trace, self.kernels, self.precision, keep)
        other.keep, other.device = keep, self.device._replace(steps=steps)
        return other

    def places(self, kind: str) -> dict[str, list[Step]]:
        """For each variant of a kind of fault, the operators that can take it."""
        return planting.places(self.device, kind, quantised=bool(self.quantised))

    def draw(self, seed: int, kinds: Iterable[str] = KINDS) -> Fault:
        """A random fault among those that fit this model."""
        return planting.draw({kind: self.places(kind) for kind in kinds}, seed)

    def run(self, faults: Sequence[Fault] = ()) -> Outcome:
        """Run without dumping."""
        emulator, planters = self._staged(faults)
        return emulator._finish(emulator.device.run(planters), planters)

    def write_dumps(
        self,
        folder: PathLike,
        faults: Sequence[Fault] = (),
        mode: DumpMode = "all",
        layers: Collection[str] | None = None,
    ) -> Outcome:
        """Run, and dump every operator or only `layers` into a new folder below `folder`."""
        emulator, planters = self._staged(faults)
        return emulator._dump(Path(folder), planters, mode, layers)

    def write_reference(self, folder: PathLike, quantised: bool = False) -> None:
        """Every input and node of the float32 model or, if so asked, of the quantised one."""
        model = self.device.trace.model if quantised else self.model
        recording.write_reference(model, self.inputs, output_folder(folder))

    def write_graph(self, path: PathLike) -> None:
        write_graph(self.graph, path)

    def write_run(
        self,
        folder: PathLike,
        faults: Sequence[Fault] = (),
        mode: DumpMode = "all",
        layers: Collection[str] | None = None,
    ) -> Outcome:
        """Write npu/, reference/, graph.json and model.onnx. Earlier ones move to timed names.

        An int8 run also has quantised.onnx, quantised_reference/ and the rules, quant.json.
        """
        emulator, planters = self._staged(faults)
        emulator._dumped(layers)  # refuses before anything is moved
        folder = output_folder(folder)
        outcome = emulator._dump(vacated(folder / "npu"), planters, mode, layers)
        emulator.write_reference(vacated(folder / "reference"))
        emulator.write_graph(folder / "graph.json")
        _write_model(emulator.model, folder / "model.onnx")
        if self.quantised:
            self.write_reference(vacated(folder / "quantised_reference"), quantised=True)
            write_graph(self.quantised.rules, folder / "quant.json")
            _write_model(self.quantised.model, folder / "quantised.onnx")
        return outcome

    def _staged(self, faults: Sequence[Fault]) -> tuple[Emulator, list[Planter]]:
        """The emulator that can show these faults, and each at its operator there."""
        emulator = self
        settled = [planting.settle(fault, self.places(fault.kind))[0] for fault in faults]
        for index, fault in enumerate(settled):
            if rescale := (variant := planting.variant_of(fault)).rescale:
                step = planting.settle(fault, emulator.places(fault.kind))[1]
                assert step.kernel and fault.strength
                proto, node = rescale(emulator.device.trace, step.kernel, fault.strength)
                emulator = Emulator(
                    OnnxModel(proto, self.model.path),
                    self.inputs,
                    self.precision,
                    overflow=variant.overflow or emulator.device.overflow,
                    fusion=self.fusion,
                    keep=self.keep,
                )
                ops = emulator.graph.ops.values()
                settled[index] = fault._replace(
                    op=next(op.name for op in ops if node in op.original_names)
                )
        return emulator, [Planter(fault) for fault in settled]

    def _dump(
        self, root: Path, planters: list[Planter], mode: DumpMode, layers: Collection[str] | None
    ) -> Outcome:
        dumped = self._dumped(layers)
        folder = recording.step_folder(root, self.graph)
        run = recording.dumping(self.device.run(planters), folder, mode, dumped)
        return self._finish(run, planters)

    def _dumped(self, layers: Collection[str] | None) -> Collection[str]:
        graph = self.graph
        if layers is None:
            return graph.ops
        for name in layers:
            if name not in graph.ops:
                raise OpdiffError(
                    sentences(Message("emulation.no_operator", name=name), nearest(name, graph.ops))
                )
        # A device dumps a model input only along with one of its readers.
        listed = set(layers)
        return {
            name
            for name in listed
            if graph.ops[name].type != "Data" or listed.intersection(graph.consumers[name])
        }

    def _finish(self, run: Iterable[Executed], planters: list[Planter]) -> Outcome:
        returned = deque(run, maxlen=1)[0].inputs
        outputs = map(self.device.as_in_model, self.model.outputs, returned)
        planted = [planter.planted for planter in planters]
        return Outcome(dict(zip(self.model.outputs, outputs, strict=True)), planted, self)


def _write_model(model: OnnxModel, path: Path) -> None:
    try:
        publish(path, model.proto.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise OpdiffError(
            Message("emulation.model_too_large", path=path, model=model.path)
        ) from error
