"""`opdiff capture`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.graph import Graph
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.run import Run
from opdiff.formats.graphs import read_graph
from opdiff.formats.recording import Recording, recording
from opdiff.formats.runs import read_run
from opdiff.frameworks.inputs import Given, Input, gather
from opdiff.frameworks.model_files import framework_of, model_files, recorded_step
from opdiff.frameworks.samples import samples_of


@dataclass(frozen=True)
class Capture:
    folder: Path
    framework: str
    inputs: Mapping[str, Shape]
    tensors: int
    nbytes: int
    inputs_from_device: bool
    notes: tuple[str, ...]
    samples: int = 1


class _Capturable(Protocol):
    framework: str

    @property
    def inputs(self) -> Sequence[Input]: ...
    def write(self, feeds: Mapping[str, Array], recording: Recording) -> None: ...


def capture(
    model: PathLike,
    out: PathLike,
    *,
    inputs: Given | None = None,
    inputs_from: PathLike | Run | None = None,
    graph: PathLike | Graph | None = None,
    shapes: Mapping[str, Shape] | None = None,
    weights: PathLike | None = None,
    reuse_memory: bool = False,
) -> Capture:
    """Run an ONNX, TensorFlow or Caffe model on the CPU, and save every tensor in `out`.

    `inputs` maps names to arrays, .npy files or raw files, whose open axes `shapes` settle. The
    rest come from the device's dump `inputs_from`; its compiled `graph` helps to find them.
    A folder of such files holds samples, and sample N is saved in `out/stepN`.
    `reuse_memory` is faster for ONNX, but onnxruntime keeps that memory until the process ends.
    """
    run = inputs_from if isinstance(inputs_from, Run | None) else read_run(inputs_from)
    if run and Path(out).resolve() == Path(run.path).resolve():
        raise OpdiffError(Message("capture.holds_dumps", out=out))
    compiled = graph if isinstance(graph, Graph | None) else read_graph(graph, run)
    loaded = _load(Path(model), Path(weights) if weights else None, reuse_memory)
    samples = samples_of(inputs)
    files = model_files(loaded.framework, Path(model), Path(weights) if weights else None)
    is_series = bool(samples[0].name)
    for sample in samples[1:]:  # a bad file is refused before any is captured
        gather(loaded.inputs, sample.inputs, run, compiled, shapes)
    tensors, nbytes, notes = 0, 0, dict[str, None]()
    for number, sample in enumerate(samples):
        feeds, from_device = gather(loaded.inputs, sample.inputs, run, compiled, shapes)
        folder = Path(out, f"step{number}") if is_series else out
        with recording(folder, loaded.framework, Path(model).name, from_device, files) as written:
            loaded.write(feeds, written)
        tensors, nbytes = tensors + len(written.files), nbytes + written.nbytes
        notes |= dict.fromkeys(written.notes)
    return Capture(
        written.folder.parent if is_series else written.folder,
        loaded.framework,
        {name: array.shape for name, array in feeds.items()},
        tensors,
        nbytes,
        from_device,
        tuple(notes),
        len(samples),
    )


def _load(path: Path, weights: Path | None, reuse_memory: bool) -> _Capturable:
    framework = framework_of(path, weights)
    if recorded_step(path):  # it holds tensors already
        raise OpdiffError(Message("capture.unknown_model", path=path))
    if framework == "caffe":
        from opdiff.frameworks.caffe_capture import CaffeCapture

        return CaffeCapture(path, weights)
    if framework == "tensorflow":
        from opdiff.frameworks.tensorflow_capture import TensorFlowCapture

        return TensorFlowCapture(path)
    from opdiff.frameworks.onnx_capture import OnnxCapture

    return OnnxCapture(path, reuse_memory)
