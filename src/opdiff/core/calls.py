"""A framework's calls of modules and functions, as a dump describes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

Phase = Literal["forward", "backward", "parameters_grad"]
Scalar = bool | int | float | str

# What DDP, torch.compile, FSDP and activation checkpointing put around a module.
_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


class Call(NamedTuple):
    module: str | None  # its path in the model; None for a function
    phase: Phase
    parent: str | None = None  # the name of the call within which it ran
    arguments: Mapping[str, Scalar] = {}  # that are no tensors, by keyword or position
    first_weight: int | None = None  # the input slot from which the module's parameters follow
    source: str | None = None  # the line that made the call


def unwrapped(path: str) -> str:
    """A module's path, as it is without the wrappers of distributed training."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)
