"""Code under torch.compile: running it eagerly for a while, and noting where it was entered."""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_intercept import KeptCall, eagerly, intercepted, with_compiler
from opdiff.frameworks.torch_settings import ranks


class CompiledCall(NamedTuple):
    call: KeptCall
    backend: Any
    root: Any  # the outermost module around it
    is_enclosed: bool  # its caller was compiled, so that by itself it runs eagerly


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[Any, Any, dict[str, Any]]] = []  # the modules' calls
        self.outside: tuple[Any, types.FrameType] | None = None  # a compiled function around them


class Bypassed:
    def __init__(self) -> None:
        self.calls: dict[Any, CompiledCall | None] = {}  # None if it cannot be made again
        self._thread = _OfThread()

    @contextmanager
    def noting(self) -> Iterator[None]:
        calls = intercepted(torch.nn.Module, "__call__", self._around_call)
        with eagerly(), _entries(self._around_entry), calls:
            yield

    def _around_call(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        opened, outside = self._thread.open, self._thread.outside
        opened.append((module, args, kwargs))
        try:
            if outside and len(opened) == 1 and _is_running(outside[1]):
                self.calls.pop(id(outside[0]), None)
                self._keep(outside[0], is_enclosed=True)
            return original(module, *args, **kwargs)
        finally:
            opened.pop()

    def _around_entry(self, original: Any, callback: Any) -> Any:
        if callable(backend := callback) and not values.is_in_backward():
            while hasattr(backend, "_torchdynamo_orig_backend"):
                backend = backend._torchdynamo_orig_backend
            if self._thread.open:
                self._keep(backend, is_enclosed=False)
            else:  # unless it calls a module, there is nothing to run again
                self.calls[id(backend)], self._thread.outside = None, (backend, sys._getframe(2))
        return original(callback)

    def _keep(self, backend: Any, is_enclosed: bool) -> None:
        module, args, kwargs = self._thread.open[-1]
        if module in self.calls:
            return
        self.calls[module] = None
        if ranks() == 1:  # or the other ranks would have to take part
            try:
                call = KeptCall.of(module, args, kwargs)
            except (TypeError, RuntimeError):  # an argument cannot be copied
                return
            self.calls[module] = CompiledCall(call, backend, self._thread.open[0][0], is_enclosed)


@contextmanager
def bypassing() -> Iterator[Bypassed]:
    """Dynamo would trace our hooks, or give up on the code for good beside a dispatch mode."""
    found = Bypassed()
    with with_compiler(found.noting):
        yield found


@contextmanager
def insisting() -> Iterator[None]:
    """Raises if compiled code ran uncompiled, as within another block. It would pass for sound."""
    refused = []

    def around(original: Any, callback: Any) -> Any:
        if not (chosen := original(callback)) and callable(callback):
            refused.append(callback)
        return chosen

    with _entries(around):
        yield
    if refused:
        raise RuntimeError("the compiler is turned off")


def compiled_alone(module: Any, backend: Any) -> Callable[..., Any]:
    """Dynamo keeps its graphs with the code. New code leaves the user's own as it was."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return torch.compile(call, backend=backend, dynamic=False)


def calls_within(call: KeptCall) -> list[KeptCall]:
    """The first call of each module that this call makes itself."""
    found: dict[Any, KeptCall] = {}
    depth = 0

    def around(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if depth == 1 and module not in found:
            found[module] = KeptCall.of(module, args, kwargs)
        depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            depth -= 1

    with eagerly(), intercepted(torch.nn.Module, "__call__", around):
        call.again()
    return list(found.values())


def results_of(call: KeptCall, function: Callable[..., Any]) -> tuple[list[Any], list[Any]]:
    """Its outputs, and the gradients of its inputs and weights for a fixed choice of theirs."""
    given: list[Any] = []

    def noting(*args: Any, **kwargs: Any) -> Any:
        given.extend(values.tensors_in((args, kwargs)))
        return function(*args, **kwargs)

    outputs = list(values.tensors_in(call.again(noting)))
    ends = [x for x in outputs if x.requires_grad]
    sources = [x for x in (*given, *call.module.parameters()) if x.requires_grad]
    if not (ends and sources):
        return outputs, []
    random = torch.Generator().manual_seed(0)
    pulls = [torch.randn(x.shape, generator=random).to(x) for x in ends]
    gradients = torch.autograd.grad(ends, sources, pulls, materialize_grads=True)
    return [x.detach() for x in outputs], list(gradients)


def _entries(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Dynamo asks for its callback whenever a compiled function is called."""
    return intercepted(torch._dynamo.eval_frame, "_callback_from_stance", around)


def _is_running(frame: types.FrameType) -> bool:
    each: types.FrameType | None = sys._getframe()
    while each and each is not frame:
        each = each.f_back
    return each is frame
