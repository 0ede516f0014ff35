"""Replay of the operators that slide over an image, other than convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opdiff.core.boxes import Box, extents
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.replay.checks import (
    require,
    require_room,
)
from opdiff.replay.protocol import Declined
from opdiff.replay.runners.compiled.call import Call, Function


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1


def real(values: Array) -> Array:
    if values.dtype.kind != "f":
        raise Declined(Message("declined.scale"))
    return values


def image_order(call: Call) -> list[int]:
    """Where N, C, H and W are."""
    letters = call.image_letters()
    if letters is None or len(call.shape) != 4:
        raise Declined(Message("declined.layout"))
    return [letters.index(letter) for letter in "NCHW"]


def spatial(call: Call, values: Sequence[int]) -> list[int]:
    """Height and width, of an attribute that may list all four axes."""
    require(len(values) in (2, 4))
    return list(values) if len(values) == 2 else [values[axis] for axis in image_order(call)[2:]]


def sweeps(call: Call, kernel: Sequence[int], pads: Sequence[int]) -> list[Sweep]:
    require(len(pads) == 4)
    if min(pads) < 0:
        raise Declined(Message("declined.form"))
    strides = spatial(call, call.attr("strides", "stride"))
    dilations = spatial(call, call.get("dilations", [1, 1]))
    require(min(*kernel, *strides, *dilations) > 0)
    return [*map(Sweep, kernel, strides, dilations, pads[::2], pads[1::2])]


def patches(call: Call, box: Box, channels: slice, moves: list[Sweep], fill: float) -> Array:
    """The first input under each position of `box`, as [N, C, H, W, kernel H, kernel W]."""
    order, wanted, padding = image_order(call), list(box), [(0, 0), (0, 0)]
    require(len(box) == len(call.inputs[0].shape) == 4 and 0 not in extents(box))
    wanted[order[1]] = channels
    for axis, move in zip(order[2:], moves, strict=True):
        size, start = call.inputs[0].shape[axis], box[axis].start * move.stride - move.before
        stop = (box[axis].stop - 1) * move.stride - move.before + move.reach
        first, last = (min(max(end, 0), size) for end in (start, stop))
        before = min(max(-start, 0), stop - start)
        wanted[axis] = slice(first, last)
        padding.append((before, stop - start - before - (last - first)))
    x = real(call.read(0, tuple(wanted))).transpose(order)
    if any(map(any, padding)):  # np.pad is several times slower
        ends = [(low, n, high) for n, (low, high) in zip(x.shape, padding, strict=True)]
        require_room([*map(sum, ends)], x.size)
        inner, x = x, np.full([*map(sum, ends)], fill, x.dtype)
        x[tuple(slice(low, low + n) for low, n, _ in ends)] = inner
    if all(move.size == 1 for move in moves):
        return x[..., :: moves[0].stride, :: moves[1].stride, None, None]
    steps = (
        slice(None, None, n) for n in (*(m.stride for m in moves), *(m.dilation for m in moves))
    )
    return sliding_window_view(x, [m.reach for m in moves], (2, 3))[
        (slice(None), slice(None), *steps)
    ]


def _pool_sweeps(call: Call) -> list[Sweep]:
    sizes = spatial(call, call.inputs[0].shape)
    if call.get("global_pooling"):
        return [Sweep(size, 1, 1, 0, 0) for size in sizes]
    kernel = spatial(call, call.attr("ksize", "window"))
    if call.get("padding_mode", call.get("padding", "CALCULATED")) not in ("SAME", "VALID"):
        return sweeps(call, kernel, call.attr("pads", "pad"))
    moves = sweeps(call, kernel, [0] * 4)
    for i, (size, made) in enumerate(zip(sizes, spatial(call, call.shape), strict=True)):
        total = max((made - 1) * moves[i].stride + kernel[i] - size, 0)
        moves[i] = moves[i]._replace(before=total // 2, after=total - total // 2)  # as TensorFlow
    return moves


def _pool(call: Call, box: Box) -> Array:
    require(len(call.inputs[0].shape) == 4)
    order, moves, is_caffe = image_order(call), _pool_sweeps(call), call.op.type == "Pooling"
    is_mean = call.attr("mode") == 1 if is_caffe else call.op.type in MEAN_POOLS
    windows = patches(call, box, box[order[1]], moves, 0 if is_mean else -np.inf)
    if not is_mean:
        taps = (windows[..., y, x] for y, x in np.ndindex(windows.shape[-2:]))
        return reduce(np.maximum, taps).transpose(np.argsort(order))
    counts, counts_padding = [], not call.get("exclusive", not is_caffe)
    for axis, move in zip(order[2:], moves, strict=True):
        starts = np.r_[box[axis]] * move.stride - move.before
        ends = (
            -move.before * counts_padding,
            call.inputs[0].shape[axis] + move.after * counts_padding,
        )
        counts.append((starts + move.size).clip(*ends) - starts.clip(*ends))
    divisor = call.get("divisor_override") or np.outer(*counts).astype(windows.dtype)
    return np.asarray(windows.sum((-2, -1)) / divisor).transpose(np.argsort(order))


def _max_pool_gradient(call: Call, box: Box) -> Array:
    """Each window's gradient goes to the first of its largest values."""
    order, (size, stride, before) = image_order(call), call.guessed("window")
    require(min(size, stride) > 0)
    planes = [box[axis] if axis in order[:2] else None for axis in range(4)]
    x, gradient = (
        call.read(slot, tuple(p or slice(0, n) for p, n in zip(planes, shape, strict=True)))
        .transpose(order)
        for slot in call.guessed("sources")
        for shape in [call.inputs[slot].shape]
    )  # fmt: skip
    ends = zip(gradient.shape[2:], x.shape[2:], strict=True)
    require(all(0 <= stride * (made - 1) <= before + n for made, n in ends))
    padded = np.pad(real(x), [(0, 0), (0, 0), *[(before, size)] * 2], constant_values=-np.inf)
    height, width = gradient.shape[2:]
    taps = [
        np.s_[..., y : y + stride * height : stride, x : x + stride * width : stride]
        for y, x in np.ndindex(size, size)
    ]
    winners, result = np.argmax([padded[tap] for tap in taps], 0), np.zeros_like(padded)
    for number, tap in enumerate(taps):
        result[tap] += np.where(winners == number, gradient, 0)
    rows, columns = (slice(box[i].start + before, box[i].stop + before) for i in order[2:])
    return result[..., rows, columns].transpose(np.argsort(order))


