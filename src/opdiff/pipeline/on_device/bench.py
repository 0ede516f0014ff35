"""A device at work. Each build gets a folder, each run is checked, and both are counted."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from opdiff.core.device_run import Attempt
from opdiff.core.dtypes import BY_NAME
from opdiff.core.messages import Message
from opdiff.devices.children import DeviceFailed, DeviceHung, lacking_outputs
from opdiff.devices.protocol import Arrays, BuildOptions, Built, Device, DeviceDumps, Ran, Source
from opdiff.pipeline.on_device.subject import shapes_of

Announce = Callable[[str], None]  # is told each step as it starts


class Bench:
    def __init__(self, device: Device, announce: Announce | None = None) -> None:
        self.device, self.announce = device, announce or (lambda step: None)
        self.builds = self.runs = 0
        self.attempts: list[Attempt] = []

    @contextmanager
    def built(self, source: Source, options: BuildOptions) -> Iterator[Built]:
        self.builds += 1
        with (
            tempfile.TemporaryDirectory(prefix="opdiff-") as folder,
            closing(self.device.build(source, options, Path(folder))) as built,
        ):
            yield built

    def run(self, built: Built, source: Source, inputs: Arrays) -> Ran:
        self.runs += 1
        ran = built.run(inputs)
        return ran._replace(outputs=self._complete(ran.outputs, source.outputs))

    def dump(
        self, built: Built, source: Source, inputs: Arrays, folder: Path
    ) -> DeviceDumps | None:
        if not (dumps := built.dump(inputs, folder)):
            return None
        self.runs += 1
        return dumps._replace(outputs=self._complete(dumps.outputs, source.outputs))

    def try_copy(
        self,
        save: Callable[[Path], None],
        outputs: Sequence[str],
        options: BuildOptions,
        inputs: Arrays,
        attempt: Attempt,
    ) -> Arrays | None:
        """Build an ONNX model that opdiff made, and run it once.

        A device may well refuse such a model. Then this gives None, and notes it as `attempt`.
        """
        with tempfile.TemporaryDirectory(prefix="opdiff-") as folder:
            save(path := Path(folder, "model.onnx"))
            source = Source(path, "onnx", shapes_of([inputs]), tuple(outputs), is_original=False)
            try:
                with self.built(source, options) as built:
                    return self.run(built, source, inputs).outputs
            except DeviceHung:
                raise
            except DeviceFailed as error:
                self.attempts.append(replace(attempt, outcome="failed", error=error.message))
                return None

    def note(self, attempt: Attempt, is_wrong: bool) -> None:
        self.attempts.append(replace(attempt, outcome="wrong" if is_wrong else "right"))

    def _complete(self, outputs: Arrays, names: Sequence[str]) -> Arrays:
        device = self.device.name
        if lacking := lacking_outputs(device, outputs, names):
            raise DeviceFailed(lacking)
        arrays = {name: np.asarray(outputs[name]) for name in names}
        if odd := [name for name, array in arrays.items() if array.dtype.name not in BY_NAME]:
            raise DeviceFailed(Message("device.not_numbers", device=device, names=odd))
        return arrays
