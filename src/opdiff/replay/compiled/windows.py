"""Replay of matrix products, and of the operators that slide over an image."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opdiff.core.boxes import Box, extents
from opdiff.core.dtypes import Array
from opdiff.replay.compiled.arithmetic import ELEMENTWISE, Function
from opdiff.replay.compiled.call import Call, broadcast_box
from opdiff.replay.protocol import Declined

ACTIVATIONS = ("Relu", "Relu6", "Sigmoid")
# What can be fused behind a product, or folded into its weights, with its meaning still known.
EPILOGUE_TYPES = frozenset(
    {"Conv", "Conv2D", "Convolution", "MatMul", "MatMulV2", "BatchMatMulV2", "Gemm", *ACTIVATIONS}
    | {"BatchNormalization", "BatchNorm", "FusedBatchNormV3", "Scale", "BiasAdd", "Add", "AddV2"}
)


def _activated(call: Call, result: Array) -> Array:
    if "activation" in call.turned:
        return ELEMENTWISE[call.turned["activation"]](result)
    names = [name for name in call.op.original_types if name in ACTIVATIONS]
    if names and names != list(call.op.original_types[-1:]):
        raise Declined
    return ELEMENTWISE[names[0]](result) if names else result


def _matmul(call: Call, box: Box) -> Array:
    factors = []
    for slot, part in enumerate(box[-2:]):
        shape = call.inputs[slot].shape
        turned = call.attr(f"transpose_x{slot + 1}", f"adj_x{slot + 1}")
        inner = slice(0, shape[-1 if slot == turned else -2])
        last = (part, inner) if slot == turned else (inner, part)
        factor = call.read(slot, (*broadcast_box(shape[:-2], box[:-2]), *last))
        factors.append(factor.swapaxes(-1, -2) if turned else factor)
    result = np.matmul(*(_real(factor) for factor in factors))
    for slot in range(2, len(call.inputs)):
        result = result + call.broadcast(slot, box)
    return _activated(call, result)


def _real(values: Array) -> Array:
    if values.dtype.kind != "f":
        raise Declined  # quantised products have scales and offsets that a dump does not show
    return values


def _order(call: Call) -> list[int]:
    """Where N, C, H and W are."""
    letters = call.attr("data_format")
    if letters not in ("NCHW", "NHWC") or len(call.shape) != 4:
        raise Declined
    return [letters.index(letter) for letter in "NCHW"]


def _patches(call: Call, box: Box, channels: slice, kernel: Sequence[int], fill: float) -> Array:
    """The input under each position of `box`, as [N, C, H, W, kernel H, kernel W]."""
    order, pads = _order(call), call.attr("pads")
    dilations = call.op.attrs.get("dilations", [1] * 4)
    wanted, padding, reaches, steps = list(box), [(0, 0), (0, 0)], [], []
    wanted[order[1]] = channels
    if min(pads) < 0:
        raise Declined
    for i, axis in enumerate(order[2:]):
        stride, size = call.attr("strides")[axis], call.inputs[0].shape[axis]
        reaches.append((kernel[i] - 1) * dilations[axis] + 1)
        steps.append(slice(None, None, stride))
        start = box[axis].start * stride - pads[2 * i]
        stop = (box[axis].stop - 1) * stride - pads[2 * i] + reaches[-1]
        wanted[axis] = slice(max(start, 0), min(stop, size))
        padding.append((max(-start, 0), max(stop - size, 0)))
    x = _real(call.read(0, tuple(wanted))).transpose(order)
    x = np.pad(x, padding, constant_values=fill) if np.any(padding) else x
    taps = [slice(None, None, dilations[axis]) for axis in order[2:]]
    return sliding_window_view(x, reaches, (2, 3))[(slice(None), slice(None), *steps, *taps)]


def _convolution(call: Call, box: Box) -> Array:
    order, groups = _order(call), call.attr("groups")
    weights, outputs = call.inputs[1], box[order[1]]
    letters = weights.recipe.letters or "NCHW"
    if sorted(letters) != sorted("NCHW"):
        raise Declined
    count, depth, *kernel = (weights.shape[letters.index(letter)] for letter in "NCHW")
    first, last = outputs.start * groups // count, -(-outputs.stop * groups // count)
    made = outputs if groups == 1 else slice(first * count // groups, last * count // groups)
    part = tuple(
        made if x == "N" else slice(0, n) for x, n in zip(letters, weights.shape, strict=True)
    )
    filters = call.read(1, part).transpose([letters.index(letter) for letter in "NCHW"])
    patches = _patches(call, box, slice(first * depth, last * depth), kernel, 0)
    batch, _, height, width = patches.shape[:4]
    columns = patches.transpose(0, 1, 4, 5, 2, 3).reshape(batch, last - first, -1, height * width)
    result = filters.reshape(last - first, -1, columns.shape[2]) @ columns
    result = result.reshape(batch, -1, height, width)
    result = result[:, outputs.start - made.start : outputs.stop - made.start]
    result = result.transpose(np.argsort(order))
    for slot in range(2, len(call.inputs)):
        if call.inputs[slot].shape == call.shape:
            result = result + call.read(slot, box)
        else:
            bias = call.read(slot).reshape(count)[outputs]
            result = result + bias.reshape([-1 if axis == order[1] else 1 for axis in range(4)])
    return _activated(call, result)


def _implied_pads(call: Call, axes: Sequence[int], kernel: Sequence[int]) -> list[int]:
    """What the result's size needs. As in TensorFlow, an odd one goes at the end."""
    pads = []
    for axis, size in zip(axes, kernel, strict=True):
        reach = (call.shape[axis] - 1) * call.attr("strides")[axis] + size
        total = max(reach - call.inputs[0].shape[axis], 0)
        pads += [total // 2, total - total // 2]
    return pads


def _max_pool(call: Call, box: Box) -> Array:
    order = _order(call)
    padding = call.attr("padding_mode", "padding")
    if padding not in ("CALCULATED", "SAME", "VALID") or call.op.attrs.get("global_pooling"):
        raise Declined
    kernel = [call.attr("ksize")[axis] for axis in order[2:]]
    if padding != "CALCULATED":
        call = call._replace(turned={"pads": _implied_pads(call, order[2:], kernel)})
    patches = _patches(call, box, box[order[1]], kernel, -np.inf)
    taps = (patches[..., y, x] for y, x in np.ndindex(*kernel))
    return reduce(np.maximum, taps).transpose(np.argsort(order))


def _max_pool_gradient(call: Call, box: Box) -> Array:
    """Each window's gradient goes to the first of its largest values."""
    order, (size, stride, before) = _order(call), call.attr("window")
    planes = [box[axis] if axis in order[:2] else None for axis in range(4)]
    x, gradient = (
        call.read(slot, tuple(p or slice(0, n) for p, n in zip(planes, shape, strict=True)))
        .transpose(order)
        for slot in call.attr("sources")
        for shape in [call.inputs[slot].shape]
    )  # fmt: skip
    padded = np.pad(x, [(0, 0), (0, 0), *[(before, size)] * 2], constant_values=-np.inf)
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
    mode = call.turned.get("coordinates") or resize_mode(call)
    x = call.read(0, call.spanning(box, axes)[0])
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


PRODUCTS: dict[str, Function] = {
    **dict.fromkeys(("MatMul", "MatMulV2", "BatchMatMul", "BatchMatMulV2"), _matmul),
    "Conv2D": _convolution,
}
RESIZES = [f"Resize{how}V2{form}" for how in ("Bilinear", "NearestNeighbor") for form in ("", "D")]
REPLAYS: dict[str, Function] = {
    **PRODUCTS,
    **dict.fromkeys(RESIZES, _resize),
    **dict.fromkeys(("MaxPool", "MaxPoolV3"), _max_pool),
    **dict.fromkeys(("MaxPoolGrad", "MaxPool2dBackward"), _max_pool_gradient),
}
