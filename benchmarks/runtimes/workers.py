"""Releases of runtimes, each in its own environment, as functions that `opdiff.run` takes."""

import atexit
import json
import select
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from benchmarks import models
from opdiff.core.files import output_folder

CACHE = models.CACHE.with_name("opdiff-runtimes")
PATIENCE = 120  # seconds for one run


class Release(NamedTuple):
    runner: str  # a function of runners.py
    packages: tuple[str, ...]


RELEASES = {
    "onnxruntime-1.15": Release("onnxruntime", ("onnxruntime==1.15.1", "numpy<2")),
    "openvino-2023.0": Release("openvino", ("openvino==2023.0.2", "numpy<2")),
    "openvino-2026.5": Release("openvino", ("openvino==2026.5.1",)),
    "mnn-3.6": Release("mnn", ("MNN==3.6.1", "numpy")),
    "opencv-4.8": Release("opencv", ("opencv-python-headless==4.8.1.78", "numpy<2")),
    "tract-0.23": Release("tract", ("tract==0.23.9",)),
}


class Refused(Exception):
    """The runtime gave no outputs: it does not take the model, or it crashed or hung."""


def _python_of(name):
    folder = output_folder(CACHE) / name
    python, installed = folder / "bin/python", folder / "installed"
    if not installed.exists():
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        packages = RELEASES[name].packages
        subprocess.run([*uv, "pip", "install", "--python", python, *packages], check=True)
        installed.touch()
    return python


class Worker:
    """One process for all of a runtime's runs, since starting it costs more than most runs."""

    def __init__(self, name):
        self.name, self.runs = name, 0
        self._process = None
        self._scratch = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, self._scratch)
        atexit.register(self._stop)

    def __call__(self, model, inputs):
        """The outputs by name of `model`, which is a path or a `ModelProto`."""
        if isinstance(model, onnx.ModelProto):
            graph, model = model.graph, self._saved(model)
        else:
            graph = onnx.load(model, load_external_data=False).graph
        fed = {info.name: inputs[info.name] for info in graph.input if info.name in inputs}
        np.savez(self._scratch / "inputs.npz", **fed)
        self.runs += 1
        if refusal := self._ask([str(Path(model).resolve()), [x.name for x in graph.output]]):
            raise Refused(f"{self.name}: {refusal}")
        with np.load(self._scratch / "outputs.npz") as outputs:
            return dict(outputs)

    def _saved(self, model):
        onnx.save(model, path := self._scratch / "model.onnx")
        return path

    def _ask(self, request):
        process = self._process = self._process or self._started()
        print(json.dumps(request), file=process.stdin, flush=True)
        is_ready = select.select([process.stdout], [], [], PATIENCE)[0]
        if answer := is_ready and process.stdout.readline():
            return json.loads(answer)
        self._stop()
        return "it crashed" if is_ready else "it hung"

    def _started(self):
        script = Path(__file__).with_name("runners.py")
        return subprocess.Popen(
            [_python_of(self.name), "-I", script, RELEASES[self.name].runner, self._scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=self._scratch,
            text=True,
        )

    def _stop(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None


worker = cache(Worker)
