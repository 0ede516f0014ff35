"""Every top of a Caffe network, computed by OpenCV."""

from __future__ import annotations

import itertools
import json
import re
import subprocess
import sys
import tempfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError, import_extra
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.formats.prototxt import Field, Span, quoted, read_network
from opdiff.formats.recording import Entry, Recording, unusable
from opdiff.frameworks.inputs import Extents, Input

# OpenCV names these after their top, and every other layer after itself.
_NAMED_BY_TOP = frozenset({"Convolution", "CONVOLUTION"})


class CaffeCapture:
    framework = "caffe"

    def __init__(self, path: Path, weights: Path | None) -> None:
        import_extra("cv2", "caffe")
        if path.suffix.lower() == ".caffemodel":
            path, weights = weights or path.with_suffix(".prototxt"), path
        self._network = read_network(path)
        self._weights = weights or path.with_suffix(".caffemodel")
        if not self._weights.is_file():
            raise OpdiffError(Message("frameworks.no_caffemodel", path=self._weights))
        self._wiring = list(self._network.wiring())
        fed = [layer for layer, _ in self._wiring if layer.type == "Input"]
        self._layers = [(layer, ports) for layer, ports in self._wiring if layer.type != "Input"]
        root = self._network.root
        self._fed = {name: Port(name, 0) for name in root.texts("input")}
        self._fed |= {
            t.text: Port(layer.name, k) for layer in fed for k, t in enumerate(layer.tops)
        }
        self.inputs = _declared(root.texts("input"), root, "input_shape")
        for layer in fed:
            self.inputs += _declared(layer.block.texts("top"), layer.block, "input_param", "shape")
        names = Counter([*root.texts("input"), *(layer.name for layer, _ in self._wiring)])
        if twice := [name for name, count in names.items() if count > 1]:
            raise OpdiffError(
                Message(
                    "frameworks.layer_named_twice",
                    path=path,
                    name=twice[0],
                    advice=Message("frameworks.own_caffe"),
                )
            )
        if not self.inputs:
            raise OpdiffError(Message("frameworks.no_caffe_input", path=path))
        tops = (Port(layer.name, k) for layer, _ in self._layers for k in range(len(layer.tops)))
        ports = itertools.chain(self._fed.values(), tops)
        self._blobs = {port: f"opdiff_blob_{number}" for number, port in enumerate(ports)}

    def write(self, feeds: Mapping[str, Array], recording: Recording) -> None:
        fed: dict[str, dict[int, Entry]] = {}
        layer_names = {layer.name for layer, _ in self._wiring}
        for blob, port in self._fed.items():
            # Tools name an input after its layer or after its blob, so it is listed as both.
            name = port if blob in layer_names else Port(blob, 0)
            entry = recording.save(*name, feeds[blob])
            for op, slot in (name, port):
                fed.setdefault(op, {})[slot] = entry
        for op, entries in fed.items():
            recording.add(op, "Data", entries)
        with tempfile.TemporaryDirectory(prefix=".opdiff-", dir=recording.folder) as scratch:
            self._run(Path(scratch), feeds)
            for layer, producers in self._layers:
                outputs = {}
                for slot in range(len(layer.tops)):
                    file = Path(scratch, f"{self._blobs[Port(layer.name, slot)]}.npy")
                    if file.exists():
                        outputs[slot] = recording.save(layer.name, slot, np.load(file))
                        file.unlink()
                    else:
                        outputs[slot] = unusable(
                            Message("frameworks.no_top", slot=slot, layer=layer.name)
                        )
                recording.add(layer.name, layer.type, outputs, producers)

    def _run(self, scratch: Path, feeds: Mapping[str, Array]) -> None:
        for name, port in self._fed.items():
            np.save(scratch / f"{self._blobs[port]}.npy", feeds[name])
        failure = cache(partial(self._failure, scratch))
        total = len(self._layers)
        if failure(total) is None:
            return
        # OpenCV seldom names the layer, so find the shortest network that fails.
        count = bisect_left(range(total), True, key=lambda count: failure(count) is not None)
        if not count:
            raise OpdiffError(
                Message(
                    "frameworks.bad_caffemodel",
                    path=self._weights,
                    cause=failure(0),
                    network=self._network.path,
                )
            )
        layer, _ = self._layers[count - 1]
        raise OpdiffError(
            Message(
                "frameworks.layer_fails",
                path=self._network.path,
                layer=layer.name,
                type=layer.type,
                cause=failure(count),
                weights=self._weights,
                advice=Message("frameworks.own_caffe"),
            )
        )

    def _failure(self, scratch: Path, count: int) -> str | None:
        """Run the first `count` layers. Returns what OpenCV said if it could not."""
        layers = []
        for layer, _ in self._layers[:count]:
            blobs = [self._blobs[Port(layer.name, slot)] for slot in range(len(layer.tops))]
            if layer.type in _NAMED_BY_TOP:
                layers += [(blob, [blob]) for blob in blobs]
            elif blobs:
                layers.append((layer.name, blobs))
        job = {"inputs": [self._blobs[port] for port in self._fed.values()], "layers": layers}
        (scratch / "job.json").write_text(json.dumps(job), "ascii")
        (scratch / "net.prototxt").write_bytes(self._with_own_blobs(count))
        command = [sys.executable, str(Path(__file__).with_name("opencv_worker.py"))]
        done = subprocess.run([*command, scratch, self._weights], capture_output=True, check=False)
        if not done.returncode:
            return None
        said = done.stderr.decode(errors="replace").rpartition("rror: ")[2]
        said = re.sub(r"^\(-?\d+:.*?\) |in function '.*?'|\n>", " ", said)
        return " ".join(said.split())[:200] or Message("frameworks.crashed")

    def _with_own_blobs(self, count: int) -> bytes:
        """The first `count` layers, with a blob for each top so that none is in place."""
        network = self._network
        edits: list[tuple[Span, str]] = [
            (field.span, quoted(self._blobs[Port(field.text, 0)]))
            for field in network.root.each("input")
        ]
        dropped = {layer.block.span for layer in network.layers if layer.only_trains}
        dropped.update(layer.block.span for layer, _ in self._layers[count:])
        edits += [(span, "") for span in dropped]
        for layer, producers in self._wiring:
            if layer.block.span not in dropped:
                ports = [*producers, *(Port(layer.name, slot) for slot in range(len(layer.tops)))]
                fields = zip([*layer.bottoms, *layer.tops], ports, strict=True)
                edits += [(field.span, quoted(self._blobs[port])) for field, port in fields]
        return network.edited(edits).removeprefix("\ufeff".encode())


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
