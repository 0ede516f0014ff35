"""Graphs that are measured on the reference, and so need to know nothing about the operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.frameworks.onnx_nodes import reads
from opdiff.remedies.equivalents.likeness import is_alike
from opdiff.remedies.equivalents.sketch import Sketch, require

_MOST_ELEMENTS = 1 << 22  # of a measured constant
_MOST_PROBED = 1 << 28  # elements that measuring one matrix may put through the reference


def axis_matrices(sketch: Sketch) -> str:
    """An operator that is linear along each axis, such as Resize, as one matrix for each."""
    y, mixed = sketch.x, _mixed_axes(sketch)
    sketch.pin(mixed)
    level = sketch.run(np.ones_like(sketch.input))
    peak = np.unravel_index(np.abs(level).argmax(), level.shape)
    require(level[peak])
    for axis in mixed:
        matrix = _matrix(sketch.run, sketch.input, level.shape, axis, mixed, peak)
        # Each was measured with the gain of all the others.
        matrix = matrix if axis == mixed[0] else matrix / level[peak]
        there, back = sketch.last(axis)
        y = sketch.transposed(sketch.add("MatMul", sketch.transposed(y, there), matrix), back)
    return y


def one_matrix(sketch: Sketch) -> str:
    """A linear operator that mixes its last axes with each other, as one matrix for them all."""
    x, shape, first = sketch.input, sketch.result.shape, _mixed_axes(sketch)[0]
    require(first < x.ndim - 1)
    sketch.pin(range(first, x.ndim))
    flat, result = x.reshape(*x.shape[:first], -1), (*shape[:first], math.prod(shape[first:]))

    def run(probe: Array) -> Array:
        return sketch.run(probe.reshape(x.shape)).reshape(result)

    matrix = _matrix(run, flat, result, first, [first], [0] * flat.ndim)
    y = sketch.add("MatMul", sketch.add("Reshape", sketch.x, [0] * first + [-1]), matrix)
    return sketch.add("Reshape", y, [0] * first + list(shape[first:]))


def index_map(sketch: Sketch) -> str:
    """An operator that only moves values or fills in one, as a Gather of where each came from."""
    x = sketch.input
    require(_reads_only_x(sketch) and x.dtype == np.float32 and x.size < _MOST_ELEMENTS)
    require(0 < sketch.result.size <= _MOST_ELEMENTS and sketch.result.dtype == x.dtype)
    filling = sketch.run(np.zeros_like(x))
    places = sketch.run(np.arange(1, x.size + 1, dtype=x.dtype).reshape(x.shape))
    places = np.where(places == filling, 0, places)
    require(np.isin(places, np.arange(x.size + 1)).all())
    # The leading axes that it leaves alone stay as they are, so the batch may be dynamic.
    first = 0
    while first < min(x.ndim, places.ndim) - 1 and x.shape[first] == len(places):
        step = math.prod(x.shape[first + 1 :])
        offsets = np.arange(len(places)).reshape(-1, *[1] * (places.ndim - 1)) * step
        if (places[0] > step).any() or (places != (places[0] + offsets) * (places[0] > 0)).any():
            break
        places, filling, first = places[0], filling[0], first + 1
    sketch.pin(range(first, x.ndim))
    flat = sketch.add("Reshape", sketch.x, [0] * first + [-1])
    y = sketch.add("Gather", flat, np.maximum(places - 1, 0).astype(np.int64), axis=first)
    return y if places.all() else sketch.add("Where", places > 0, y, filling)


def _reads_only_x(sketch: Sketch) -> bool:
    others = set(reads(sketch.node)) - {sketch.x}
    return others <= sketch.specimen.fixed and sketch.x not in sketch.node.input[1:]


def _mixed_axes(sketch: Sketch) -> list[int]:
    """The axes along which a linear operator mixes or moves values."""
    require(sketch.node.op_type not in ("MatMul", "Gemm"))  # it would only become itself
    x, shape = sketch.input, sketch.result.shape
    require(_reads_only_x(sketch) and x.dtype.kind == "f" and x.ndim == len(shape) and x.size)
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, *x.shape)).astype(x.dtype)
    y = sketch.run(a)
    require(y.dtype == x.dtype and is_alike(sketch.run(a - b), y - sketch.run(b)))

    def is_carried(axis: int) -> bool:
        along = [extent if each == axis else 1 for each, extent in enumerate(x.shape)]
        gains = rng.uniform(0.5, 2, along).astype(x.dtype)
        return x.shape[axis] == shape[axis] and is_alike(sketch.run(a * gains), y * gains)

    mixed = [axis for axis in range(x.ndim) if not is_carried(axis)]
    require(mixed)
    return mixed


def _matrix(
    run: Callable[[Array], Array],
    x: Array,
    result: Sequence[int],
    axis: int,
    mixed: Sequence[int],
    peak: Sequence[int | np.intp],
) -> Array:
    """The response to each position along `axis`, read where the other mixed axes are at `peak`.

    The axes that are not mixed carry different probes side by side, which saves runs.
    """
    length = x.shape[axis]
    lanes = [1 if each in mixed else extent for each, extent in enumerate(x.shape)]
    count = math.prod(lanes)
    require(length * result[axis] <= _MOST_ELEMENTS and length / count * x.size <= _MOST_PROBED)
    positions = np.arange(length).reshape([-1 if each == axis else 1 for each in range(x.ndim)])
    at = [slice(p, p + 1) if n in mixed and n != axis else slice(None) for n, p in enumerate(peak)]
    rows = []
    for start in range(0, length, count):
        probe = positions == start + np.arange(count).reshape(lanes)
        response = run(np.broadcast_to(probe, x.shape).astype(x.dtype))[tuple(at)]
        rows.append(np.moveaxis(response, axis, -1).reshape(count, -1))
    return np.concatenate(rows)[:length]
