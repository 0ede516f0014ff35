"""Writing what a device and a framework leave behind."""

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from opdiff.core.dtypes import Array
from opdiff.core.files import output_folder, stamp
from opdiff.core.graph import Graph, Op, TensorInfo
from opdiff.core.run import mangle
from opdiff.core.tensor import Tensor
from opdiff.emulation.device import Executed
from opdiff.emulation.storage import Buffer
from opdiff.emulation.trace import evaluate
from opdiff.formats import names
from opdiff.formats.recording import Recording
from opdiff.formats.v2 import write_dump
from opdiff.frameworks.onnx_model import OnnxModel

DumpMode = Literal["all", "input", "output"]


def step_folder(root: Path, graph: Graph) -> Path:
    """A new folder, time/device/model/model id/step, as a device makes one."""
    now = time.time()
    folders = (root / stamp(now + seconds) for seconds in itertools.count())
    folder = output_folder(next(path for path in folders if not path.exists()))
    return output_folder(folder / "0" / mangle(graph.name) / "1" / "0")


def dumping(
    run: Iterable[Executed], folder: Path, mode: DumpMode, ops: Mapping[str, Op]
) -> Iterator[Executed]:
    """Pass the run on, and dump each of `ops` on the way."""
    for timestamp, done in zip(_clock(), run, strict=False):
        op = ops.get(done.step.op.name, done.step.op)
        inputs = [*map(_tensor, done.inputs, op.input_infos)] if mode != "output" else []
        outputs = [*map(_tensor, done.outputs, op.outputs)] if mode != "input" else []
        if op.name in ops and (inputs or outputs):
            path = names.fitting_path(folder, names.dump_name(op.type, op.name, op.id, timestamp))
            write_dump(path, op.name, inputs, outputs, timestamp)
        yield done


def write_reference(model: OnnxModel, inputs: Mapping[str, Array], folder: Path) -> None:
    """Bare .npy files, as the vendor's recipes make them: there is no manifest."""
    save = Recording(folder, names.reference_name).save
    for name, array in inputs.items():
        save(model.input_name(name), 0, array)
    for node, outputs in evaluate(model, inputs):
        for slot, name in enumerate(node.output):
            save(node.name, slot, outputs.get(name))


def _clock() -> Iterator[int]:
    """Microseconds that never repeat."""
    now = 0
    while True:
        yield (now := max(now + 1, time.time_ns() // 1000))


def _tensor(buffer: Buffer, info: TensorInfo) -> Tensor:
    shape, origin_shape = info.shape or (), info.origin_shape or ()
    if -1 in shape:
        shape = origin_shape = buffer.values.shape
    return Tensor(
        "device",
        0,
        buffer.dtype,
        shape,
        str(info.layout),
        origin_shape,
        info.origin_layout,
        info.origin,
        buffer.groups,
        fetch=lambda: buffer.payload,
    )
