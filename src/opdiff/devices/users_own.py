"""The user's own program, or Python function, as a device. It builds the model in each run."""

from __future__ import annotations

import os
import time
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.devices.children import Child, DeviceFailed, lacking_outputs
from opdiff.devices.exchange import load_arrays, save_arrays
from opdiff.devices.protocol import Arrays, BuildOptions, Built, Device, Ran, Source

Runner = Callable[[str, dict[str, Array]], Arrays]  # a model's path and inputs, to its outputs

# These cannot be asked for a precision. The user states the one that they work in.
_PRECISIONS = ("float32", "float16", "bfloat16", "int8")


class CommandDevice(Device):
    precisions = _PRECISIONS

    def __init__(self, command: Sequence[str], limit: float) -> None:
        if not command:
            raise OpdiffError(Message("device.no_command"))
        self._command, self._limit = list(map(os.path.expanduser, command)), limit
        # Reports are shared, and an argument may be a password.
        scripts = filter(os.path.isfile, self._command[1:2])
        self.name = " ".join(map(os.path.basename, (command[0], *scripts)))

    def build(self, source: Source, options: BuildOptions, folder: Path) -> Built:
        given, returned = folder / "inputs.npz", folder / "outputs.npz"
        command = [*self._command, *(str(x.absolute()) for x in (source.path, given, returned))]

        def run(inputs: Arrays) -> Arrays:
            save_arrays(given, inputs)
            returned.unlink(missing_ok=True)
            with closing(Child(self.name, command, self._limit)) as child:
                child.finish()
                try:
                    outputs = load_arrays(returned)
                except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                    cause = getattr(error, "strerror", None) or error
                    said = Message("device.no_outputs", device=self.name, cause=cause)
                    raise child.failure(said) from error
                if lacking := lacking_outputs(self.name, outputs, source.outputs):
                    raise child.failure(lacking)
                return outputs

        return _Timed(run)


class FunctionDevice(Device):
    """It runs in this process, with no time limit."""

    precisions = _PRECISIONS

    def __init__(self, function: Runner) -> None:
        self._function, self.name = function, getattr(function, "__name__", "function")

    def build(self, source: Source, options: BuildOptions, folder: Path) -> Built:
        def run(inputs: Arrays) -> Arrays:
            # Both ways are copied: a runtime may write into its inputs, and reuse its outputs.
            copies = {name: array.copy() for name, array in inputs.items()}
            try:
                outputs = self._function(str(source.path), copies)
                if isinstance(outputs, Mapping):
                    return {name: np.array(value) for name, value in outputs.items()}
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise DeviceFailed(
                    Message("device.refused", device=self.name, error=cause)
                ) from error
            raise DeviceFailed(Message("device.not_by_name", device=self.name))

        return _Timed(run)


class _Timed(Built):
    def __init__(self, run: Callable[[Arrays], Arrays]) -> None:
        self._run = run

    def run(self, inputs: Arrays) -> Ran:
        start = time.perf_counter()
        return Ran(self._run(inputs), time.perf_counter() - start)
