"""Emulation tries a list of float32 nodes or unquantised layers, before it is a remedy."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from opdiff.core.dtypes import BY_NAME, Array
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.remedies.mending import Build, SkipList, SkipTrial, Trial

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model

_MOST_RUNS = 40  # after which the list is still confirmed, but may be longer than it need be


def build_of(toolchain: str | None, model: Model | None) -> Build:
    if not model:
        return Build(toolchain)
    return Build(toolchain, partial(_confirmed, model), partial(_skip_list, model))


def _confirmed(model: Model, request: Trial) -> Sequence[str] | None:
    from opdiff.emulation.emulator import Emulator
    from opdiff.emulation.foreign import emulated
    from opdiff.emulation.prediction import mend

    with suppress(OpdiffError):  # the emulator cannot compile every model
        emulator = Emulator(
            emulated(model.network),
            _inputs(model),
            BY_NAME[request.precision],
            overflow="inf" if request.makes_inf else "saturate",
            fusion="basic",  # the worse case
            keep=request.wide,
        )
        return mend(emulator, request.suspects, _MOST_RUNS) or None
    return None


def _skip_list(model: Model, request: SkipTrial) -> SkipList | None:
    from opdiff.emulation.foreign import ForeignModel, emulated
    from opdiff.emulation.skipping import tested_skip_list

    with suppress(OpdiffError):
        if not isinstance(loaded := emulated(model.network), ForeignModel):
            return tested_skip_list(loaded, _inputs(model), request)
    return None


def _inputs(model: Model) -> dict[str, Array]:
    """Raises OpdiffError if the reference lacks one."""
    inputs = {}
    for name in model.network.inputs:
        if not (tensor := model.reference(name)):
            raise OpdiffError(Message("declined.input"))
        inputs[name] = tensor.read()
    return inputs
