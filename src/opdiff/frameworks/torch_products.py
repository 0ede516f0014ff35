"""A few elements of a linear layer or a convolution, beside the terms that they are the sums of.

The terms come from the run's own operands, so it does not matter how far two runs have parted. They
are multiplied element by element, and so not by the kernel that is in question.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from opdiff.core.dtypes import Array
from opdiff.frameworks import torch_values as values

_CHANNELS = 16  # neighbours that are checked in one turn. The next turn takes the next ones
_LEAP = 7919  # from one turn's row or place to the next one's. A prime reaches them all
_CONVOLUTIONS = (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ALL = slice(None)
_LEAST_SQUARED = 2.0**-63  # float32 loses the square of a smaller value
_NO_BIAS = np.zeros(1)


class Recomputed(NamedTuple):
    found: Any  # a few elements, as the device computed them
    sums: Any  # of each one's terms
    norm: Any  # of all the terms
    bias: Any = None


class _Meeting(NamedTuple):
    """The places along each axis whose values are multiplied with each other."""

    inputs: Sequence[slice] = ()
    taps: Sequence[slice] = ()
    outputs: Sequence[slice] = ()


class _KernelAxis(NamedTuple):
    """Of a convolution. Each method gives the inputs, taps and outputs that meet at a place."""

    inputs: int
    taps: int
    outputs: int
    stride: int
    dilation: int
    padding: int

    def at_output(self, place: int) -> list[slice]:
        return self._inside(np.arange(self.taps), place)

    def at_tap(self, place: int) -> list[slice]:
        return self._inside(place, np.arange(self.outputs))

    def at_input(self, place: int) -> list[slice]:
        """The first of these taps meets the last of these outputs."""
        taps = np.arange(self.taps)
        outputs, rest = np.divmod(place + self.padding - taps * self.dilation, self.stride)
        return self._inside(taps[rest == 0], outputs[rest == 0])

    def _inside(self, taps: Array | int, outputs: Array | int) -> list[slice]:
        inputs = np.asarray(outputs * self.stride + taps * self.dilation - self.padding)
        is_inside = (inputs >= 0) & (inputs < self.inputs) & (outputs >= 0)
        is_inside &= outputs < self.outputs
        return [_slice_of(x[is_inside]) for x in np.broadcast_arrays(inputs, taps, outputs)]


class ProductCall:
    """One call, of which `turn` chooses the elements. A linear layer is a convolution with no axes.

    Each tensor is indexed by its row, its channel and those axes.
    """

    def __init__(self, module: Any, x: Any, y: Any, turn: int) -> None:
        weight = module.weight.detach()
        self.dtype, self._axes = y.dtype, _axes_of(module, x, y)
        x, y = self._viewed(x), self._viewed(y)
        groups = x.shape[1] // weight.shape[1]
        turn, group = divmod(turn, groups)
        ins, outs = (_part(each.shape[1], groups, group) for each in (x, y))
        self._row = turn * _LEAP % len(x)
        self._outs, self._some_outs = _whole(outs), _some(outs, turn)

        output = _place(y.shape[2:], turn)
        met = _meeting(map(_KernelAxis.at_output, self._axes, output))
        rows = weight[(self._some_outs, _ALL, *met.taps)]
        bias = None if module.bias is None else module.bias.detach()[self._some_outs].clone()
        self._due = {"forward": (*self._sums(rows, x[(self._row, _whole(ins), *met.inputs)]), bias)}

        place, (channel, *tap) = _place(x.shape[2:], turn), _place(weight.shape[1:], turn)
        self._places = {
            "forward": (self._row, self._some_outs, *output),
            "backward": (self._row, _some(ins, turn), *place),
            "gradient": (self._some_outs, channel, *tap),
        }
        self._back = _meeting(map(_KernelAxis.at_input, self._axes, place))
        self._across = _meeting(map(_KernelAxis.at_tap, self._axes, tap))
        # Both are copies, as a sharded weight is gone after the call, and an input may change.
        columns = weight[(self._outs, _some(range(len(ins)), turn), *self._back.taps)]
        self._columns = columns.transpose(0, 1).flip(tuple(range(2, weight.ndim)))
        self._channel = x[(_ALL, ins[channel], *self._across.inputs)].clone()

    @staticmethod
    def of(module: Any, args: Any, y: Any, turn: int) -> ProductCall | None:
        """None unless it is PyTorch's own layer, and its weight and tensors are whole and plain."""
        forward, weight = type(module).forward, module._parameters.get("weight")
        if forward is nn.Linear.forward:
            axis, channels = -1, (module.in_features, module.out_features)
            shape = channels[::-1]
        elif forward in _CONVOLUTIONS and module.padding_mode == "zeros":
            axis, channels = 1, (module.in_channels, module.out_channels)
            shape = (channels[1], channels[0] // module.groups, *module.kernel_size)
        else:
            return None
        tensors = (y, weight, *args)
        if len(args) != 1 or not all(_is_plain(x) and x.device == y.device for x in tensors):
            return None
        x = args[0]
        has_axes = x.ndim == y.ndim and (x.ndim == len(shape) if axis > 0 else x.ndim)
        if not (has_axes and weight.shape == shape and x.shape[:axis] == y.shape[:axis]):
            return None
        is_fitting = (x.shape[axis], y.shape[axis]) == channels and "bias" in module._parameters
        return ProductCall(module, x, y, turn) if is_fitting else None

    def share_weight(self) -> None:
        """Another call adds to the weight's gradient, so this one's terms are not all of it."""
        self._places.pop("gradient", None)

    @values.unwatched()
    def receive(self, gradient: Any) -> None:
        """The result's gradient, from which the two others follow."""
        gradient = self._viewed(gradient)
        row = gradient[(self._row, self._outs, *self._back.outputs)]
        channels = gradient[(_ALL, self._some_outs, *self._across.outputs)].transpose(0, 1)
        self._due = {
            "backward": self._sums(self._columns, row),
            "gradient": self._sums(channels, self._channel),
        }

    def check(self, kind: str, tensor: Any) -> Recomputed | None:
        """The result, the input's gradient or the weight's, by its kind in a log. Each once."""
        due, place = self._due.pop(kind, None), self._places.get(kind)
        if not (due and place and _is_plain(tensor)):
            return None
        tensor = tensor.detach() if kind == "gradient" else self._viewed(tensor)
        return Recomputed(tensor[place].clone(), *due)

    def _sums(self, rows: Any, shared: Any) -> tuple[Any, ...]:
        """Autocast rounds the operands first, which may lose all of a tiny one."""
        terms = rows.to(self.dtype).float() * shared.to(self.dtype)
        return terms.sum(tuple(range(1, terms.ndim))), torch.linalg.vector_norm(terms)

    def _viewed(self, tensor: Any) -> Any:
        return tensor.detach() if self._axes else tensor.detach().reshape(-1, tensor.shape[-1])


def own_error(dtype: Any, found: Array, sums: Array, norm: Array, bias: Array = _NO_BIAS) -> float:
    """Of a `Recomputed` that was fetched. NaN and inf show elsewhere.

    It is relative to all that was rounded, as the terms may cancel.
    """
    least = max(torch.finfo(dtype).tiny, _LEAST_SQUARED)  # a device may flush what is below it
    error = np.maximum(np.abs(found - sums - bias) - least, 0)
    size = max(norm @ norm + sums @ sums + bias @ bias, found @ found, least**2)
    share = math.sqrt(error @ error / size)
    return share if math.isfinite(share) else 0.0


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or not values.dtype_of(tensor):
        return False
    return tensor.layout is torch.strided and tensor.dtype in _FLOATS and tensor.numel() > 0


def _axes_of(module: Any, x: Any, y: Any) -> list[_KernelAxis]:
    if isinstance(module, nn.Linear):
        return []
    sizes = x.shape[2:], module.kernel_size, y.shape[2:]
    before = module._reversed_padding_repeated_twice[-2::-2]  # also of padding="same"
    return list(map(_KernelAxis, *sizes, module.stride, module.dilation, before))


def _meeting(axes: Iterable[list[slice]]) -> _Meeting:
    return _Meeting(*zip(*axes, strict=True))


def _slice_of(places: Array) -> slice:
    """They are evenly spaced."""
    if not places.size:
        return slice(0)
    low, high = sorted((int(places[0]), int(places[-1])))
    return slice(low, high + 1, (high - low) // max(places.size - 1, 1) or 1)


def _part(channels: int, groups: int, group: int) -> range:
    return range(channels // groups * group, channels // groups * (group + 1))


def _some(channels: range, turn: int) -> slice:
    start = turn % math.ceil(len(channels) / _CHANNELS) * _CHANNELS
    return _whole(channels[: start + _CHANNELS][-_CHANNELS:])


def _whole(channels: range) -> slice:
    return slice(channels.start, channels.stop)


def _place(shape: Sequence[int], turn: int) -> list[int]:
    rest, place = turn * _LEAP, []
    for size in shape:
        place.append(rest % size)
        rest //= size
    return place
