"""Runtimes that are Python libraries, and run in a child process.

Each gives a script that builds the model. opdiff runs that very script, so the recipe that users
get is the build that was tested. The script defines `run(inputs)`, which returns the outputs.
"""

from __future__ import annotations

import functools
import runpy
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.devices.children import Host
from opdiff.devices.exchange import load_arrays, save_arrays
from opdiff.devices.protocol import (
    Arrays,
    BuildOptions,
    BuildRecipe,
    Built,
    Device,
    Ran,
    Source,
)

_SCRIPT = "build.py"


def settings_of(arguments: Sequence[str]) -> dict[str, str]:
    for word in arguments:
        if "=" not in word:
            raise OpdiffError(Message("device.bad_setting", word=word))
    return dict(word.split("=", 1) for word in arguments)


class HostedDevice(Device):
    def __init__(self, name: str, limit: float) -> None:
        self.name, self.host = name, Host(name, __name__, limit)

    @abstractmethod
    def script(self, source: Source, options: BuildOptions) -> str: ...

    def passes(self, script: Path) -> Sequence[str]:
        return ()

    def recipe(self, source: Source, options: BuildOptions) -> BuildRecipe:
        return BuildRecipe(("python", _SCRIPT), {_SCRIPT: self.script(source, options).encode()})

    def build(self, source: Source, options: BuildOptions, folder: Path) -> Built:
        script = folder.absolute() / _SCRIPT
        script.write_text(
            self.script(source._replace(path=source.path.absolute()), options), "utf-8"
        )
        self.host.call("build", script=script)
        return _HostedBuild(self, script)

    def close(self) -> None:
        self.host.close()


class _HostedBuild(Built):
    def __init__(self, device: HostedDevice, script: Path) -> None:
        self._device, self._script = device, script

    def run(self, inputs: Arrays) -> Ran:
        arrays = self._script.with_name("arrays.npz")
        save_arrays(arrays, inputs)
        seconds = self._device.host.call("run", script=self._script, arrays=arrays)
        return Ran(load_arrays(arrays), seconds)

    def passes(self) -> Sequence[str]:
        return self._device.passes(self._script)


# The rest runs in the child.


@functools.lru_cache(maxsize=1)  # a search makes many builds, and each holds all the weights
def _built(script: str) -> Callable[[Arrays], Arrays]:
    return runpy.run_path(script)["run"]


def build(script: str) -> None:
    _built(script)


def run(script: str, arrays: str) -> float:
    """Replace the inputs in `arrays` by the outputs."""
    model, inputs = _built(script), load_arrays(arrays)
    start = time.perf_counter()
    outputs = model(inputs)
    seconds = time.perf_counter() - start
    save_arrays(arrays, outputs)
    return seconds
