"""Replay of the operators that work element by element, along axes, or by moving data."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box, extents
from opdiff.core.dtypes import Array
from opdiff.replay.compiled.call import Call, Inputs
from opdiff.replay.knobs import narrowed
from opdiff.replay.protocol import Declined

Function = Callable[[Call, Box], Array]
_NEAR_ROWS = 64  # that cost less to read through than to skip


def _erf(x: Array) -> Array:
    """Abramowitz and Stegun 7.1.26, good to 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
    return np.sign(x) * (1 - reduce(lambda y, c: (y + c) * t, series, 0 * t) * np.exp(-x * x))


def _gelu(call: Call, box: Box) -> Array:
    x = call.broadcast(0, box)
    if call.attr("approximate") == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + _erf(x * math.sqrt(0.5)))


ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("Add", "AddV2"), np.add),
    **dict.fromkeys(("Select", "SelectV2", "Where"), np.where),
    **dict.fromkeys(("Div", "RealDiv"), np.divide),
    **dict.fromkeys(("GreaterEqual", "GreaterOrEqual"), np.greater_equal),
    **dict.fromkeys(("LessEqual", "LessOrEqual"), np.less_equal),
    "Abs": np.abs,
    "AddN": lambda *terms: reduce(np.add, terms),
    "Ceil": np.ceil,
    "ClipByValue": np.clip,
    "Cos": np.cos,
    "Equal": np.equal,
    "Erf": _erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "Less": np.less,
    "Log": np.log,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "Pow": np.power,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "ReluGrad": lambda gradients, features: np.where(features > 0, gradients, 0),
    "Round": np.rint,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Square": np.square,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


def _elementwise(call: Call, box: Box) -> Array:
    operands = [call.broadcast(slot, box) for slot in range(len(call.inputs))]
    function = ELEMENTWISE[call.op.type]
    if len(operands) != getattr(function, "nin", len(operands)):
        raise Declined  # NumPy would take a further operand for its output
    return np.broadcast_to(function(*operands), extents(box))


def _leaky_relu(call: Call, box: Box) -> Array:
    x = call.broadcast(0, box)
    return np.where(x < 0, x * call.attr("negative_slope"), x)


def _same_values(call: Call, box: Box) -> Array:
    """Cast and TransData. A cast's rounding or truncation happens when the result is typed."""
    view = call.inputs[0]
    if math.prod(view.shape) != math.prod(call.shape):
        raise Declined
    return call._replace(inputs=Inputs([view.reshaped(call.shape)], [False])).read(0, box)


def _broadcast(call: Call, box: Box) -> Array:
    return np.broadcast_to(call.broadcast(0, box), extents(box))


def _transpose(call: Call, box: Box) -> Array:
    order = call.parameter("perm", 1)
    return call.read(0, tuple(box[order.index(i)] for i in range(len(box)))).transpose(order)


def _concat(call: Call, box: Box) -> Array:
    axis = call.attr("concat_dim") % len(box)
    pieces = [
        call.read(slot, (*box[:axis], slice(0, view.shape[axis]), *box[axis + 1 :]))
        for slot, view in enumerate(call.inputs)
    ]
    return np.concatenate(pieces, axis)[(slice(None),) * axis + (box[axis],)]


def _split(call: Call, box: Box) -> Array:
    axis = call.attr("split_dim") % len(box)
    is_even = call.op.type in ("Split", "SplitD")
    start = call.shape[axis] * call.slot if is_even else sum(call.attr("size_splits")[: call.slot])
    part = slice(box[axis].start + start, box[axis].stop + start)
    return call.read(0, (*box[:axis], part, *box[axis + 1 :]))


def _slice(call: Call, box: Box) -> Array:
    offsets = zip(call.parameter("offsets", 1), box, strict=True)
    return call.read(0, tuple(slice(x.start + offset, x.stop + offset) for offset, x in offsets))


def _strided_slice(call: Call, box: Box) -> Array:
    masks = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    if any(call.op.attrs.get(f"{name}_mask") for name in masks):
        raise Declined
    cuts = map(slice, call.attr("begin"), call.attr("end"), call.attr("strides"))
    return call.read(0)[tuple(cuts)][box]


def _gather(call: Call, box: Box) -> Array:
    if call.op.attrs.get("batch_dims"):
        raise Declined
    table, indices = call.inputs[0].shape, call.read(1)
    axis = int(np.ravel(call.parameter("axis", 2))[0]) % len(table)
    inner = box[axis + indices.ndim :]
    wanted = indices[box[axis : axis + indices.ndim]] % table[axis]
    rows, places = np.unique(wanted, return_inverse=True)
    # An embedding table is large, and few of its rows are wanted.
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > _NEAR_ROWS) + 1)
    pieces = [
        call.read(0, (*box[:axis], slice(int(run[0]), int(run[-1]) + 1), *inner)).take(
            run - run[0], axis
        )
        for run in runs
    ]
    return np.concatenate(pieces, axis).take(places.reshape(wanted.shape), axis)


