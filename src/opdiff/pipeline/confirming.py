"""Trying a list of float32 nodes on the emulated device, before it is given as a remedy."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from opdiff.core.dtypes import BY_NAME
from opdiff.core.errors import OpdiffError
from opdiff.remedies.mending import Build, Trial

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model

_MOST_RUNS = 40  # after which the list is still confirmed, but may be longer than it need be


def build_of(toolchain: str | None, model: Model | None) -> Build:
    return Build(toolchain, partial(_confirmed, model)) if model else Build(toolchain)


def _confirmed(model: Model, request: Trial) -> Sequence[str] | None:
    from opdiff.emulation.emulator import Emulator
    from opdiff.emulation.foreign import emulated
    from opdiff.emulation.prediction import mend

    given = {name: model.reference(name) for name in model.network.inputs}
    if not all(given.values()):
        return None
    with suppress(OpdiffError):  # the emulator cannot compile every model
        inputs = {name: tensor.read() for name, tensor in given.items() if tensor}
        emulator = Emulator(
            emulated(model.network),
            inputs,
            BY_NAME[request.precision],
            overflow="inf" if request.makes_inf else "saturate",
            fusion="basic",  # the worse case
            keep=request.wide,
        )
        return mend(emulator, request.suspects, _MOST_RUNS) or None
    return None
