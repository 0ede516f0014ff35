"""Replay of the operators that only move data."""

import math
from typing import Any

import numpy as np

from opdiff.core.boxes import Box, extents
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.replay.checks import (
    axis_of,
    require,
    require_room,
    reshaped,
    stretched,
)
from opdiff.replay.protocol import Declined
from opdiff.replay.runners.compiled.attributes import misfit
from opdiff.replay.runners.compiled.call import Call, Function, Inputs

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_NEAR_ROWS = 64  # that cost less to read through than to skip


def _same_values(call: Call, box: Box) -> Array:
    """Cast and TransData. A cast's rounding or truncation happens when the result is typed."""
    view = call.inputs[0]
    require(math.prod(view.shape) == math.prod(call.shape))
    return call._replace(inputs=Inputs([view.reshaped(call.shape)], [False])).read(0, box)


def _broadcast(call: Call, box: Box) -> Array:
    return stretched(call.broadcast(0, box), extents(box))


def _transpose(call: Call, box: Box) -> Array:
    order = call.get("order") or call.parameter("perm", 1)
    require(sorted(order) == list(range(len(box))))
    order = [*map(int, order)]
    return call.read(0, tuple(box[order.index(i)] for i in range(len(box)))).transpose(order)


def _concat(call: Call, box: Box) -> Array:
    slots = list(range(len(call.inputs)))
    if call.get("concat_dim") is None and slots:  # TensorFlow's forms have it as an input
        axis = call.axis("concat_dim", len(box), slots.pop(-1 if call.op.type == "ConcatV2" else 0))
    else:
        axis = call.axis("concat_dim", len(box))
    require(slots and all(len(call.inputs[slot].shape) == len(box) for slot in slots))
    pieces = [
        call.read(slot, (*box[:axis], slice(0, call.inputs[slot].shape[axis]), *box[axis + 1 :]))
        for slot in slots
    ]
    return np.concatenate(pieces, axis)[(slice(None),) * axis + (box[axis],)]


def _pack(call: Call, box: Box) -> Array:
    axis = call.axis("axis", len(box))
    require(slots := range(len(call.inputs))[box[axis]])
    return np.stack([call.read(slot, box[:axis] + box[axis + 1 :]) for slot in slots], axis)


def _split(call: Call, box: Box) -> Array:
    is_even = call.op.type in ("Split", "SplitD")
    source = int(call.op.type == "Split" and len(call.inputs) == 2)  # its axis comes first
    axis = call.axis("split_dim", len(box), 0 if source else 2)
    require(len(call.inputs[source].shape) == len(box))
    if is_even:
        start = call.shape[axis] * call.slot
    else:
        sizes = call.parameter("size_splits", 1)
        rest = call.inputs[0].shape[axis] - sum(size for size in sizes if size >= 0)
        start = sum(size if size >= 0 else rest for size in sizes[: call.slot])
    part = slice(box[axis].start + start, box[axis].stop + start)
    return call.read(source, (*box[:axis], part, *box[axis + 1 :]))


def _slice(call: Call, box: Box) -> Array:
    require(len(starts := call.parameter("offsets", 1)) == len(box))
    offsets = zip(starts, box, strict=True)
    return call.read(0, tuple(slice(x.start + offset, x.stop + offset) for offset, x in offsets))


def _strided_slice(call: Call, box: Box) -> Array:
    def is_masked(name: str, place: int) -> bool:
        return bool(call.get(f"{name}_mask", 0) >> place & 1)

    begins, ends = call.parameter("begin", 1), call.parameter("end", 2)
    steps = call.parameter("strides", 3)
    require(len(begins) == len(ends) == len(steps))
    cuts: list[Any] = []
    for k, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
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
    return _cut(call, cuts)[box]


def _cut(call: Call, cuts: list[Any]) -> Array:
    """The first input, indexed by slices, integers, new axes and an ellipsis."""
    shape, taking = call.inputs[0].shape, [cut for cut in cuts if cut is not None]
    spare = len(shape) - len(taking) + taking.count(...)
    require(taking.count(...) <= 1 and spare >= 0)
    if ... in taking:
        at = taking.index(...)
        taking[at : at + 1] = [slice(None)] * spare
    for cut, n in zip(taking, shape, strict=False):
        require(cut.step != 0 if isinstance(cut, slice) else -n <= cut < n)
    return reshaped(np.asarray(call.read(0)[tuple(cuts)]), call.shape)