def resize_mode(call: Call) -> str:
    if call.attr("align_corners"):
        return "align_corners"
    return "half_pixel" if call.attr("half_pixel_centers") else "asymmetric"


def _resize(call: Call, box: Box) -> Array:
    source = call.inputs[0]
    axes = (1, 2) if source.recipe.letters == "NHWC" else (2, 3)
    mode = resize_mode(call)
    require(len(box) == len(source.shape) == 4)
    x = call.read(0, tuple(slice(0, source.shape[i]) if i in axes else box[i] for i in range(4)))
    for axis in axes:
        old, new, places = source.shape[axis], call.shape[axis], np.r_[box[axis]]
        if mode == "align_corners":
            places = places * (old - 1) / max(new - 1, 1)
        else:
            half = 0.5 * (mode == "half_pixel")
            places = (places + half) * old / new - half
        places = places.clip(0, old - 1)
        if "Nearest" in call.op.type:
            x = x.take(np.floor(places + 0.5 * (mode != "asymmetric")).astype(int), axis)
        else:
            low = places.astype(int)
            share = (places - low).reshape([-1 if i == axis else 1 for i in range(4)])
            x = x.take(low, axis) * (1 - share) + x.take(low + 1, axis, mode="clip") * share
    return x.reshape(extents(box))


MEAN_POOLS = ("AvgPool", "AvgPoolV2")
POOLS = ("MaxPool", "MaxPoolV3", *MEAN_POOLS, "Pooling")
RESIZES = [f"Resize{how}V2{form}" for how in ("Bilinear", "NearestNeighbor") for form in ("", "D")]
REPLAYS: dict[str, Function] = {
    **dict.fromkeys(RESIZES, _resize),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(("MaxPoolGrad", "MaxPool2dBackward"), _max_pool_gradient),
}
