"""A Caffe model whose layers OpenCV runs one at a time."""

from __future__ import annotations

import itertools
import re
import subprocess
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError, import_extra
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.formats import caffemodel
from opdiff.formats.escapes import quoted
from opdiff.formats.prototxt import Field, LayerText, read_network
from opdiff.frameworks import opencv_worker
from opdiff.frameworks.inputs import Extents, Input
from opdiff.frameworks.model_files import caffe_files

_OWN_CAFFE = Message("frameworks.own_caffe")


class CaffeModel:
    """A top is known by its layer and number, so it does not matter which layers work in place."""

    def __init__(self, path: Path, weights: Path | None) -> None:
        import_extra("cv2", "caffe")
        self.path, self._weights = caffe_files(path, weights)
        self._network = read_network(self.path)
        if not self._weights.is_file():
            raise OpdiffError(Message("frameworks.no_caffemodel", path=self._weights))
        wiring, root = list(self._network.wiring()), self._network.root
        self.layers = [(layer, ports) for layer, ports in wiring if layer.type != "Input"]
        self.fed = {name: Port(name, 0) for name in root.texts("input")}  # by blob
        self.inputs = _declared(root.texts("input"), root, "input_shape")
        for layer in (layer for layer, _ in wiring if layer.type == "Input"):
            self.fed |= {top.text: Port(layer.name, slot) for slot, top in enumerate(layer.tops)}
            self.inputs += _declared(layer.block.texts("top"), layer.block, "input_param", "shape")
        self._names = Counter([*root.texts("input"), *(layer.name for layer, _ in wiring)])
        if twice := [name for name, count in self._names.items() if count > 1]:
            raise OpdiffError(
                Message(
                    "frameworks.layer_named_twice", path=self.path, name=twice[0], advice=_OWN_CAFFE
                )
            )
        if not self.inputs:
            raise OpdiffError(Message("frameworks.no_caffe_input", path=self.path))
        self.blobs = caffemodel.read_blobs(self._weights)
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[bytes] | None = None

    def input_port(self, blob: str) -> Port:
        """An input is named after its blob, unless a layer has that name."""
        return self.fed[blob] if blob in self._names else Port(blob, 0)

    def run(
        self, layer: LayerText, bottoms: Sequence[Array], blobs: Sequence[Array]
    ) -> list[Array]:
        """The layer's tops, or the first few if OpenCV does not compute them all."""
        reads = [f"bottom{slot}" for slot in range(len(bottoms))]
        tops = [f"top{slot}" for slot in range(len(layer.tops))]
        fields = zip([*layer.bottoms, *layer.tops], reads + tops, strict=True)
        edits = [(field.span, quoted(name)) for field, name in fields]
        edits += [(field.span, '"top0"') for field in layer.block.each("name")]
        text = "".join(f'input: "{name}"\n' for name in reads).encode()
        text += self._network.edited(edits, layer.block.span)
        files = [np.frombuffer(x, np.uint8) for x in (text, caffemodel.encode({"top0": blobs}))]
        said, results = self._ask(reads, tops, files + [np.asarray(x, "f4") for x in bottoms])
        if said:
            raise OpdiffError(
                Message(
                    "frameworks.layer_fails",
                    path=self.path,
                    layer=layer.name,
                    type=layer.type,
                    cause=said,
                    weights=self._weights,
                    advice=_OWN_CAFFE,
                )
            )
        return results[: len(tops)]

    def _ask(
        self, reads: list[str], tops: list[str], arrays: list[Array]
    ) -> tuple[str, list[Array]]:
        """What OpenCV complained of, or its results."""
        with self._lock:
            if self._worker is None:
                pipe, command = subprocess.PIPE, [sys.executable, opencv_worker.__file__]
                self._worker = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
                )
                weakref.finalize(self, _stop, self._worker)
            try:
                assert self._worker.stdin
                opencv_worker.send(self._worker.stdin, [reads, tops], arrays)
                said, results = opencv_worker.receive(self._worker.stdout)
            except (EOFError, OSError):
                self._worker = None
                return Message("frameworks.crashed"), []
        if said is None:
            return "", list(results)
        words = re.sub(r"^\(-?\d+:.*?\) |in function '.*?'|\n>", " ", said.rpartition("rror: ")[2])
        return " ".join(words.split())[:200] or Message("frameworks.crashed"), []


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), worker:
        worker.kill()


def _declared(names: list[str], block: Field, *keys: str) -> list[Input]:
    shapes = [shape.texts("dim") for shape in block.each(*keys)]
    dims = block.texts("input_dim")
    shapes += [dims[start : start + 4] for start in range(0, len(dims), 4)]
    if len(shapes) == 1:
        shapes *= len(names)
    inputs = []
    for name, shape in itertools.zip_longest(names, shapes[: len(names)]):
        # The batch in a deploy file is a placeholder, which compilers and users override.
        known = shape and all(re.fullmatch("[0-9]{1,12}", extent) for extent in shape)
        extents: Extents | None = ("N", *map(int, shape[1:])) if known else None
        inputs.append(Input(name, np.dtype(np.float32), extents))
    return inputs
