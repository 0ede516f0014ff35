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

import numpy as np

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.devices.children import Host
from opdiff.devices.exchange import without_objects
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
        folder = self._script.parent
        names = _put(folder, inputs)
        names, seconds = self._device.host.call("run", script=self._script, names=names)
        return Ran(_taken(folder, names), seconds)

    def passes(self) -> Sequence[str]:
        return self._device.passes(self._script)


def _put(folder: Path, arrays: Arrays) -> list[str]:
    """As plain files, which are read several times faster than an archive."""
    for number, array in enumerate(arrays.values()):
        np.save(folder / f"{number}.npy", without_objects(array), allow_pickle=False)
    return list(arrays)


def _taken(folder: Path, names: Sequence[str]) -> Arrays:
    return {name: np.load(folder / f"{number}.npy") for number, name in enumerate(names)}


# The rest runs in the child.


@functools.lru_cache(maxsize=1)  # a search makes many builds, and each holds all the weights
def _built(script: str) -> Callable[[Arrays], Arrays]:
    return runpy.run_path(script)["run"]


def build(script: str) -> None:
    _built(script)


def run(script: str, names: Sequence[str]) -> tuple[list[str], float]:
    """Replace the inputs beside the script by the outputs."""
    folder = Path(script).parent
    model, inputs = _built(script), _taken(folder, names)
    start = time.perf_counter()
    outputs = model(inputs)
    seconds = time.perf_counter() - start
    return _put(folder, outputs), seconds
