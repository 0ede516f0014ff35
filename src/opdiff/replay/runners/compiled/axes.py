"""Replay of the operators that reduce, normalise or scale along axes."""

import math
from collections.abc import Collection

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box, extents
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape, squeezed
from opdiff.core.messages import Message
from opdiff.replay.checks import (
    axis_of,
    require,
    require_room,
    reshaped,
)
from opdiff.replay.protocol import Declined
from opdiff.replay.runners.compiled.call import Call, Function, broadcast_box

_LOGARITHMS = ("LogSoftmax", "LogSoftmaxV2")
REDUCTIONS = {f"Reduce{x}": getattr(np, x.lower()) for x in ("Mean", "Sum", "Max", "Min")}


def unreduced(shape: Shape, axes: Collection[int], box: Box) -> Box:
    """The part of a tensor of `shape` that reduces to `box`, whether or not axes are kept."""
    kept = [x for i, x in enumerate(box) if len(box) < len(shape) or i not in axes]
    require(len(kept) >= len(shape) - len(axes))
    return tuple(slice(0, n) if i in axes else kept.pop(0) for i, n in enumerate(shape))


def reduced(name: str, x: Array, axes: Collection[int], box: Box) -> Array:
    require(x.size and all(axis < x.ndim for axis in axes))
    return reshaped(np.asarray(REDUCTIONS[name](x.astype(np.float64), tuple(axes))), extents(box))


def _reduction(call: Call, box: Box) -> Array:
    shape = call.inputs[0].shape
    # No axes mean none or all, by an attribute that graphs leave out. The shape tells.
    if shape == call.shape:
        return call.read(0, box)
    axes = {axis_of(x, len(shape)) for x in call.parameter("axes", 1)} or range(len(shape))
    return reduced(
        call.op.type.removesuffix("D"), call.read(0, unreduced(shape, axes, box)), axes, box
    )


def _bias_gradient(call: Call, box: Box) -> Array:
    source, kept = call.guessed("source"), call.guessed("kept")
    whole = list(boxes.whole(call.inputs[source].shape))
    require(kept < len(whole))
    (whole[kept],) = box
    terms = np.moveaxis(call.read(source, tuple(whole)), kept, 0)
    return terms.reshape(len(terms), -1).sum(1, np.float64)


def _softmax(call: Call, box: Box) -> Array:
    axes = tuple(call.parameter("axes"))
    wide, back = call.spanning(box, axes)
    x = call.numbers(0, wide)
    x = x - x.max(axes, keepdims=True)
    total = np.exp(x).sum(axes, keepdims=True)
    return (x - np.log(total) if call.op.type in _LOGARITHMS else np.exp(x) / total)[back]


def _layer_norm(call: Call, box: Box) -> Array:
    gamma = 1 + (call.op.type == "LayerNormV4")  # which first takes the normalised shape
    first = -call.inputs[1].tensor.size if gamma == 2 else call.attr("begin_norm_axis")
    axes = tuple(range(axis_of(first, len(box)), len(box)))
    wide, back = call.spanning(box, axes)
    x = call.numbers(0, wide)
    centred = x - x.mean(axes, keepdims=True)
    variance = (centred * centred).mean(axes, keepdims=True)
    normal = (centred / np.sqrt(variance + call.attr("epsilon")))[back]
    normal = normal * call.broadcast(gamma, box) if len(call.inputs) > gamma else normal
    return normal + call.broadcast(gamma + 1, box) if len(call.inputs) > gamma + 1 else normal


def _rms_norm(call: Call, box: Box) -> Array:
    gamma = len(call.inputs) - 1
    axes = tuple(range(len(box)))[-max(len(squeezed(call.inputs[gamma].shape)), 1) :]
    wide, back = call.spanning(box, axes)
    x = call.numbers(0, wide)
    power = (x * x).mean(axes, keepdims=True)
    return (x / np.sqrt(power + call.attr("epsilon")))[back] * call.broadcast(gamma, box)


def _batch_norm(call: Call, box: Box) -> Array:
    if call.get("is_training"):
        raise Declined(Message("declined.form"))
    scale, offset, mean, variance = (call.per_channel(slot, box) for slot in range(1, 5))
    return (call.numbers(0, box) - mean) / np.sqrt(variance + call.attr("epsilon")) * scale + offset


def _folded_batch_norm(call: Call, box: Box) -> Array:
    """The compiler has worked its statistics into a factor and a term, in one of two ways."""
    require(len(call.inputs) > 2)
    term, factor, *more = (call.per_channel(slot, box) for slot in range(1, len(call.inputs)))
    x = call.read(0, box)
    result = (x + term) * factor if call.attr("adds_first") else x * factor + term
    result = result * more[0] if more else result
    return result + more[1] if more[1:] else result


def _bias_add(call: Call, box: Box) -> Array:
    return call.read(0, box) + call.per_channel(1, box)


def _from_axis(call: Call, slot: int, box: Box) -> Array:
    """Caffe's broadcasting, where an operand's first axis lies along `axis`."""
    shape, axis = call.inputs[slot].shape, call.get("axis", 1)
    if len(shape) == len(box) or not shape:
        return call.broadcast(slot, box)
    require(isinstance(axis, int))
    axis = axis_of(axis, len(box))
    values = call.read(slot, broadcast_box(shape, box[axis : axis + len(shape)]))
    return values.reshape(values.shape + (1,) * (len(box) - axis - len(shape)))


def _scale(call: Call, box: Box) -> Array:
    result = call.read(0, box) * _from_axis(call, 1, box)
    return result + _from_axis(call, 2, box) if len(call.inputs) > 2 else result


def _local_response(call: Call, box: Box) -> Array:
    if call.get("norm_region", "ACROSS_CHANNELS") != "ACROSS_CHANNELS":
        raise Declined(Message("declined.form"))
    axis, radius = call.channel_axis(), call.attr("depth_radius")
    wide, back = call.spanning(box, [axis])
    require(radius >= 0)
    require_room([2 * radius, math.prod(extents(box))], 0)
    x = call.read(0, wide)
    squares = np.pad(x * x, [(radius * (i == axis),) * 2 for i in range(x.ndim)])
    sums = np.lib.stride_tricks.sliding_window_view(squares, 2 * radius + 1, axis).sum(-1)
    return np.asarray(x / (call.get("bias", 1) + call.attr("alpha") * sums) ** call.attr("beta"))[
        back
    ]


LAYER_NORMS = ("LayerNorm", "LayerNormV3", "LayerNormalization")
REPLAYS: dict[str, Function] = {
    **dict.fromkeys(("Softmax", "SoftmaxV2", *_LOGARITHMS), _softmax),
    **dict.fromkeys(("BiasAddGrad", "Gradient"), _bias_gradient),
    **dict.fromkeys((*LAYER_NORMS, "LayerNormV4"), _layer_norm),
    **dict.fromkeys(("BatchNorm", "BNInfer"), _batch_norm),
    **{name + form: _reduction for name in REDUCTIONS for form in ("", "D")},
    "Bias": lambda call, box: call.read(0, box) + _from_axis(call, 1, box),
    "BiasAdd": _bias_add,
    "BNInferenceD": _folded_batch_norm,
    "LRN": _local_response,
    "RmsNorm": _rms_norm,
    "Scale": _scale,
}
