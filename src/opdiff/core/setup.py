"""How a PyTorch run was set up, as far as its tensors do not show it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from opdiff.core.calls import Scalar


class Miscompiled(NamedTuple):
    """A module whose results under torch.compile are not its eager ones."""

    module: str
    type: str
    error: float | None  # relative; None for NaN, inf or another shape
    is_backward: bool


class Compilation(NamedTuple):
    """What became of the compiled code, which runs eagerly while it is recorded or checked."""

    tried: int = 0  # calls that were run both ways afterwards
    untried: int = 0
    faults: tuple[Miscompiled, ...] = ()


class Setup(NamedTuple):
    settings: Mapping[str, Scalar] = {}  # those of `frameworks/torch_settings.py`
    compilation: Compilation = Compilation()
