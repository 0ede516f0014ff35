"""Handing the tensors of each module's call, and later their gradients, to a step's statistics."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch

from opdiff.formats.run_log import TURNS
from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_gradients import Gradients, Tap, next_node_number
from opdiff.frameworks.torch_products import ProductCall
from opdiff.frameworks.torch_settings import autocast_of
from opdiff.frameworks.torch_statistics import StepStatistics

_MOST_SLOTS = 4  # of a call's tensors; the others are caches and the like


class CallWatcher:
    """For one step. `parents` are the modules that call others, as far as earlier steps show."""

    def __init__(self, statistics: StepStatistics, parents: set[str]) -> None:
        self._statistics, self._parents, self._gradients = statistics, parents, Gradients()
        self._entered = 0  # calls so far
        # By module: the call that this step checks, and whether checkpointing repeated it.
        self._products: dict[str, tuple[ProductCall | None, bool]] = {}

    def add(self, kind: str, name: str, tensors: Any) -> None:
        for slot, tensor in enumerate(islice(values.tensors_in(tensors), _MOST_SLOTS)):
            self._statistics.add(kind, name, slot, tensor)

    def around(
        self, name: str, module: Any, args: Any, kwargs: Any, call: Callable[[], Any]
    ) -> Any:
        given = {} if name in self._parents else _taps((args, kwargs))
        first_node = next_node_number()
        self._entered = entered = self._entered + 1
        result = call()
        if not values.is_in_backward():  # or else activation checkpointing is repeating it
            self.add("forward", name, result)
        if self._entered > entered:  # its graph may be large, so it is not searched
            self._parents.add(name)
            return result
        product = self._product(name, module, args, result)
        made = [*_taps(result).values()] if given or product else []
        if product:
            check = partial(self._statistics.add_product, name, product)
            check("forward", result)
            for tap in made:
                self._gradients.watch_total(tap, product.receive)
            if module.weight.requires_grad:
                self._gradients.watch_weight(module.weight, partial(check, "gradient"))
        self._gradients.watch_shares(given, made, first_node, partial(self._arrive, name, product))
        return result

    def close(self) -> None:
        self._gradients.close()

    def _product(self, name: str, module: Any, args: Any, result: Any) -> ProductCall | None:
        """Of a layer's first call with a graph, if it is its turn. Each run has the same turns."""
        turn, wait = divmod(self._statistics.number + zlib.crc32(name.encode()), TURNS)
        if wait or not torch.is_grad_enabled():
            return None
        if name in self._products:
            first, was_repeat = self._products[name]
            if first and was_repeat == values.is_in_backward():
                first.share_weight()
            return None
        with values.unwatched():
            product = ProductCall.of(module, args, result, turn)
        self._products[name] = product, values.is_in_backward()
        return product

    def _arrive(self, name: str, product: ProductCall | None, slot: int, gradient: Any) -> None:
        self._statistics.add("backward", name, slot, gradient)
        if product:
            self._statistics.add_product(name, product, "backward", gradient)


def _taps(tensors: Any) -> dict[int, Tap]:
    """Autocast casts a leaf once for all the modules that read it, which mixes up their shares."""
    with torch._C.DisableTorchFunction():
        return {
            slot: tap
            for slot, x in enumerate(values.tensors_in(tensors))
            if (tap := Tap.of(x)) and not (x.is_leaf and autocast_of(x.device.type))
        }
