"""What a device provides. All that is above this is written once, for every device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape

Arrays = Mapping[str, Array]  # by the model's own names
BuildOption = Literal["keep_float32", "keep_unquantised", "passes_off", "arguments"]

TIME_LIMIT = 1800.0  # seconds for one build or run; ATC takes many minutes over a large model


class BuildOptions(NamedTuple):
    precision: str | None = None  # None is the device's default
    keep_float32: tuple[str, ...] = ()  # nodes, as `OnnxModel` names them
    keep_unquantised: tuple[str, ...] = ()  # nodes
    passes_off: tuple[str, ...] = ()  # of `Built.passes`
    arguments: tuple[str, ...] = ()  # the user's own, passed on as they are


class Source(NamedTuple):
    """A model to build."""

    path: Path
    framework: str  # "onnx", "tensorflow" or "caffe"
    shapes: tuple[Mapping[str, Shape], ...]  # of the inputs, in order; each distinct set to be run
    outputs: tuple[str, ...]  # in the model's order
    weights: Path | None = None  # Caffe's
    is_original: bool = True  # False for a copy that opdiff changed, which no ready build fits

    def absolute(self) -> Source:
        """With paths that hold in any folder, as a saved recipe needs."""
        weights = self.weights and self.weights.absolute()
        return self._replace(path=self.path.absolute(), weights=weights)


class BuildRecipe(NamedTuple):
    """How users make the same build without opdiff."""

    command: tuple[str, ...]  # to be run in the folder that holds `files`; empty if there is none
    files: Mapping[str, bytes]  # by name


class Ran(NamedTuple):
    outputs: Arrays
    seconds: float  # the device's own time, without loading and copying where it can tell


class DeviceDumps(NamedTuple):
    """A run with the device's own dumps on, as `compare` takes it."""

    outputs: Arrays
    folder: Path
    graph: Path | None
    quant_rules: Path | None = None


class Built(ABC):
    """A model that is ready to run. Every failure of the device is an `OpdiffError`."""

    @abstractmethod
    def run(self, inputs: Arrays) -> Ran:
        """Run it with nothing watched."""

    def dump(self, inputs: Arrays, folder: Path) -> DeviceDumps | None:
        """Run it with every operator dumped into the empty `folder`.

        None if the device has no dumps. It is then watched through outputs added to the model.
        """
        return None

    def passes(self) -> Sequence[str]:
        """The fusion passes that may have changed this model, and can be turned off."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Release what it holds."""


class Device(ABC):
    name: str  # as `--device` spells it
    frameworks: tuple[str, ...] = ("onnx",)
    precisions: tuple[str, ...] = ()  # that can be asked for
    default_precision: str | None = None  # None if only its results can show it
    supports: frozenset[BuildOption] = frozenset()
    toolchain: str | None = None  # whose words the remedies use: one of `options.TOOLCHAINS`

    @abstractmethod
    def build(self, source: Source, options: BuildOptions, folder: Path) -> Built:
        """Compile `source`. All that it writes goes into the empty `folder`."""

    def recipe(self, source: Source, options: BuildOptions) -> BuildRecipe:
        return BuildRecipe((), {})

    def caveats(self, options: BuildOptions) -> Sequence[str]:
        """What a right result of this build does not show."""
        return ()

    def close(self) -> None:  # noqa: B027
        """End its child processes."""