def _gather_nd(call: Call, box: Box) -> Array:
    indices = call.read(1)
    places = np.moveaxis(indices, -1, 0) if call.attr("has_index_axis") else [indices]
    return call.read(0)[tuple(places)][box]


def _scatter(call: Call, box: Box) -> Array:
    result, indices = call.read(0).copy(), call.read(1)
    places = indices.reshape(-1, indices.shape[-1]) % result.shape[: indices.shape[-1]]
    if len(np.unique(places, axis=0)) < len(places):
        raise Declined  # which of two updates wins is not defined
    result[tuple(places.T)] = call.read(2).reshape(len(places), *result.shape[places.shape[1] :])
    return result[box]


def _reduction(function: Callable[..., Array]) -> Function:
    def replay(call: Call, box: Box) -> Array:
        rank = len(call.inputs[0].shape)
        axes = sorted({axis % rank for axis in np.ravel(call.parameter("axes", 1))}) or range(rank)
        kept = iter(box)
        full = (
            box
            if len(box) == rank
            else [slice(0) if i in axes else next(kept) for i in range(rank)]
        )
        x = call.read(0, call.spanning(tuple(full), axes)[0])
        return function(x.astype(np.float64), tuple(axes)).reshape(extents(box))

    return replay


def _bias_gradient(call: Call, box: Box) -> Array:
    source, kept = call.attr("source"), call.attr("kept")
    whole = list(boxes.whole(call.inputs[source].shape))
    (whole[kept],) = box
    terms = np.moveaxis(call.read(source, tuple(whole)), kept, 0)
    return terms.reshape(len(terms), -1).sum(1, np.float64)


def _gated(call: Call, box: Box) -> Array:
    """A module's backward call has its forward input and its gradient, among others."""
    gradient, features = (call.broadcast(slot, box) for slot in call.attr("sources"))
    return np.where(features > 0, gradient, 0)


def _softmax(call: Call, box: Box) -> Array:
    axes = tuple(call.attr("axes"))
    wide, back = call.spanning(box, axes)
    x = call.read(0, wide)
    x = x - x.max(axes, keepdims=True)
    total = np.exp(x).sum(axes, keepdims=True)
    return (x - np.log(total) if call.op.type.startswith("Log") else np.exp(x) / total)[back]


def _layer_norm(call: Call, box: Box) -> Array:
    axes = tuple(range(call.attr("begin_norm_axis") % len(box), len(box)))
    wide, back = call.spanning(box, axes)
    x, overflow = call.read(0, wide), call.turned.get("overflow")
    centred = narrowed(x - x.mean(axes, keepdims=True), overflow)
    variance = narrowed(centred * centred, overflow).mean(axes, keepdims=True)
    normal = (centred / np.sqrt(variance + call.attr("epsilon")))[back]
    return normal * call.broadcast(1, box) + (call.broadcast(2, box) if len(call.inputs) > 2 else 0)


REPLAYS: dict[str, Function] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("Cast", "TransData", "Identity", "Reshape", "Flatten"), _same_values),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ExpandDims"), _same_values),
    **dict.fromkeys(("Transpose", "TransposeD"), _transpose),
    **dict.fromkeys(("Concat", "ConcatD", "ConcatV2D"), _concat),
    **dict.fromkeys(("Split", "SplitD", "SplitVD"), _split),
    **dict.fromkeys(("Slice", "SliceD"), _slice),
    **dict.fromkeys(("Gather", "GatherV2", "GatherV2D"), _gather),
    **dict.fromkeys(("Softmax", "SoftmaxV2", "LogSoftmax", "LogSoftmaxV2"), _softmax),
    **dict.fromkeys(("BroadcastToD", "Expand"), _broadcast),
    **dict.fromkeys(("BiasAddGrad", "Gradient"), _bias_gradient),
    **dict.fromkeys(("Gelu", "GeluV2"), _gelu),
    **{
        f"Reduce{name}{form}": _reduction(getattr(np, name.lower()))
        for name in ("Mean", "Sum", "Max", "Min")
        for form in ("", "D")
    },
    "GatherNd": _gather_nd,
    "LayerNorm": _layer_norm,
    "LeakyRelu": _leaky_relu,
    "ReLUBackward": _gated,
    "ScatterNdUpdate": _scatter,
    "StridedSliceD": _strided_slice,
}
