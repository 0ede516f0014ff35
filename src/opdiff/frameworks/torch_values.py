"""PyTorch tensors: finding them in nested values, and turning them into arrays and back."""

from __future__ import annotations

import copy
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch

from opdiff.core import limits
from opdiff.core.dtypes import BY_NAME, Array, DType

_LIBRARIES = tuple(f"{x}{os.sep}" for x in (Path(torch.__file__).parent, Path(__file__).parents[1]))


def tensors_in(value: object, depth: int = 0) -> Iterator[Any]:
    """The tensors in nested arguments or results, in an order that two runs share."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < limits.NESTING:
        for _, item in _members(value):
            yield from tensors_in(item, depth + 1)


def with_tensors(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """`value` with each tensor changed, in the order of `tensors_in`. Containers are copied."""
    if isinstance(value, torch.Tensor):
        return change(value)
    members = _members(value) if depth < limits.NESTING else []
    items = [with_tensors(item, change, depth + 1) for _, item in members]
    if all(new is old for new, (_, old) in zip(items, members, strict=True)):
        return value
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(items)
    value = copy.copy(value)
    for (key, _), item in zip(members, items, strict=True):
        if isinstance(value, Mapping):
            value[key] = item  # type: ignore[index]
        else:
            object.__setattr__(value, key, item)
    return value


def _members(value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in fields(value)]
    return []


def in_order(args: Any, kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A call's arguments, whichever way round its keywords were written."""
    return args, dict(sorted(kwargs.items()))


def keywords_of(args: Any, kwargs: Mapping[str, Any]) -> list[str]:
    """The keyword of each tensor of `in_order`, or "". Empty if no tensor has one."""
    found = []
    for key, value in sorted(kwargs.items()):
        count = len(list(tensors_in(value, 2)))
        found += [key] if count == 1 else [f"{key}.{n}" for n in range(count)]
    return found and ["" for _ in tensors_in(args, 1)] + found


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor. Gathering the whole would need every rank to take part."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def dtype_of(tensor: Any) -> DType | None:
    """None unless it is an ordinary tensor of numbers."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not (is_plain or type(tensor.detach()) is torch.Tensor):
        return None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    return BY_NAME.get(str(tensor.dtype).removeprefix("torch."))


def on_host(tensor: Any) -> Any:
    return tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()


def widened(tensor: Any) -> Any:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def as_array(tensor: Any) -> Array:
    """It may share the tensor's memory. Narrow floats are widened."""
    # After `numpy()` the memory could not be resized any more, which is how FSDP frees it.
    return np.from_dlpack(widened(on_host(tensor)))


def like(values: Array, tensor: Any) -> Any:
    """`values` in the dtype, shape and memory layout of `tensor`, and on its device."""
    source = torch.from_numpy(np.require(values, requirements="W"))
    return torch.empty_like(tensor).copy_(source.reshape(tensor.shape))


def version(tensor: Any) -> int | None:
    return None if tensor.is_inference() else tensor._version


def is_in_backward() -> bool:
    """A module that runs now is being computed again, by activation checkpointing."""
    return torch._C._current_graph_task_id() != -1


@contextmanager
def unwatched() -> Iterator[None]:
    """Our own operators are hidden from the modes that watch the user's."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@cache
def definition_line(forward: Any) -> str | None:
    """Where a module's `forward` is written, unless it is PyTorch's own."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    is_users = code and not code.co_filename.startswith(_LIBRARIES)
    return f"{code.co_filename}:{code.co_firstlineno}" if code and is_users else None


def source_line() -> str | None:
    """The innermost line that is running, outside PyTorch and opdiff."""
    frame: FrameType | None = sys._getframe()
    while frame and (
        frame.f_code.co_filename.startswith(_LIBRARIES) or frame.f_code.co_name.startswith("__")
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None
