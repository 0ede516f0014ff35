"""A framework's calls of modules and functions, as a dump describes them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

Phase = Literal["forward", "backward", "parameters_grad"]
Scalar = bool | int | float | str

BETWEEN_CALLS = "Functional"  # the type of the code that computes a call's input
# An attribute of that code: the slots that only stand for results of calls that were left out.
SCREENED = "screened"
# Calls before a suspect that are suspects too: reordering values changes no summary of theirs.
EARLIER = 3
# The results before a call that show how noisy the run is there: about two layers of modules.
NEARBY = 32

_MODULE = re.compile(r"(?:Module|Cell)\.(?:(.+)\.)?([^.]+)\.(forward|backward|parameters_grad)\b")
_GRADIENT = re.compile(r"\.(?:backward|parameters_grad)\b")
_RANK = re.compile(r"rank(\d+)/")
_NUMBER = re.compile(r"\d+")
# What DDP, torch.compile, FSDP and activation checkpointing put around a module.
_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


class CallRecord(NamedTuple):
    module: str | None  # its path in the model; None for a function
    phase: Phase
    arguments: Mapping[str, Scalar] = {}  # that are no tensors, by keyword or position
    first_weight: int | None = None  # the input slot from which the module's parameters follow
    members: tuple[str, ...] = ()  # the calls that were joined into this one
    keywords: Mapping[int, str] = {}  # of the input slots that were given by keyword


def unwrapped(path: str) -> str:
    """A module's path, as it is without the wrappers of distributed training."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def on_rank(name: str, rank: int) -> str:
    """An operator's name in a run that joins several ranks."""
    return f"rank{rank}/{name}"


def on_any_rank(name: str) -> str:
    return _RANK.sub("", name, 1)


def is_on_rank(name: str) -> bool:
    return _RANK.match(name) is not None


def rank_of(name: str) -> int:
    found = _RANK.match(name)
    return int(found[1]) if found else 0


def mirrored(name: str, phase: Phase, other: Phase) -> str:
    """The name of the same call in the other direction."""
    return f".{other}".join(name.rsplit(f".{phase}", 1))


def unnumbered(name: str) -> str:
    """What the same call is named in every layer."""
    return _NUMBER.sub("", name)


def is_gradient(name: str) -> bool:
    """Whether it is a call of the backward pass, or the code before one."""
    return _GRADIENT.search(name) is not None


def parsed_name(name: str) -> tuple[str | None, str, Phase]:
    """Module, type and phase, from Module.PATH.CLASS.forward.0 or Functional.linear.0.forward."""
    if found := _MODULE.match(name):
        module, kind, phase = found.groups("")
        if phase == "forward":
            return module, kind, "forward"
        if phase == "backward":
            return module, f"{kind}Backward", "backward"
        return module, "Gradient", "parameters_grad"
    words = name.rsplit(".", 3)
    return None, words[-3:][0], "backward" if words[-1] == "backward" else "forward"
