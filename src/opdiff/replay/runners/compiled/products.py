"""Replay of matrix products and convolutions."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box, extents
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.replay.checks import (
    require,
    require_broadcast,
    require_room,
    reshaped,
)
from opdiff.replay.protocol import Declined
from opdiff.replay.runners.compiled.call import Call, Function, broadcast_box
from opdiff.replay.runners.compiled.windows import image_order, patches, real, sweeps


class Slots(NamedTuple):
    """Where a product's inputs are. A bias may follow them."""

    data: int = 0
    filters: int = 1

    @property
    def bias(self) -> int:
        return max(self) + 1


MATMULS = ("MatMul", "MatMulV2", "MatMulV3", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
CONVOLUTIONS = ("Conv2D", "DepthwiseConv2D")
TRANSPOSED = {
    "Conv2DBackpropInput": Slots(2, 1),
    "Conv2DBackpropInputD": Slots(1, 0),
    "Conv2DTranspose": Slots(1, 2),
    "Conv2DTransposeD": Slots(),
    "Deconvolution": Slots(),
}
FILTER_GRADIENTS = ("Conv2DBackpropFilter", "Conv2DBackpropFilterD")


def slots(call: Call) -> Slots:
    return TRANSPOSED.get(call.op.type, Slots())


def _biased(call: Call, box: Box, result: Array) -> Array:
    slot = slots(call).bias
    if len(call.inputs) > slot + 1:
        raise Declined(Message("declined.form"))
    if len(call.inputs) == slot:
        return result
    bias = (call.broadcast if call.op.type in MATMULS else call.per_channel)(slot, box)
    require_broadcast([result, bias])
    return result + bias


def _matmul(call: Call, box: Box) -> Array:
    require(len(box) > 1)
    factors = []
    for slot, part in enumerate(box[-2:]):
        shape = call.inputs[slot].shape
        require(len(shape) > 1)
        turned = call.attr(f"transpose_x{slot + 1}", f"adj_x{slot + 1}")
        inner = slice(0, shape[-1 if slot == turned else -2])
        last = (part, inner) if slot == turned else (inner, part)
        factor = real(call.read(slot, (*broadcast_box(shape[:-2], box[:-2]), *last)))
        factors.append(factor.swapaxes(-1, -2) if turned else factor)
    require(factors[0].shape[-1] == factors[1].shape[-2])
    return _biased(call, box, np.matmul(*factors))


def _filter_letters(call: Call) -> str:
    letters = call.inputs[slots(call).filters].recipe.letters or "NCHW"
    shape = call.inputs[slots(call).filters].shape
    require(len(shape) == 4 and 0 not in shape)
    if sorted(letters) != sorted("NCHW"):
        raise Declined(Message("declined.layout"))
    return letters


def filter_shape(call: Call) -> Shape:
    """As N, C, H and W."""
    letters, shape = _filter_letters(call), call.inputs[slots(call).filters].shape
    return tuple(shape[letters.index(letter)] for letter in "NCHW")


def _filters(call: Call, rows: slice) -> Array:
    """Some of the filters, as [N, C, H, W]."""
    letters, slot = _filter_letters(call), slots(call).filters
    part = list(boxes.whole(call.inputs[slot].shape))
    part[letters.index("N")] = rows
    return real(call.read(slot, tuple(part))).transpose([letters.index(x) for x in "NCHW"])


def _whole_groups(channels: slice, width: int) -> range:
    return range(channels.start // width, -(-channels.stop // width))


def _channels(groups: range, width: int) -> slice:
    return slice(groups.start * width, groups.stop * width)


def _convolution(call: Call, box: Box) -> Array:
    order, (count, depth, *kernel) = image_order(call), filter_shape(call)
    require(len(call.inputs[0].shape) == 4)
    outputs, channels = box[order[1]], call.inputs[0].shape[order[1]]
    # TensorFlow's depthwise filters have the channels as C, and their multiplier as N.
    is_spread = call.op.type == "DepthwiseConv2D" and depth > 1
    width = count if is_spread else count * depth // channels  # filters in each group
    require(width)
    groups = _whole_groups(outputs, width)
    made = outputs if width == call.shape[order[1]] else _channels(groups, width)
    if is_spread:
        require(groups.stop <= depth)
        filters, depth = _filters(call, slice(0, count)).swapaxes(0, 1)[groups], 1
    else:
        filters = _filters(call, made)
    windows = patches(
        call, box, _channels(groups, depth), sweeps(call, kernel, call.attr("pads")), 0
    )
    batch, _, height, length = windows.shape[:4]
    columns = windows.transpose(0, 1, 4, 5, 2, 3).reshape(batch, len(groups), -1, height * length)
    result = reshaped(filters, (len(groups), -1, columns.shape[2])) @ columns
    result = result.reshape(batch, -1, height, length)
    result = result[:, outputs.start - made.start : outputs.stop - made.start]
    return _biased(call, box, result.transpose(np.argsort(order)))


def _transposed(call: Call, box: Box) -> Array:
    """Each input position adds its share of the filters to a window of the result."""
    order, (count, depth, *kernel) = image_order(call), filter_shape(call)
    data, outputs = slots(call).data, box[order[1]]
    moves, groups = sweeps(call, kernel, call.attr("pads")), _whole_groups(outputs, depth)
    wanted, width = list(box), count * depth // call.shape[order[1]]
    require(width and len(call.inputs[data].shape) == 4)
    require_room([max(move.reach, move.stride, move.before) for move in moves], 0)
    wanted[order[1]] = _channels(groups, width)
    for axis, move in zip(order[2:], moves, strict=True):
        first = -((move.reach - 1 - move.before - box[axis].start) // move.stride)
        last = (box[axis].stop - 1 + move.before) // move.stride
        size = call.inputs[data].shape[axis]
        wanted[axis] = slice(min(max(first, 0), size), min(max(last + 1, first), size))
    x = real(call.read(data, tuple(wanted))).transpose(order)
    filters = _filters(call, wanted[order[1]]).reshape(len(groups), width, depth, *kernel)
    rows = x.reshape(len(x), len(groups), width, math.prod(x.shape[2:]))
    size_of = extents(box)
    result = np.zeros((len(x), len(groups) * depth, *(size_of[a] for a in order[2:])), x.dtype)
    for tap in np.ndindex(*kernel):
        shares = filters[(..., *tap)].swapaxes(1, 2) @ rows
        shares = shares.reshape(*result.shape[:2], *x.shape[2:])
        sources, targets = [], []
        for axis, move, k in zip(order[2:], moves, tap, strict=True):
            places = np.r_[wanted[axis]] * move.stride + k * move.dilation - move.before
            inside = np.flatnonzero((places >= box[axis].start) & (places < box[axis].stop))
            sources.append(inside)
            targets.append(places[inside].astype(int) - box[axis].start)
        result[..., targets[0][:, None], targets[1]] += shares[..., sources[0][:, None], sources[1]]
    start = groups.start * depth
    result = result[:, outputs.start - start : outputs.stop - start]
    return _biased(call, box, result.transpose(np.argsort(order)))


def gradient_letters(call: Call) -> str:
    """The order of a filter gradient's axes."""
    stated = call.op.outputs[0].origin_layout if call.op.outputs else None
    if stated and sorted(stated) == sorted("NCHW"):
        return stated
    return "HWCN" if call.image_letters() == "NHWC" else "NCHW"


def _filter_gradient(call: Call, box: Box) -> Array:
    order, letters, slot = image_order(call), gradient_letters(call), len(call.inputs) - 1
    parts, sizes = dict(zip(letters, box, strict=True)), dict(zip(letters, call.shape, strict=True))
    require(len(call.inputs[0].shape) == len(call.inputs[slot].shape) == 4)
    if sizes["C"] != call.inputs[0].shape[order[1]]:
        raise Declined(Message("declined.form"))  # groups
    moves = sweeps(call, [sizes["H"], sizes["W"]], call.attr("pads"))
    wanted = list(boxes.whole(call.inputs[slot].shape))
    wanted[order[1]], total = parts["N"], np.zeros(())
    for item in range(call.inputs[0].shape[order[0]]):  # one at a time, as windows repeat values
        wanted[order[0]] = slice(item, item + 1)
        windows = patches(call, tuple(wanted), parts["C"], moves, 0)[0, ..., parts["H"], parts["W"]]
        gradient = call.read(slot, tuple(wanted)).transpose(order)[0]
        total = total + np.tensordot(gradient, windows, ((1, 2), (1, 2)))
    return total.transpose(["NCHW".index(letter) for letter in letters])


def _fully_connected(call: Call, box: Box) -> Array:
    """Caffe's InnerProduct, and a convolution whose filters cover the image."""
    x, weights = real(call.read(0)), call.inputs[1]
    require(box and len(weights.shape) > 1 and 0 not in weights.shape)
    require(isinstance(call.get("axis", 1), int))
    axis = 3 if len(box) == 4 and call.shape[1] == 1 < call.shape[3] else min(len(box) - 1, 1)
    axis = len(box) - 1 if call.get("axis", 1) > 1 else axis
    if call.inputs[0].recipe.letters == "NHWC":
        x = x.transpose(0, 3, 1, 2)
    if len(weights.shape) == 4 and not call.get("transpose"):
        matrix = _filters(call, box[axis])
    elif call.get("transpose"):
        matrix = reshaped(real(call.read(1)), (-1, call.shape[axis])).T[box[axis]]
    else:
        matrix = real(call.read(1, (box[axis], slice(0, weights.shape[1]))))
    matrix = matrix.reshape(len(matrix), -1)
    result = reshaped(x, (-1, matrix.shape[1])) @ matrix.T
    if len(call.inputs) > 3:
        raise Declined(Message("declined.form"))
    if len(call.inputs) > 2:
        result = result + reshaped(call.read(2), [call.shape[axis]])[box[axis]]
    result = reshaped(result, (*call.shape[:axis], -1, *call.shape[axis + 1 :]))
    return result[(*box[:axis], slice(None), *box[axis + 1 :])]


REPLAYS: dict[str, Function] = {
    **dict.fromkeys(MATMULS, _matmul),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(TRANSPOSED, _transposed),
    **dict.fromkeys(FILTER_GRADIENTS, _filter_gradient),
    "FullyConnection": _fully_connected,
}
