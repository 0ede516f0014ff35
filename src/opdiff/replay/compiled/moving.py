"""Replay of the operators that only move data."""

import math
from typing import Any

import numpy as np

from opdiff.core.boxes import Box, extents
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.replay.compiled.call import Call, Function, Inputs
from opdiff.replay.protocol import Declined

_NEAR_ROWS = 64  # that cost less to read through than to skip


def _same_values(call: Call, box: Box) -> Array:
    """Cast and TransData. A cast's rounding or truncation happens when the result is typed."""
    view = call.inputs[0]
    if math.prod(view.shape) != math.prod(call.shape):
        raise Declined(Message("declined.shapes"))
    return call._replace(inputs=Inputs([view.reshaped(call.shape)], [False])).read(0, box)


def _broadcast(call: Call, box: Box) -> Array:
    return np.broadcast_to(call.broadcast(0, box), extents(box))


def _transpose(call: Call, box: Box) -> Array:
    order = call.get("order") or call.parameter("perm", 1)
    return call.read(0, tuple(box[order.index(i)] for i in range(len(box)))).transpose(order)


def _concat(call: Call, box: Box) -> Array:
    slots = list(range(len(call.inputs)))
    if (dim := call.get("concat_dim")) is None:  # TensorFlow's forms have it as an input
        dim = call.read(slots.pop(-1 if call.op.type == "ConcatV2" else 0)).item()
    axis = dim % len(box)
    pieces = [
        call.read(slot, (*box[:axis], slice(0, call.inputs[slot].shape[axis]), *box[axis + 1 :]))
        for slot in slots
    ]
    return np.concatenate(pieces, axis)[(slice(None),) * axis + (box[axis],)]


def _pack(call: Call, box: Box) -> Array:
    axis = call.attr("axis") % len(box)
    slots = range(len(call.inputs))[box[axis]]
    return np.stack([call.read(slot, box[:axis] + box[axis + 1 :]) for slot in slots], axis)


def _split(call: Call, box: Box) -> Array:
    is_even = call.op.type in ("Split", "SplitD")
    source = int(call.op.type == "Split" and len(call.inputs) == 2)  # its axis comes first
    axis = int(np.ravel(call.parameter("split_dim", 0 if source else 2))[0]) % len(box)
    if is_even:
        start = call.shape[axis] * call.slot
    else:
        sizes = call.parameter("size_splits", 1)
        rest = call.inputs[0].shape[axis] - sum(size for size in sizes if size >= 0)
        start = sum(size if size >= 0 else rest for size in sizes[: call.slot])
    part = slice(box[axis].start + start, box[axis].stop + start)
    return call.read(source, (*box[:axis], part, *box[axis + 1 :]))


def _slice(call: Call, box: Box) -> Array:
    offsets = zip(call.parameter("offsets", 1), box, strict=True)
    return call.read(0, tuple(slice(x.start + offset, x.stop + offset) for offset, x in offsets))


def _strided_slice(call: Call, box: Box) -> Array:
    def is_masked(name: str, place: int) -> bool:
        return bool(call.get(f"{name}_mask", 0) >> place & 1)

    begins, ends = call.parameter("begin", 1), call.parameter("end", 2)
    cuts: list[Any] = []
    for k, (begin, end, step) in enumerate(
        zip(begins, ends, call.parameter("strides", 3), strict=True)
    ):
        if is_masked("ellipsis", k) or is_masked("new_axis", k):
            cuts.append(... if is_masked("ellipsis", k) else None)
        elif is_masked("shrink_axis", k):
            cuts.append(begin)
        else:
            cuts.append(
                slice(
                    None if is_masked("begin", k) else begin,
                    None if is_masked("end", k) else end,
                    step,
                )
            )
    return np.asarray(call.read(0)[tuple(cuts)]).reshape(call.shape)[box]


def _slice_along_axes(call: Call, box: Box) -> Array:
    """ONNX's Slice, whose axes and steps may be left out."""
    begins, ends, *more = (call.read(slot).tolist() for slot in range(1, len(call.inputs)))
    axes = more[0] if more else range(len(begins))
    steps = more[1] if more[1:] else [1] * len(begins)
    cuts = [slice(None)] * len(box)
    for axis, *cut in zip(axes, begins, ends, steps, strict=True):
        cuts[axis] = slice(*cut)
    return call.read(0)[tuple(cuts)].reshape(call.shape)[box]


def _taken(call: Call, places: list[Array]) -> Array:
    """The first input at these places along each axis, of which only the range is read."""
    x = call.read(0, tuple(slice(int(each.min()), int(each.max()) + 1) for each in places))
    return x[np.ix_(*(each - each.min() for each in places))]


def _tile(call: Call, box: Box) -> Array:
    return _taken(call, [np.r_[x] % n for x, n in zip(box, call.inputs[0].shape, strict=True)])


def _pad(call: Call, box: Box) -> Array:
    widths, mode = np.asarray(call.parameter("paddings", 1)), call.get("mode", "constant").lower()
    pairs = (
        widths.reshape(-1, 2) if call.get("paddings_contiguous", True) else widths.reshape(2, -1).T
    )
    rule: dict[str, Any] = {"constant_values": -1} if mode == "constant" else {}
    places = [
        np.pad(np.arange(n), pair, mode, **rule)[part]
        for n, pair, part in zip(call.inputs[0].shape, pairs, box, strict=True)
    ]
    result = _taken(call, [each.clip(0) for each in places])
    fill = call.read(2).item() if len(call.inputs) > 2 else call.get("constant_values", 0)
    for axis, each in enumerate(places):
        result[(slice(None),) * axis + (each < 0,)] = fill
    return result


def _gather(call: Call, box: Box) -> Array:
    if call.op.attrs.get("batch_dims"):
        raise Declined(Message("declined.form"))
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
        raise Declined(Message("declined.undefined"))  # which of two updates wins is not defined
    result[tuple(places.T)] = call.read(2).reshape(len(places), *result.shape[places.shape[1] :])
    return result[box]


REPLAYS: dict[str, Function] = {
    **dict.fromkeys(("Cast", "TransData", "Identity", "MemcpyAsync", "Reshape"), _same_values),
    **dict.fromkeys(("Flatten", "FlattenV2", "Squeeze", "Unsqueeze", "ExpandDims"), _same_values),
    **dict.fromkeys(("Transpose", "TransposeD", "Permute"), _transpose),
    **dict.fromkeys(("Concat", "ConcatD", "ConcatV2", "ConcatV2D"), _concat),
    **dict.fromkeys(("Split", "SplitD", "SplitV", "SplitVD"), _split),
    **dict.fromkeys(("Slice", "SliceD"), _slice),
    **dict.fromkeys(("StridedSlice", "StridedSliceD"), _strided_slice),
    **dict.fromkeys(("Gather", "GatherV2", "GatherV2D"), _gather),
    **dict.fromkeys(("BroadcastTo", "BroadcastToD", "Expand"), _broadcast),
    **dict.fromkeys(("Pad", "PadD", "PadV3", "PadV3D", "MirrorPad"), _pad),
    **dict.fromkeys(("Tile", "TileD"), _tile),
    "GatherNd": _gather_nd,
    "Pack": _pack,
    "ScatterNdUpdate": _scatter,
    "StridedSliceV2": _slice_along_axes,
}
