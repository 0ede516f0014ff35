"""Constants that no file holds, as the reference's own input and result imply them.

A norm, or arithmetic with a constant, is linear in its constants. So a few rows determine them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.view import View
from opdiff.replay import reading
from opdiff.replay.checks import (
    require,
)
from opdiff.replay.runners.compiled.axes import LAYER_NORMS
from opdiff.replay.runners.compiled.call import Call, Function, Inputs

_SUMS = ("Add", "AddV2", "Sub")
_QUOTIENTS = ("Div", "RealDiv")
_BY_LAST_AXIS = (*LAYER_NORMS, "LayerNormV4", "RmsNorm")
# Not BatchNorm: its mean and its offset can cancel, and their sum does not show their rounding.
TYPES = frozenset((*_SUMS, *_QUOTIENTS, "Mul", "Scale", "Bias", "BiasAdd", *_BY_LAST_AXIS))
# LayerNormV4 first takes the shape that it normalises, of which only the length is read.
_FIXED = {"LayerNormV4": {1: 0.0}}
_FITTED = 1 << 12  # elements, or more where each channel would get too few. It bounds the cost
_LARGEST = 1 << 20  # elements of a constant that differs in every place


def constants(call: Call, function: Function, result: View) -> dict[int, View] | None:
    """By slot, for a `call` on the reference's inputs. None unless they give its `result`."""
    kinds = {view.tensor.dtype.kind for view in (result, *call.inputs.views) if view}
    if call.shape != result.shape or kinds != {"float"} or 0 in call.shape:
        return None
    missing = [slot for slot in range(len(call.inputs)) if not call.inputs.has(slot)]
    fixed = {x: value for x, value in _FIXED.get(call.op.type, {}).items() if x in missing}
    free = [slot for slot in missing if slot not in fixed]
    for kept in _varying_axes(call) if free else ():
        fitted = _fitted(call, function, result, kept, free, fixed)
        if fitted is not None:
            return _views(fitted | fixed)
    return None


def _varying_axes(call: Call) -> Iterator[tuple[int, ...]]:
    """The axes along which the constants may vary, the fewest first."""
    kind, rank, count = call.op.type, len(call.shape), math.prod(call.shape)
    axes = [] if kind == "BiasAdd" else [rank - 1]
    axes += [] if kind in _BY_LAST_AXIS else [call.channel_axis()]
    one_for_all = [] if kind in _BY_LAST_AXIS else [()]
    for kept in dict.fromkeys([*one_for_all, *((axis,) for axis in axes if rank)]):
        # With fewer rows, the fit would follow the reference's rounding, and prove nothing.
        if count >= thresholds.TELLING * math.prod(call.shape[axis] for axis in kept):
            yield kept
    if kind in _SUMS and count <= _LARGEST:
        yield tuple(range(rank))


def _fitted(
    call: Call,
    function: Function,
    result: View,
    kept: tuple[int, ...],
    free: Sequence[int],
    fixed: dict[int, float],
) -> dict[int, Array] | None:
    """By least squares, for each index along the `kept` axes."""
    box = _rows(call.shape, kept)
    is_divisor = call.op.type in _QUOTIENTS and free == [1]

    def run(unit: int | None) -> Array:
        values = {slot: float(slot == unit) for slot in free}
        values = {1: 1.0 if unit else math.inf} if is_divisor else values
        inputs = _with_constants(call.inputs, _views(values | fixed))
        found = function(call._replace(inputs=inputs), box)
        require(found.shape == boxes.extents(box))
        return _by_index(found, kept)

    truth, base = _by_index(reading.read(result, box), kept), run(None)
    terms, rest = np.stack([run(slot) - base for slot in free], 1), truth - base
    if not (np.isfinite(terms).all() and np.isfinite(rest).all()):
        return None
    normal = terms @ terms.swapaxes(1, 2)
    normal = normal * (1 + 1e-12 * np.eye(len(free))) + 1e-300 * np.eye(len(free))
    factors = np.linalg.solve(normal, terms @ rest[..., None])
    left = rest - (factors * terms).sum(1)
    step = max(result.tensor.dtype.roundoff, thresholds.FLOAT32_STEP)
    if not np.linalg.norm(left) <= step * np.linalg.norm(truth):
        return None
    shape = [n if axis in kept else 1 for axis, n in enumerate(call.shape)]
    factors = 1 / factors if is_divisor else factors
    return {slot: factors[:, n].reshape(shape) for n, slot in enumerate(free)}


def _rows(shape: tuple[int, ...], kept: tuple[int, ...]) -> Box:
    others = tuple(1 if axis in kept else n for axis, n in enumerate(shape))
    rows = max(_FITTED // math.prod(shape[axis] for axis in kept), thresholds.TELLING)
    some = boxes.sample(others, (0,) * len(shape), rows)
    return tuple(slice(0, shape[axis]) if axis in kept else x for axis, x in enumerate(some))


def _by_index(values: Array, kept: tuple[int, ...]) -> Array:
    count = math.prod(values.shape[axis] for axis in kept)
    return np.moveaxis(values, kept, range(len(kept))).reshape(count, -1).astype(np.float64)


def _views(values: Mapping[int, Array | float]) -> dict[int, View]:
    return {slot: View.of(np.asarray(x, np.float32)) for slot, x in values.items()}


def _with_constants(inputs: Inputs, found: dict[int, View]) -> Inputs:
    views = [found.get(slot, view) for slot, view in enumerate(inputs.views)]
    return Inputs(views, [slot in found or x for slot, x in enumerate(inputs.constant)])