def _slice_along_axes(call: Call, box: Box) -> Array:
    """ONNX's Slice, whose axes and steps may be left out."""
    require(len(call.inputs) > 2)
    begins, ends, *more = (call.integers(x).ravel().tolist() for x in range(1, len(call.inputs)))
    axes = more[0] if more else range(len(begins))
    steps = more[1] if more[1:] else [1] * len(begins)
    require(len(axes) == len(begins) == len(ends) == len(steps))
    cuts = [slice(None)] * len(box)
    for axis, *cut in zip(axes, begins, ends, steps, strict=True):
        cuts[axis_of(axis, len(box))] = slice(*cut)
    return _cut(call, cuts)[box]


def _taken(call: Call, places: list[Array]) -> Array:
    """The first input at these places along each axis, of which only the range is read."""
    require(all(each.size for each in places))
    x = call.read(0, tuple(slice(int(each.min()), int(each.max()) + 1) for each in places))
    return x[np.ix_(*(each - each.min() for each in places))]


def _tile(call: Call, box: Box) -> Array:
    require(len(box) == len(call.inputs[0].shape))
    return _taken(call, [np.r_[x] % n for x, n in zip(box, call.inputs[0].shape, strict=True)])


def _pad(call: Call, box: Box) -> Array:
    widths, shape = np.asarray(call.parameter("paddings", 1)), call.inputs[0].shape
    mode: Any = str(call.get("mode", "constant")).lower()
    if mode not in _PAD_MODES:
        raise misfit("mode")
    require(box and len(widths) == 2 * len(box) == 2 * len(shape) and 0 not in shape)
    require(widths.min() >= 0)
    require_room([int(widths.max())], max(call.shape))
    pairs = (
        widths.reshape(-1, 2) if call.get("paddings_contiguous", True) else widths.reshape(2, -1).T
    )
    rule: dict[str, Any] = {"constant_values": -1} if mode == "constant" else {}
    places = [
        np.pad(np.arange(n), pair, mode, **rule)[part]
        for n, pair, part in zip(shape, pairs, box, strict=True)
    ]
    result = _taken(call, [each.clip(0) for each in places])
    given = call.read(2) if len(call.inputs) > 2 else np.array(call.get("constant_values", 0))
    fill = reshaped(given, ()).astype(result.dtype)
    for axis, each in enumerate(places):
        result[(slice(None),) * axis + (each < 0,)] = fill
    return result


def _gather(call: Call, box: Box) -> Array:
    if call.op.attrs.get("batch_dims"):
        raise Declined(Message("declined.form"))
    table, indices = call.inputs[0].shape, call.integers(1)
    axis = call.axis("axis", len(table), 2)
    require(table[axis] and len(box) == len(table) - 1 + indices.ndim)
    inner = box[axis + indices.ndim :]
    wanted = indices[box[axis : axis + indices.ndim]] % table[axis]
    require(wanted.size)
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
    indices, shape = np.atleast_1d(call.integers(1)), call.inputs[0].shape
    places = np.moveaxis(indices, -1, 0) if call.guessed("has_index_axis") else indices[None]
    require(len(places) <= len(shape))
    require(all(np.all((-n <= x) & (x < n)) for x, n in zip(places, shape, strict=False)))
    result = np.asarray(call.read(0)[tuple(places)])
    require(result.ndim == len(box))
    return result[box]


def _scatter(call: Call, box: Box) -> Array:
    result, indices = call.read(0).copy(), call.integers(1)
    require(result.shape == call.shape and indices.ndim and 0 < indices.shape[-1] <= result.ndim)
    places = indices.reshape(-1, indices.shape[-1]) % result.shape[: indices.shape[-1]]
    if len(np.unique(places, axis=0)) < len(places):
        raise Declined(Message("declined.undefined"))  # which of two updates wins is not defined
    result[tuple(places.T)] = reshaped(
        call.read(2), (len(places), *result.shape[places.shape[1] :])
    )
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
