"""Each model on each runtime, with the truth about that run. All of it is kept on disk."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from benchmarks import models
from benchmarks.runtimes import graphs, truth, workers
from opdiff.core.files import output_folder, publish

GRAPHS = 100
PRETRAINED = ("resnet50", "minilm", "dinov2", "t5")


class Case(NamedTuple):
    name: str
    runtime: str
    model: Path
    inputs: dict[str, np.ndarray]
    state: str  # right, wrong, unclear or refused
    error: float | None = None
    guilty: tuple[str, ...] = ()  # of a wrong run: a node, or nodes that are wrong only together
    types: tuple[str, ...] = ()  # theirs
    why: str = ""  # it was refused

    @property
    def device(self):
        return workers.worker(self.runtime)

    def is_mended(self, outputs):
        reference = truth.Reference(self.model, self.inputs)
        return reference.worst_error(outputs) <= truth.RIGHT


def cases(seed=0, runtimes=workers.RELEASES, numbers=range(GRAPHS), pretrained=PRETRAINED):
    folder = _folder(seed)
    for name, path, inputs in _models(folder, seed, numbers, pretrained):
        reference = truth.Reference(path, inputs)
        for runtime in runtimes:
            kept = folder / f"{name}.{runtime}.json"
            if not kept.exists():
                publish(kept, json.dumps(truth.facts(reference, workers.worker(runtime))).encode())
            yield Case(name, runtime, path, inputs, **json.loads(kept.read_text()))


def _folder(seed):
    """Another one after each change to the code that decides the truth."""
    sources = (Path(__file__).with_name(f"{name}.py") for name in ("graphs", "runners", "truth"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    return output_folder(workers.CACHE / f"seed{seed}-{digest[:8]}")


def _models(folder, seed, numbers, pretrained):
    for number in numbers:
        name, model, inputs = graphs.graph(seed, number)
        if not (path := folder / f"{name}.onnx").exists():
            onnx.checker.check_model(model)
            publish(path, model.SerializeToString())
        yield name, path, inputs
    for name in pretrained:
        yield name, models.model_path(name), models.inputs(name, seed=seed)
