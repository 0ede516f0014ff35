"""The user's step, with the device's tensors put in at the edge of every module.

So each stretch of code, forward and backward, starts from what the device had, and what it
computes is the device's result less the device's own error.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from opdiff.core.calls import unwrapped
from opdiff.core.dtypes import Array
from opdiff.core.graph import Port
from opdiff.core.optypes import Trait
from opdiff.core.run import Run
from opdiff.formats import calls
from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_recorder import hooked, weights_of
from opdiff.frameworks.torch_state import restoring
from opdiff.pairing.recordings import row_order
from opdiff.replay.rounding import Rounding
from opdiff.replay.runners.pytorch import kernels
from opdiff.replay.runners.pytorch.formulas import Key

Step = Callable[[Any], object]
Report = Callable[[Port, Array, Trait], None]


def run_forced(model: Any, step: Step, device: Run, rounding: Rounding, report: Report) -> None:
    with restoring(model), ExitStack() as undo:
        forcing = _Forcing(model, device, kernels.Rounder(model, rounding), report, undo)
        hooks = (forcing.enter, forcing.leave), (forcing.before_step, forcing.after_step)
        with hooked(model, *hooks), forcing.kernels:
            step(model)
        forcing.finish()


class _Swap(torch.autograd.Function):  # type: ignore[misc]
    """Another value goes forward, and its gradient comes back to the one that it replaced."""

    @staticmethod
    def forward(context: Any, tensor: Any, make: Callable[[], Any]) -> Any:
        context.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient, None


@dataclass
class _OpenCall:
    name: str
    is_repeat: bool = False
    order: Array | None = None  # of our rows, that gives the device's
    sorted_rows: tuple[Array, Array] | None = None  # both sides' input, where a sort made it
    # For each tensor that was handed in: the caller's, the module's, and the latter's version.
    given: dict[int, tuple[Any, Any, int | None]] = field(default_factory=dict)


class _Forcing:
    def __init__(
        self, model: Any, device: Run, watcher: kernels.Rounder, report: Report, undo: ExitStack
    ) -> None:
        self.kernels, self._device, self._report, self._undo = watcher, device, report, undo
        self._is_wrapped = any(unwrapped(record.name) != record.name for record in device.ops)
        self._open: list[_OpenCall] = []
        self._done: dict[str, list[_OpenCall]] = {}  # by module
        self._counts: Counter[tuple[str, Callable[[str, int], str]]] = Counter()
        self._weights = {self._spelled(name): x for name, x in weights_of(model).items()}
        self._pending: set[str] = set()  # weights with a gradient that no total has taken in
        for name, weight in self._weights.items():
            if (recorded := self._recorded(Key(name), weight)) is not None:
                weight.data.copy_(torch.from_numpy(recorded))
            if weight.requires_grad:
                self._hook(weight, partial(self._weight_gradient, name))

    def enter(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = self._spelled(name), values.in_order(args, kwargs)
        tensors = list(values.tensors_in(given))
        if self._open and calls.module_of(self._open[-1].name) == name and not self._is_wrapped:
            self._open.append(self._open[-1])  # within its wrapper, which stands for it
            return None
        call = self._repeated(name, tensors) or self._new(name, tensors)
        self._open.append(call)
        for slot, tensor in enumerate(tensors):
            if not call.is_repeat:
                self._note(Port(f"{call.name}.input{slot}", 0), tensor, call.order)
            if id(tensor) not in call.given:
                swapped = self._swapped(Key(call.name, slot, "inputs"), tensor, call.order)
                call.given[id(tensor)] = tensor, swapped, values.version(swapped)
                backward = calls.backward_of(call.name)
                ports = [Port(backward, k) for k, x in enumerate(tensors) if x is tensor]
                self._hook(swapped, partial(self._gradient, ports, Key(*ports[0]), call))
        return values.with_tensors(given, lambda tensor: call.given[id(tensor)][1])

    def leave(self, module: Any, args: Any, result: Any) -> Any:
        call = self._open.pop()
        if self._open and self._open[-1] is call:
            return None
        tensors, swapped = list(values.tensors_in(result)), {}
        for original, given, version in call.given.values():
            if values.version(given) == version:
                swapped[id(given)] = original  # should it be handed back, as by Identity
            elif not any(given is x for x in tensors) or not original.requires_grad:
                original.copy_(given)  # the caller may rely on a change in place
        for slot, tensor in enumerate(tensors):
            if not call.is_repeat:
                self._note(Port(call.name, slot), tensor, call.order)
            if id(tensor) not in swapped:
                swapped[id(tensor)] = self._swapped(Key(call.name, slot), tensor, call.order)
                ports = [
                    Port(f"{call.name}.grad{k}", 0) for k, x in enumerate(tensors) if x is tensor
                ]
                received = Key(calls.backward_of(call.name), slot, "inputs")
                self._hook(tensor, partial(self._gradient, ports, received, call))
        call.given.clear()
        return values.with_tensors(result, lambda tensor: swapped[id(tensor)])

    def before_step(self, optimiser: Any, *_: object) -> None:
        for name, weight in self._stepped(optimiser):
            self._set(self._next(name, calls.total_name), weight.grad)
            self._pending.discard(name)

    def after_step(self, optimiser: Any, *_: object) -> None:
        for name, weight in self._stepped(optimiser):
            update = self._next(name, calls.update_name)
            for key, value in optimiser.state.get(weight, {}).items():
                if isinstance(value, torch.Tensor) and value.ndim:
                    self._set(f"{update}.{key}", value)
            self._set(update, weight)

    def finish(self) -> None:
        for name in self._pending:
            if (weight := self._weights[name]).grad is not None:
                self._note(Port(self._next(name, calls.total_name), 0), weight.grad)
            self._note(Port(self._next(name, calls.update_name), 0), weight)

    def _spelled(self, name: str) -> str:
        return name if self._is_wrapped else unwrapped(name)

    def _next(self, name: str, naming: Callable[[str, int], str]) -> str:
        self._counts[name, naming] += 1
        return naming(name, self._counts[name, naming] - 1)

    def _stepped(self, optimiser: Any) -> list[tuple[str, Any]]:
        own = {id(x) for group in optimiser.param_groups for x in group["params"]}
        return [
            (name, x) for name, x in self._weights.items() if id(x) in own and x.grad is not None
        ]

    def _new(self, module: str, tensors: list[Any]) -> _OpenCall:
        call = _OpenCall(self._next(module, calls.forward_name))
        self._done.setdefault(module, []).append(call)
        if tensors and self._open and self.kernels.made_by(tensors[0]) & Trait.RANKS:
            recorded = self._recorded(Key(call.name, 0, "inputs"), tensors[0])
            if recorded is not None:
                call.sorted_rows = recorded, _array(tensors[0]).copy()
                call.order = row_order([call.sorted_rows])
        return call

    def _repeated(self, module: str, tensors: list[Any]) -> _OpenCall | None:
        """Activation checkpointing computes a call again: the latest with these inputs."""
        if not (values.is_in_backward() and (earlier := self._done.get(module))):
            return None

        def distance(call: _OpenCall) -> float:
            recorded = self._recorded(Key(call.name, 0, "inputs"), tensors[0]) if tensors else None
            return np.inf if recorded is None else np.abs(recorded - _array(tensors[0])).sum()

        call = min(reversed(earlier), key=distance)
        return replace(call, is_repeat=True, given={})

    def _recorded(self, key: Key, tensor: Any, order: Array | None = None) -> Array | None:
        """The device's values for `tensor`, in our order of rows."""
        recorded = key.tensor(self._device)
        if not (recorded and recorded.shape == tensor.shape and values.dtype_of(tensor)):
            return None
        if tensor.layout is not torch.strided:
            return None
        return _rows(recorded.read(), None if order is None else np.argsort(order))

    def _note(self, port: Port, tensor: Any, order: Array | None = None) -> None:
        if Key(*port).tensor(self._device) and values.dtype_of(tensor):
            with values.unwatched():
                self._report(port, _rows(_array(tensor), order), self.kernels.made_by(tensor))

    def _swapped(self, key: Key, tensor: Any, order: Array | None) -> Any:
        recorded = self._recorded(key, tensor, order)

        def make() -> Any:
            if recorded is None:
                return tensor.clone()
            with values.unwatched():
                return values.like(recorded, tensor)

        if recorded is None and not tensor.requires_grad:
            return tensor
        return _Swap.apply(tensor, make)

    def _hook(self, tensor: Any, hook: Callable[[Any], Any]) -> None:
        if tensor.requires_grad:
            self._undo.callback(tensor.register_hook(hook).remove)

    def _gradient(self, ports: list[Port], key: Key, call: _OpenCall | None, gradient: Any) -> Any:
        """`ports` is emptied, as only the first backward pass to arrive was recorded."""
        if gradient is None or not ports:
            return None
        rows = call.sorted_rows if call and key.direction == "inputs" else None
        if call and rows and (recorded := self._recorded(key, gradient)) is not None:
            better = row_order([rows, (recorded, _array(gradient))])
            call.order = call.order if better is None else better
        order = call.order if call else None
        while ports:
            self._note(ports.pop(), gradient, order)
        recorded = self._recorded(key, gradient, order)
        with values.unwatched():
            return None if recorded is None else values.like(recorded, gradient)

    def _weight_gradient(self, name: str, gradient: Any) -> Any:
        if gradient is None:
            return None
        self._pending.add(name)
        op = self._next(name, calls.gradient_name)
        return self._gradient([Port(op, 0)], Key(op), None, gradient)

    def _set(self, op: str, tensor: Any) -> None:
        self._note(Port(op, 0), tensor)
        if (recorded := self._recorded(Key(op), tensor)) is not None:
            with values.unwatched():
                tensor.data.copy_(values.like(recorded, tensor))
            self.kernels.forget(tensor)


def _array(tensor: Any) -> Array:
    with values.unwatched():
        return values.as_array(tensor)


def _rows(array: Array, order: Array | None) -> Array:
    return array[order] if order is not None and array.shape[:1] == order.shape else array
