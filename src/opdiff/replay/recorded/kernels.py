"""PyTorch's operators, as the dispatcher shows them: their traits, and a draw of their rounding."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from opdiff.core.optypes import Trait, traits
from opdiff.frameworks.torch_values import as_array, dtype_of, tensors_in, with_tensors
from opdiff.replay.rounding import Rounding


def type_of(function: Any) -> str:
    """Such as "aten.add", for all its overloads and its in-place form."""
    return str(function.overloadpacket).removesuffix("_")


@cache
def _traits(function: Any) -> Trait:
    return Trait.MOVES if function.is_view else traits(type_of(function))


def traits_of(function: Any, args: Any, kwargs: Any) -> Trait:
    kind = _traits(function)
    if torch.Tag.nondeterministic_seeded in function.tags:
        given = {each.name: value for each, value in arguments(function, args, kwargs)}
        names = {each.name for each in function._schema.arguments}
        is_off = "dropout_p" in names and not given.get("dropout_p")
        kind |= Trait.NONE if is_off or given.get("train") is False else Trait.RANDOM
    if kind & Trait.THRESHOLD and not any(x.is_floating_point() for x in tensors_in(args)):
        kind &= ~Trait.THRESHOLD  # whole numbers are not rounded
    return kind


def arguments(function: Any, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    """Each argument that was given, with its entry in the operator's schema."""
    for place, each in enumerate(function._schema.arguments):
        if place < len(args) or each.name in kwargs:
            yield each, args[place] if place < len(args) else kwargs[each.name]


def written(function: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that it changes in place."""
    if "batch_norm" in type_of(function) and not function._schema.is_mutable:
        named = arguments(function, args, kwargs)  # its schema does not say so
        return [*tensors_in([x for each, x in named if each.name.startswith("running_")])]
    if not function._schema.is_mutable:
        return []
    named = arguments(function, args, kwargs)
    return [*tensors_in([x for each, x in named if each.alias_info and each.alias_info.is_write])]


def rounded(values: Any, rounding: Rounding, kind: Trait, kept: list[Any]) -> Any:
    """The arguments as a device might hold them. The tensors in `kept` stay as they are."""

    def drawn(tensor: Any) -> Any:
        is_float = tensor.is_floating_point() and tensor.layout is torch.strided
        if not (is_float and dtype_of(tensor)) or any(tensor is x for x in kept):
            return tensor
        moved = torch.from_numpy(rounding(as_array(tensor), kind))
        return torch.empty_like(tensor).copy_(moved)

    return with_tensors(values, drawn) if rounding.step and not kind & Trait.MOVES else values
