"""The model to be run on a device, its samples, and what the reference makes of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opdiff.core.dtypes import BY_NAME, Array
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.run import ModelFiles
from opdiff.core.tensor import Tensor
from opdiff.devices.protocol import Arrays, Source
from opdiff.emulation.foreign import ForeignModel, load
from opdiff.emulation.random_inputs import random_inputs
from opdiff.emulation.trace import evaluate
from opdiff.formats.runs import read_run
from opdiff.frameworks.inputs import Given, gather
from opdiff.frameworks.model_files import caffe_files
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.samples import samples_of
from opdiff.tools.capture import capture


class Subject(NamedTuple):
    model: OnnxModel  # of any framework; its proto may lack the large weights
    source: Source
    samples: Sequence[Arrays]
    sample_names: Sequence[str]  # of their files; one empty name where no input is a folder
    seeded: tuple[str, ...]  # the inputs that were not given


def subject_of(
    path: PathLike,
    inputs: Given | None = None,
    shapes: Mapping[str, Shape] | None = None,
    weights: PathLike | None = None,
    seed: int = 0,
) -> Subject:
    """Load a model and all its samples, so that a bad file is refused before any build."""
    if seed < 0:
        raise OpdiffError(Message("emulate.seed", seed=seed))
    model = load(ModelFiles(str(path), str(weights) if weights else None))
    framework = model.network.framework if isinstance(model, ForeignModel) else "onnx"
    files = Path(path), Path(weights) if weights else None
    if framework == "caffe":
        files = caffe_files(*files)
    given = samples_of(inputs)
    seeded = random_inputs(model.inputs, inputs or {}, shapes or {}, seed)
    samples = [gather(model.inputs, {**seeded, **x.inputs}, shapes=shapes).arrays for x in given]
    source = Source(files[0], framework, shapes_of(samples), tuple(model.outputs), files[1])
    return Subject(model, source, samples, [each.name for each in given], tuple(seeded))


def shapes_of(samples: Sequence[Arrays]) -> tuple[dict[str, Shape], ...]:
    distinct = dict.fromkeys(tuple((name, x.shape) for name, x in y.items()) for y in samples)
    return tuple(map(dict, distinct))


def reference_outputs(model: OnnxModel, inputs: Arrays) -> dict[str, Array]:
    found = {name: inputs.get(name, model.constant(name)) for name in model.outputs}
    for _, results in evaluate(model, inputs):
        found |= {name: results[name] for name in results.keys() & found.keys()}
    return _numbers(model, found)


class CapturedValues:
    """Every tensor of the reference for one sample. They stay on the disk until they are read."""

    def __init__(self, subject: Subject, inputs: Arrays, folder: Path) -> None:
        capture(subject.source.path, folder, inputs=inputs, weights=subject.source.weights)
        self.model, self.inputs, self.run = subject.model, inputs, read_run(folder)

    def outputs(self) -> dict[str, Array]:
        return _numbers(self.model, {name: self.value(name) for name in self.model.outputs})

    def value(self, name: str) -> Array | None:
        if name in self.inputs:
            return self.inputs[name]
        tensor = self.tensor(name)
        return tensor.read() if tensor else self.model.constant(name)

    def tensor(self, name: str) -> Tensor | None:
        """None for all but the tensors of numbers that nodes make."""
        port = self.model.producers.get(name)
        record = self.run.find(port.op) if port else None
        found = record.outputs.get(port.slot) if port and record else None
        return found if isinstance(found, Tensor) else None


def _numbers(model: OnnxModel, outputs: Mapping[str, Array | None]) -> dict[str, Array]:
    arrays = {}
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray) or value.dtype.name not in BY_NAME:
            raise OpdiffError(Message("run.output_not_numbers", path=model.path, name=name))
        arrays[name] = value
    return arrays
