"""One call of one PyTorch operator, computed again on the CPU in float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.frameworks import torch_values as values
from opdiff.replay.program import Program, Runner
from opdiff.replay.protocol import Declined
from opdiff.replay.rounding import EXACT, Rounding
from opdiff.replay.runners.pytorch import kernels

Arguments = tuple[Any, dict[str, Any]]
_NARROW = (torch.float16, torch.bfloat16)
_SCRATCH = ("workspace", "reserve")  # arguments that hold a forward kernel's own memory
_PART = 1 << 18  # elements


class CpuCall:
    def __init__(
        self, function: Any, reference: Callable[..., Any], arguments: Callable[[], Arguments]
    ) -> None:
        self._function, self._reference, self._arguments = function, reference, arguments
        self.traits = kernels.traits_of(function, *arguments())
        self._drawn: dict[tuple[float, int], list[Any]] = {}

    def results(self, rounding: Rounding = EXACT) -> list[Any]:
        """Raises Declined if the CPU cannot compute it."""
        key = rounding.step, rounding.number
        if key not in self._drawn:
            args, kwargs = self._wide_arguments()
            named = kernels.arguments(self._function, args, kwargs)
            given = [_for_cpu(each.name, value) for each, value in named]
            args, kwargs = given[: len(args)], {k: _for_cpu(k, x) for k, x in kwargs.items()}
            draw = Rounding(*key, paired=True)
            args, kwargs = kernels.rounded((args, kwargs), draw, self.traits, [])
            try:
                result = self._reference(*args, **kwargs)
            except (RuntimeError, IndexError) as error:  # how PyTorch refuses arguments
                raise Declined(Message("declined.framework")) from error
            self._drawn[key] = kernels.outputs(self._function, args, kwargs, result)
        return self._drawn[key]

    def _wide_arguments(self) -> Any:
        """Whatever the call may change is a copy. A function of the user's may change anything."""
        arguments = self._arguments()
        is_own = self._reference is self._function
        changed = {id(x) for x in kernels.written(self._function, *arguments)}
        named = kernels.arguments(self._function, *arguments)
        has_scratch = any(each.name.startswith(_SCRATCH) for each, _ in named)
        if has_scratch and any(x.dtype in _NARROW for x in values.tensors_in(arguments)):
            raise Declined(Message("declined.framework"))  # a wider kernel would write past it

        def wide(tensor: Any) -> Any:
            dtype = torch.float32 if tensor.dtype in _NARROW else tensor.dtype
            return tensor.to(dtype, copy=not is_own or id(tensor) in changed)

        return values.with_tensors(arguments, wide)

    def is_scratch(self, slot: int, result: Any) -> bool:
        """Whether a result is only bytes that a product's kernel keeps for its backward pass."""
        return bool(slot and self.traits & Trait.MATRIX and result.dtype is torch.uint8)

    def comparable(self, result: Any) -> Array:
        """Equal scores may rank either way, so indices stand for the scores that they pick."""
        named = {
            x.name: value for x, value in kernels.arguments(self._function, *self._arguments())
        }
        axis, scores = named.get("dim", -1), named.get("self")
        picks = self.traits & (Trait.RANKS | Trait.ROUTES) and result.dtype is torch.int64
        has_indices = "arg" in kernels.type_of(self._function) or len(self.results()) > 1
        if picks and has_indices and scores is not None and scores.ndim and result.numel():
            result = _picked(scores, result, named, kernels.type_of(self._function))
        is_unordered = named.get("sorted") is False and result.ndim
        return values.as_array(result.sort(axis).values if is_unordered else result)


def _picked(scores: Any, indices: Any, named: dict[str, Any], kind: str) -> Any:
    axis = named.get("dim", None if kind in ("aten.argmax", "aten.argmin") else -1)
    if "kernel_size" in named:  # places within each channel
        axis = -3 if "3d" in kind else -2
        scores, flat, axis = scores.flatten(axis), indices.flatten(axis), -1
    elif axis is None:
        scores, flat, axis = scores.flatten(), indices.flatten(), 0
    else:
        flat = indices if indices.ndim == scores.ndim else indices.unsqueeze(axis)
    is_inside = (flat >= 0) & (flat < scores.shape[axis])
    picked = scores.double().gather(axis, flat * is_inside)
    return picked.where(is_inside, torch.nan).reshape(indices.shape)


def _for_cpu(name: str, value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in _NARROW:
        return torch.float32
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return False if name in ("half_to_float", "pin_memory") else value


def replay_of(call: CpuCall, slot: int, shape: Shape, worst: Box | None = None) -> Program:
    """The call is one step that cannot be looked into, so the program has no nodes."""
    kind = call.traits & ~(Trait.RANKS | Trait.ROUTES)  # `comparable` has settled those
    return Program(_OnCpu(call, slot, worst), (), {}, "", shape, kind)


@dataclass
class _OnCpu(Runner):
    call: CpuCall
    slot: int
    worst: Box | None
    part_size = _PART

    def sample(self, program: Program, centre: Sequence[int]) -> Box:
        return self.worst or boxes.slab(program.shape, centre, _PART)

    def run(self, program: Program, box: Box, rounding: Rounding) -> Array:
        with values.unwatched():
            result = self.call.comparable(self.call.results(rounding)[self.slot])
        if result.shape != program.shape:
            raise Declined(Message("declined.shapes"))
        return np.asarray(result[box])
