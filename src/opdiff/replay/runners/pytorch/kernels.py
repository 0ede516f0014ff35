"""PyTorch's operators, as the dispatcher shows them: their traits, and a draw of their rounding."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from opdiff.core.optypes import Trait, traits
from opdiff.frameworks.torch_values import as_array, dtype_of, like, local, tensors_in, with_tensors
from opdiff.replay.rounding import Rounding

# What a tensor inherits from the operators that made it.
_INHERITED = Trait.MATRIX | Trait.APPROXIMATED | Trait.NEAR_ONE | Trait.CHOOSES | Trait.RANDOM


_LARGE = 1 << 16  # elements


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
        is_off |= "keep_prob" in names and given.get("keep_prob", 1) == 1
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


def outputs(function: Any, args: Any, kwargs: Any, result: Any) -> list[Any]:
    """What it returned, and what else it changed."""
    found = list(tensors_in(result))
    return found + [x for x in written(function, args, kwargs) if not any(x is y for y in found)]


def parts(function: Any, args: Any, kwargs: Any) -> Iterator[tuple[int | None, tuple[Any, Any]]]:
    """An optimiser's operators take lists of all the weights. Each place in them is a part."""
    is_listwise = function.__name__.startswith(("_foreach_", "_fused_")) and args
    if not (is_listwise and isinstance(args[0], list | tuple)):
        yield None, (args, kwargs)
        return
    for index in range(len(args[0])):
        own = [x[index : index + 1] if isinstance(x, list | tuple) else x for x in args]
        yield index, (own, kwargs)


def rounded(values: Any, rounding: Rounding, kind: Trait, kept: list[Any]) -> Any:
    """The arguments as a device might hold them. The tensors in `kept` stay as they are."""

    def drawn(tensor: Any) -> Any:
        is_float = tensor.is_floating_point() and tensor.layout is torch.strided
        if not (is_float and dtype_of(tensor)) or any(tensor is x for x in kept):
            return tensor
        moved = rounding(as_array(tensor), kind)
        return like(moved, tensor)

    return with_tensors(values, drawn) if rounding.step and not kind & Trait.MOVES else values


class Rounder(TorchDispatchMode):  # type: ignore[misc]
    """Rounds what each operator reads, and notes what kinds of operator made each tensor."""

    def __init__(self, model: Any, rounding: Rounding) -> None:
        super().__init__()
        self._weights = {local(x).untyped_storage().data_ptr() for x in model.parameters()}
        self._rounding, self._made_by = rounding, WeakIdKeyDictionary()

    def made_by(self, tensor: Any) -> Trait:
        is_dense = tensor.layout is torch.strided
        return self._made_by.get(tensor.untyped_storage(), Trait.NONE) if is_dense else Trait.NONE

    def _is_weight(self, tensor: Any) -> bool:
        is_large = tensor.layout is torch.strided and tensor.numel() > _LARGE
        return is_large and tensor.untyped_storage().data_ptr() in self._weights

    def forget(self, tensor: Any) -> None:
        self._made_by.pop(tensor.untyped_storage(), None)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function.is_view:
            return function(*args, **kwargs)
        kind, changed = (
            traits_of(function, args, kwargs),
            written(function, args, kwargs),
        )
        before = map(self.made_by, tensors_in((args, kwargs)))
        # An absolute error means nothing once the values are scaled, as a gradient is.
        passed = _INHERITED if kind & Trait.MOVES else _INHERITED & ~Trait.NEAR_ONE
        history = reduce(Trait.__or__, before, Trait.NONE) & passed | kind & _INHERITED
        # Large weights would take most of the time. In long sums the other factor shows the floor.
        factors = tensors_in(args) if kind & Trait.MATRIX else ()
        kept = [*changed, *(x for x in factors if self._is_weight(x))]
        args, kwargs = rounded((args, kwargs), self._rounding, kind, kept)
        result = function(*args, **kwargs)
        for tensor in tensors_in((result, changed)) if history else ():
            if tensor.layout is torch.strided:
                self._made_by[tensor.untyped_storage()] = history
        return result
