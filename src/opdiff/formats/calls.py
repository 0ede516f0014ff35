"""The names and types of the operators in a PyTorch recording."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, cast

from opdiff.core.calls import on_any_rank

FRAMEWORK = "pytorch"
ROOT = "model"
GRADIENT = "Gradient"  # a weight's, from one backward pass
TOTAL_GRADIENT = "TotalGradient"  # after accumulation, reduction and clipping
OPTIMISER_STATE = "OptimizerState"
UPDATE = "OptimizerStep"
GATHERED = "AllGather"
DRAWS = "draws_random_numbers"  # an attribute of a call
KEYWORDS = "input_keywords"  # another: each input's keyword, or "" if it was given by position
AFTER_BACKWARD = (TOTAL_GRADIENT, OPTIMISER_STATE, UPDATE)

# A call's tensors: its inputs and outputs, the gradients of those outputs and of those inputs.
Side = Literal["input", "forward", "grad", "backward"]
_NAME = re.compile(r"(.+)\.(forward|backward)\.(\d+)(?:\.(input|grad)(\d+))?")
_NUMBER = re.compile(r"\d+")  # the first in a module's path is its layer


class CallEdge(NamedTuple):
    """One tensor at the edge of one module call."""

    call: str  # the name of its forward operator
    side: Side
    slot: int


def forward_name(module: str, number: int) -> str:
    return f"{module}.forward.{number}"


def backward_of(call: str) -> str:
    return ".backward.".join(call.rsplit(".forward.", 1))


def module_of(call: str) -> str:
    return call.rsplit(".forward.", 1)[0]


def number_of(op: str) -> int:
    """Which call of its module a forward operator belongs to."""
    return int(op.rsplit(".forward.", 1)[1].partition(".")[0])


def gradient_name(weight: str, number: int) -> str:
    return f"{weight}.grad.{number}" if number else f"{weight}.grad"


def total_name(weight: str, number: int) -> str:
    return f"{weight}.grad.total.{number}"


def update_name(weight: str, number: int) -> str:
    return f"{weight}.step.{number}"


def place_of(op: str, slot: int = 0) -> CallEdge | None:
    """Where an operator's output lies. None for a weight, and for what becomes of one."""
    if not (match := _NAME.fullmatch(op)):
        return None
    module, direction, number, between, own_slot = match.groups()
    side = cast(Side, between or direction)
    return CallEdge(forward_name(module, int(number)), side, int(own_slot or slot))


def is_forward(op: str) -> bool:
    """Whether it is a module's forward call, or the code that computes an input of one."""
    place = place_of(op)
    return bool(place and place.side in ("input", "forward"))


def family_of(op: str, slot: int = 0) -> object:
    """Equal for one output in every call, in every layer and on every rank."""
    place = place_of(op, slot)
    return place and (_NUMBER.sub("", on_any_rank(module_of(place.call)), 1), *place[1:])


def implied_parents(names: Iterable[str]) -> dict[str, str]:
    """For recordings that state none. A call is listed after the calls within it."""
    places = {name: place for name in names if (place := place_of(name))}
    callers: dict[str, str] = {}
    around: list[str] = []
    for call in reversed([name for name, place in places.items() if place.side == "forward"]):
        while around and not module_of(call).startswith(f"{module_of(around[-1])}."):
            around.pop()
        if around:
            callers[call] = around[-1]
        around.append(call)
    return {
        name: caller if place.side in ("input", "forward") else backward_of(caller)
        for name, place in places.items()
        if (caller := callers.get(place.call))
    }
