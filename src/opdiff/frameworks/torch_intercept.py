"""Standing between the user's code and PyTorch, and calling a module again later.

Hooks would be copied and pickled with the model, and torch.compile would trace them. So the class
is changed for a while, and the model is not.
"""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_settings import autocast_of

_DYNAMO = "torch._dynamo.eval_frame"
# Blocks can overlap, as two threads' do. So none may simply put back what it found.
_CHANGING = threading.RLock()
_ENDED = WeakKeyDictionary[Any, Any]()  # stand-ins whose block is over, with what each stood for
_EAGER: list[ExitStack] = []  # an entry for each open block. The first holds the user's stance


@contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Calls of `owner.name` become `around(original, ...)`, except within compiled code."""
    is_open = True
    tracer = torch._C._dynamo.eval_frame.get_eval_frame_callback

    # Tracebacks, and `source_line`, pass over such a name.
    def __call__(*args: Any, **kwargs: Any) -> Any:
        # A reference to this function may outlive the block.
        if torch.compiler.is_compiling() or not is_open or tracer():
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    if dynamo := sys.modules.get(_DYNAMO):
        dynamo.skip_code(__call__.__code__)
    with _CHANGING:
        original = getattr(owner, name)
        setattr(owner, name, __call__)
    try:
        yield
    finally:
        with _CHANGING:
            is_open, _ENDED[__call__] = False, original
            while (latest := getattr(owner, name)) in _ENDED:
                setattr(owner, name, _ENDED[latest])


@contextmanager
def with_compiler(block: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enters `block` once there may be compiled code. Importing the compiler takes a second."""
    with ExitStack() as undo:
        waiting = [block]

        def around(original: Any, *args: Any, **kwargs: Any) -> Any:
            compiled = original(*args, **kwargs)
            if waiting and _DYNAMO in sys.modules:
                undo.enter_context(waiting.pop()())
            return compiled

        is_loaded = _DYNAMO in sys.modules
        undo.enter_context(block() if is_loaded else intercepted(torch, "compile", around))
        yield


@contextmanager
def eagerly() -> Iterator[None]:
    """Code under torch.compile runs uncompiled, in every thread, until the last such block ends."""
    with _CHANGING:
        undo = ExitStack()
        if not _EAGER:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        _EAGER.append(undo)
    try:
        yield
    finally:
        with _CHANGING:
            _EAGER.pop().close()


class KeptCall(NamedTuple):
    """A module's call as it was made, so that it can be made again."""

    module: Any
    arguments: tuple[Any, dict[str, Any]]
    device: str
    autocast: Any
    has_gradients: bool

    @staticmethod
    def of(module: Any, args: Any, kwargs: dict[str, Any]) -> KeptCall:
        tensors = (*values.tensors_in((args, kwargs)), next(module.parameters(), torch.empty(0)))
        device = next((x.device.type for x in tensors if x.device.type != "cpu"), "cpu")
        arguments = _copied((args, kwargs))
        return KeptCall(module, arguments, device, autocast_of(device), torch.is_grad_enabled())

    def again(self, function: Callable[..., Any] | None = None) -> Any:
        """The module's result, or that of a function in its place."""
        with torch.inference_mode(False), torch.set_grad_enabled(self.has_gradients):
            args, kwargs = _copied(self.arguments)
            with torch.autocast(self.device, self.autocast, enabled=bool(self.autocast)):
                return (self.module if function is None else function)(*args, **kwargs)


def _copied(arguments: Any) -> Any:
    """A module may change its arguments, such as a cache of keys and values."""
    with values.unwatched(), _detaching():
        return values.with_tensors(copy.deepcopy(arguments), _no_leaf)


def _no_leaf(tensor: Any) -> Any:
    """PyTorch refuses to change in place a leaf that needs a gradient."""
    return tensor.clone() if tensor.requires_grad else tensor


@contextmanager
def _detaching() -> Iterator[None]:
    """PyTorch's own deep copy refuses a tensor that has a history."""

    def copied(_: Any, tensor: Any, memo: Any) -> Any:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    with intercepted(torch.Tensor, "__deepcopy__", copied):
        yield


@contextmanager
def undisturbed(model: Any) -> Iterator[None]:
    """Calls in the block leave no trace in the modules, their buffers or the random numbers."""
    tables = [(x, dict(x)) for each in model.modules() for x in (vars(each), each._buffers)]
    buffers = [(x, x.clone()) for x in model.buffers()]
    devices = {x.device for x in model.parameters() if x.device.type != "cpu"}
    with ExitStack() as undo:
        kind = next((device.type for device in devices), "cpu")
        undo.enter_context(torch.random.fork_rng(devices, device_type=kind))
        for table, content in tables:
            undo.callback(table.update, content)
        for buffer, value in buffers:
            undo.callback(buffer.data.copy_, value)
        yield
