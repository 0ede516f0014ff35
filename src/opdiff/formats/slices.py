"""FFTS+ slices: one operator that ran in pieces, with a file for each."""

import math
import os
import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from opdiff.core.errors import DamagedFile
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor, Unreadable

ATTRIBUTE = "_sgt_json_info"
_NUMBER = re.compile(r"_lxslice([0-9]{1,9})")
_SUBGRAPH = re.compile(r".*_sgt_graph_[0-9]+[^0-9](?=.)")

Box = tuple[tuple[int, int], ...]  # each axis's start and end


class Slicing(NamedTuple):
    automatic: bool  # all slices have one name, and their headers state the whole shapes
    expected: int
    cuts: list[list[int]]  # by output and axis, the number of pieces
    input_boxes: list[list[Box]]  # by thread and tensor
    output_boxes: list[list[Box]]
    whole_origin_shapes: Sequence[Shape | None] = ()  # by output, in automatic mode


def whole_name(name: str) -> str:
    """An operator's name without the marks that slicing adds."""
    if "_lxslice" not in name and "_sgt_graph_" not in name:
        return name
    prefix = _SUBGRAPH.match(name)
    return _NUMBER.sub("", name[prefix.end() :] if prefix else name)


def number(name: str) -> int | None:
    """Which manual slice a name stands for."""
    found = _NUMBER.findall(name)
    return int(found[-1]) if found else None


def parse(text: str) -> Slicing:
    import orjson

    try:
        info = orjson.loads(text)
        return Slicing(
            bool(info.get("threadMode")),
            int(info.get("slice_instance_num") or 0),
            [[*map(int, cuts)] for cuts in info.get("outputCutList") or ()],
            _boxes(info.get("input_tensor_slice")),
            _boxes(info.get("output_tensor_slice")),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedFile(Message("formats.bad_attribute", attribute=ATTRIBUTE)) from error


def _boxes(threads: Any) -> list[list[Box]]:
    return [
        [tuple((int(axis["lower"]), int(axis["higher"])) for axis in box) for box in thread]
        for thread in threads or ()
    ]


def merge(pieces: dict[int, OpRecord], slicing: Slicing | None, is_ragged: bool) -> OpRecord:
    """One record from each slice's newest. `is_ragged`: some were dumped more often than others."""
    ordered = [pieces[k] for k in sorted(pieces)]
    newest = max(ordered, key=lambda op: op.timestamp)
    if damaged := next((op for op in ordered if op.damage), None):
        return damaged
    is_cut = slicing and any(n > 1 for cuts in slicing.cuts for n in cuts)
    if (slicing and not is_cut) or (not slicing and len(ordered) == 1):
        return newest
    file = os.path.basename(newest.path)
    fault = None
    if not slicing:
        fault = Unreadable(Message("formats.slices_unjoined", file=file))
    elif is_ragged or len(ordered) != (slicing.expected or len(ordered)):
        fault = Unreadable(Message("formats.slices_missing", file=file, count=slicing.expected))
    outputs: dict[int, Tensor | Unreadable] = {}
    for slot in sorted({slot for op in ordered for slot in op.outputs}):
        parts = [
            op.outputs.get(slot) or Unreadable(Message("formats.slice_lacks_output", path=op.path))
            for op in ordered
        ]
        fault_here = fault or next((part for part in parts if isinstance(part, Unreadable)), None)
        tensors = [part for part in parts if isinstance(part, Tensor)]
        outputs[slot] = fault_here or _joined(tensors, slicing, slot)
    apart = Unreadable(Message("formats.slices_overlap", file=file), False)
    inputs = dict.fromkeys(newest.inputs, apart)
    return ordered[0]._replace(timestamp=newest.timestamp, inputs=inputs, outputs=outputs)


def _joined(parts: list[Tensor], slicing: Slicing | None, slot: int) -> Tensor | Unreadable:
    first = parts[0]
    cuts = slicing.cuts[slot] if slicing and slot < len(slicing.cuts) else []
    axes = [axis for axis, count in enumerate(cuts) if count > 1]
    if not (slicing and axes):
        return first
    boxes = [thread[slot] for thread in slicing.output_boxes if slot < len(thread)]
    placed = _place(parts, axes, boxes)
    if placed is None:
        file = os.path.basename(first.path)
        return Unreadable(Message("formats.slices_misfit", file=file, slot=slot))
    shape, starts = placed
    origin_shape = shape if first.origin_shape == first.shape else None
    if slot < len(slicing.whole_origin_shapes):
        origin_shape = slicing.whole_origin_shapes[slot]
    fetch = partial(_assemble, shape, tuple(zip(starts, parts, strict=True)))
    return first._replace(offset=0, shape=shape, origin_shape=origin_shape, fetch=fetch)


def _place(
    parts: list[Tensor], axes: list[int], boxes: list[Box]
) -> tuple[Shape, list[Shape]] | None:
    """The whole shape and each part's start, if the parts form a full grid."""
    first, rank = parts[0], len(parts[0].shape)
    alike = all(
        (len(p.shape), p.dtype, p.layout) == (rank, first.dtype, first.layout) for p in parts
    )
    if not alike or axes[-1] >= rank:
        return None
    if len(axes) == 1:
        cells = [tuple(k * (axis in axes) for axis in range(rank)) for k in range(len(parts))]
    elif len(boxes) == len(parts) and all(len(box) == rank for box in boxes):
        cells = [tuple(start for start, _ in box) for box in boxes]
    else:
        return None
    edges, shape = [], []
    for axis in range(rank):
        bands = sorted({(c[axis], p.shape[axis]) for c, p in zip(cells, parts, strict=True)})
        *starts, end = accumulate((extent for _, extent in bands), initial=0)
        edges.append({cell: start for (cell, _), start in zip(bands, starts, strict=True)})
        shape.append(end)
        if len(edges[-1]) != len(bands):
            return None
    if not len(set(cells)) == len(cells) == math.prod(map(len, edges)):
        return None
    return tuple(shape), [tuple(e[c] for e, c in zip(edges, cell, strict=True)) for cell in cells]


def _assemble(shape: Shape, placed: tuple[tuple[Shape, Tensor], ...]) -> bytes:
    dtype = placed[0][1].dtype
    whole = np.empty(shape, dtype.decoded)
    for start, part in placed:
        box = tuple(slice(s, s + n) for s, n in zip(start, part.shape, strict=True))
        whole[box] = part.stored()
    return dtype.encode(whole).tobytes()
