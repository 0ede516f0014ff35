"""Trying a list of float32 nodes on the emulated device, before it is given as a remedy."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, cast

from opdiff.core.dtypes import BY_NAME
from opdiff.core.errors import OpdiffError
from opdiff.core.run import ModelFiles
from opdiff.diagnosis.mending import Build, Request

if TYPE_CHECKING:
    from opdiff.replay.model import Model
    from opdiff.replay.onnx_network import OnnxNetwork

_MOST_RUNS = 40  # after which the list is still confirmed, but may be longer than it need be


def build_of(toolchain: str | None, files: ModelFiles | None, model: Model | None) -> Build:
    """Only an ONNX model can be emulated."""
    if model is None or not (files and files.path.lower().endswith(".onnx")):
        return Build(toolchain)
    return Build(toolchain, partial(_confirmed, model))


def _confirmed(model: Model, request: Request) -> Sequence[str] | None:
    from opdiff.emulation.emulator import Emulator
    from opdiff.emulation.prediction import mend

    given = {name: model.reference(name) for name in model.network.inputs}
    if not all(given.values()):
        return None
    with suppress(OpdiffError):  # the emulator cannot compile every model
        inputs = {name: tensor.read() for name, tensor in given.items() if tensor}
        emulator = Emulator(
            cast("OnnxNetwork", model.network).model,
            inputs,
            BY_NAME[request.precision],
            overflow="inf" if request.makes_inf else "saturate",
            fusion="basic",  # the worse case
            keep=request.wide,
        )
        return mend(emulator, request.suspects, _MOST_RUNS) or None
    return None
