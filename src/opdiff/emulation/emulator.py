"""A model compiled once for the emulated device, then run as often as needed."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import EncodeError

from opdiff.core.dtypes import FLOAT16, Array, DType
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.files import PathLike, output_folder, publish, vacated
from opdiff.core.graph import OUTPUT_TYPE, Graph, Op
from opdiff.core.messages import Message, sentences
from opdiff.emulation import planting, recording
from opdiff.emulation.compiler import Instruction, compile_steps
from opdiff.emulation.device import EmulatedChip, Executed
from opdiff.emulation.expansion import expand
from opdiff.emulation.faults import KINDS
from opdiff.emulation.foreign import ForeignModel
from opdiff.emulation.fusion import Fusion, fuse
from opdiff.emulation.gears import Gears, geared
from opdiff.emulation.kernel import Kernel
from opdiff.emulation.listing import listed_ops
from opdiff.emulation.planting import Fault, Planted, Planter
from opdiff.emulation.quantisation import Calibration, quantise
from opdiff.emulation.recording import DumpMode
from opdiff.emulation.redrawing import Replanter, effective
from opdiff.emulation.storage import Overflow
from opdiff.emulation.subgraphs import partitioned
from opdiff.emulation.trace import Trace
from opdiff.formats.graphs import write_graph
from opdiff.frameworks.onnx_model import OnnxModel


class EmulatedRun(NamedTuple):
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
        int8: Calibration | bool = False,
        keep: Collection[str] = (),
        subgraphs: int = 0,
        gears: Collection[int] = (),
    ) -> None:
        """`keep` names nodes that stay in float32, as ATC's --keep_dtype does.

        The graph file has `subgraphs` parts, or a copy of the model for each batch size in `gears`.
        """
        self.subgraphs, self.gears = subgraphs, Gears.of(gears, inputs, subgraphs)
        self.model, self.inputs, self.precision = model, inputs, precision
        self.fusion, self.keep = fusion, keep
        trace = Trace(model, inputs)
        self.expected = trace.outputs  # the float32 model's
        self.quantised = quantise(trace, int8) if int8 else None
        if self.quantised:
            trace = Trace(self.quantised.model, inputs)
        self.kernels = fuse(trace, fusion)
        steps = self._compiled(trace, self.kernels, self.gears.running)
        self.device = EmulatedChip(trace, steps, overflow, {})

    @property
    def graph(self) -> Graph:
        """The operators that run, as the graph file states them, but with no subgraphs."""
        return self._listed(self.device.trace, self.device.steps, self.gears.running)

    def operator(self, name: str) -> str:
        """The compiled name of an operator, or of the last one that works for a node."""
        return self._operators(name)[-1]

    def keeping(self, keep: Collection[str]) -> Emulator:
        """The same model with other nodes in float32. This costs far less than a new emulator."""
        other = copy.copy(self)
        other.keep = keep
        steps = other._compiled(self.device.trace, self.kernels, self.gears.running)
        other.device = self.device._replace(steps=steps)
        return other

    def places(self, kind: str) -> dict[str, list[Instruction]]:
        """For each variant of a kind of fault, the operators that can take it."""
        # Faults of range need a model that can be rescaled and saved.
        is_fixed = bool(self.quantised) or isinstance(self.model, ForeignModel)
        return planting.places(self.device, kind, is_fixed)

    def draw(self, seed: int, kinds: Iterable[str] = KINDS) -> Fault:
        """A random fault among those that fit this model and change a value."""
        options = {kind: self.places(kind) for kind in kinds}
        return effective(self.device, lambda each: planting.draw(options, each), seed)

    def run(self, faults: Sequence[Fault] = ()) -> EmulatedRun:
        """Run without dumping."""
        emulator, planters = self._staged(faults)
        return emulator._finish(emulator.device.run(planters), planters)

    def write_dumps(
        self,
        folder: PathLike,
        faults: Sequence[Fault] = (),
        mode: DumpMode = "all",
        layers: Collection[str] | None = None,
    ) -> EmulatedRun:
        """Run, and dump every operator or only `layers` into a new folder below `folder`."""
        emulator, planters = self._staged(faults)
        return emulator._dump(Path(folder), planters, mode, layers)

    def write_reference(self, folder: PathLike, quantised: bool = False) -> None:
        """Every input and node of the float32 model or, if so asked, of the quantised one."""
        model = self.device.trace.model if quantised else self.model
        recording.write_reference(model, self.inputs, output_folder(folder))

    def write_graph(self, path: PathLike) -> None:
        if self.gears.sizes:
            graph = geared([*map(self._gear, range(len(self.gears.sizes)))])
        else:
            graph = partitioned(self.graph, self.subgraphs) if self.subgraphs else self.graph
        write_graph(graph, path)

    def write_run(
        self,
        folder: PathLike,
        faults: Sequence[Fault] = (),
        mode: DumpMode = "all",
        layers: Collection[str] | None = None,
    ) -> EmulatedRun:
        """Write npu/, reference/, graph.json and model.onnx. Earlier ones move to timed names.

        An int8 run also has quantised.onnx, quantised_reference/ and the rules, quant.json.
        """
        emulator, planters = self._staged(faults)
        emulator._dumped(layers)  # refuses before anything is moved
        folder = output_folder(folder)
        outcome = emulator._dump(vacated(folder / "npu"), planters, mode, layers)
        emulator.write_reference(vacated(folder / "reference"))
        emulator.write_graph(folder / "graph.json")
        if not isinstance(self.model, ForeignModel):
            _write_model(emulator.model, folder / "model.onnx")
        if self.quantised:
            self.write_reference(vacated(folder / "quantised_reference"), quantised=True)
            write_graph(self.quantised.rules, folder / "quant.json")
            _write_model(self.quantised.model, folder / "quantised.onnx")
        return outcome

    def _compiled(self, trace: Trace, kernels: Sequence[Kernel], gear: int) -> list[Instruction]:
        pieces = expand(kernels, trace, self.gears.suffix(gear))
        numbers = itertools.count(gear, len(self.gears.sizes) or 1)  # no two gears share a name
        return compile_steps(trace, pieces, self.precision, self.keep, numbers)

    def _listed(self, trace: Trace, steps: Sequence[Instruction], gear: int) -> Graph:
        name = self.model.proto.graph.name or "model"
        return Graph(name, listed_ops(steps, trace, self.gears.suffix(gear)))

    def _gear(self, gear: int) -> Graph:
        if gear == self.gears.running:
            return self.graph
        trace = Trace(self.device.trace.model, self.gears.resized(self.inputs, gear))
        return self._listed(trace, self._compiled(trace, fuse(trace, self.fusion), gear), gear)

    def _operators(self, name: str) -> list[str]:
        ops = [step.op for step in self.device.steps]
        if found := [op.name for op in ops if name == op.name or name in op.original_names]:
            return found
        known = dict.fromkeys(each for op in ops for each in (op.name, *op.original_names))
        raise OpdiffError(
            sentences(Message("emulation.no_operator", name=name), nearest(name, known))
        )

    def _settled(self, fault: Fault) -> Fault:
        options = self.places(fault.kind)

        def drawn(seed: int) -> Fault:
            return planting.settle(fault._replace(seed=seed), options)[0]

        return drawn(fault.seed) if fault.op else effective(self.device, drawn, fault.seed)

    def _staged(self, faults: Sequence[Fault]) -> tuple[Emulator, list[Planter]]:
        """The emulator that can show these faults, and each at its operator there."""
        emulator = self
        settled = [*map(self._settled, faults)]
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
                    subgraphs=self.subgraphs,
                    gears=self.gears.sizes,
                )
                settled[index] = fault._replace(op=emulator.operator(node))
        return emulator, [Replanter(fault) for fault in settled]

    def _dump(
        self, root: Path, planters: list[Planter], mode: DumpMode, layers: Collection[str] | None
    ) -> EmulatedRun:
        dumped = self._dumped(layers)
        folder = recording.step_folder(root, self.graph)
        choice = self.gears.choosing() if layers is None else []
        dumped |= {done.step.op.name: done.step.op for done in choice}
        run = recording.dumping(
            itertools.chain(choice, self.device.run(planters)), folder, mode, dumped
        )
        return self._finish(run, planters)

    def _dumped(self, layers: Collection[str] | None) -> dict[str, Op]:
        graph = self.graph
        listed = {op for name in layers or () for op in self._operators(name)}
        # A device dumps a model input only along with one of its readers.
        listed -= {
            name
            for name in listed
            if graph.ops[name].type == "Data" and listed.isdisjoint(graph.consumers[name])
        }
        return {
            name: op
            for name, op in graph.ops.items()
            if op.type != OUTPUT_TYPE and (layers is None or name in listed)
        }

    def _finish(self, run: Iterable[Executed], planters: list[Planter]) -> EmulatedRun:
        returned = deque(run, maxlen=1)[0].inputs
        outputs = map(self.device.as_in_model, self.model.outputs, returned)
        planted = [planter.planted for planter in planters]
        return EmulatedRun(dict(zip(self.model.outputs, outputs, strict=True)), planted, self)


def _write_model(model: OnnxModel, path: Path) -> None:
    try:
        publish(path, model.proto.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise OpdiffError(
            Message("emulation.model_too_large", path=path, model=model.path)
        ) from error
