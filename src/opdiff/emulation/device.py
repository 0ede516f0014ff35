"""Running compiled operators: narrow storage between them, float32 inside each."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from onnx import NodeProto

from opdiff.core.dtypes import Array
from opdiff.core.graph import Port, TensorInfo
from opdiff.emulation.compiler import Instruction
from opdiff.emulation.storage import Buffer, Overflow, rounded
from opdiff.emulation.trace import Trace
from opdiff.frameworks.onnx_nodes import outside_values

Weights = dict[tuple[str, TensorInfo, int], Buffer]


class Executed(NamedTuple):
    step: Instruction
    inputs: list[Buffer]
    outputs: list[Buffer]


class Tampering(Protocol):
    """Changes the first input of one operator in memory, or its first result before rounding."""

    op: str
    at_input: bool

    def __call__(
        self, device: "EmulatedChip", step: Instruction, inputs: list[Buffer], sound: Buffer
    ) -> Array:
        """What takes the place of the values in `sound`."""


class EmulatedChip(NamedTuple):
    trace: Trace
    steps: Sequence[Instruction]
    overflow: Overflow
    weights: Weights  # kept from run to run

    def run(self, tamperings: Sequence[Tampering] = ()) -> Iterator[Executed]:
        """Every operator but the constants. A tensor is held only until its last reader."""
        last_reader = {port: step for step in self.steps for port in step.op.inputs}
        memory: dict[Port, Buffer] = {}
        for step in self.steps:
            op = step.op
            if op.type == "Const":
                memory[Port(op.name, 0)] = self._weight(step)
                continue
            here = [tamper for tamper in tamperings if tamper.op == op.name]
            for tamper in (tamper for tamper in here if tamper.at_input):
                held = memory[op.inputs[0]]
                memory[op.inputs[0]] = self._store(tamper(self, step, [], held), held.info)
            inputs = [memory[port] for port in op.inputs]
            results = self._results(step, inputs)
            for tamper in (tamper for tamper in here if not tamper.at_input):
                results[0] = tamper(self, step, inputs, Buffer(results[0], op.outputs[0]))
            outputs = list(map(self._store, results, op.outputs, itertools.repeat(step.groups)))
            yield Executed(step, inputs, outputs)
            for slot, buffer in enumerate(outputs):
                if Port(op.name, slot) in last_reader:
                    memory[Port(op.name, slot)] = buffer
            for port in op.inputs:
                if last_reader[port] is step:
                    memory.pop(port, None)

    def compute(
        self, step: Instruction, inputs: Sequence[Buffer], body: Sequence[NodeProto] = ()
    ) -> list[Array]:
        """A kernel's results before rounding, or those of `body` in its place."""
        assert step.kernel
        trace, body = self.trace, body or step.kernel.body
        feeds = {
            name: trace.array(name) for name in outside_values(body) if trace.is_constant(name)
        }
        for name, buffer in zip(step.kernel.inputs, inputs, strict=True):
            feeds[name] = self.as_in_model(name, buffer)
        return list(trace.model.run(body, feeds, step.kernel.outputs).values())

    def as_in_model(self, name: str, buffer: Buffer) -> Array:
        """The buffer that holds the value `name`, in the model's shape and dtype."""
        value = self.trace[name]
        array = buffer.widened.astype(value.dtype, copy=False)
        return array if name in self.trace.dynamic else array.reshape(value.shape)

    def _results(self, step: Instruction, inputs: list[Buffer]) -> list[Array]:
        if step.kernel:
            return self.compute(step, inputs)
        if not inputs:
            return [self.trace.inputs[step.value]]
        if step.op.type == "Cast":
            return [inputs[0].widened]
        return [inputs[0].values] * len(step.op.outputs)

    def _store(self, values: Array, info: TensorInfo, groups: int = 1) -> Buffer:
        assert info.dtype
        return Buffer(rounded(values, info.dtype, self.overflow), info, groups)

    def _weight(self, step: Instruction) -> Buffer:
        info = step.op.outputs[0]
        assert info.dtype
        if (key := (step.value, info, step.groups)) not in self.weights:
            # The compiler converts constants, and saturates them whatever the chip does.
            values = rounded(np.asarray(self.trace.array(step.value)), info.dtype, "saturate")
            self.weights[key] = Buffer(values, info, step.groups)
        return self.weights[key]
