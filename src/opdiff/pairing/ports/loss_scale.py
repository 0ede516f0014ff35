"""A common factor on all of one side's gradients, as a GradScaler puts there."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import FLOAT32, Array
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run, Slots
from opdiff.core.tensor import Tensor
from opdiff.formats import calls
from opdiff.pairing.calls.records import tensors
from opdiff.pairing.calls.tensors import view_of
from opdiff.pairing.ports.mosaics import computed

_GLANCE = 1 << 14  # elements that show that there is no scale


def without_loss_scale(actual: Run, reference: Run) -> tuple[Run, Run]:
    """Both recordings, where the side with larger gradients has them divided by its loss scale.

    The totals that an optimiser sees stay as they are, so a scale that is never undone is a fault.
    """
    sides = [actual, reference]
    firsts = [next((x for x in run.ops if _is_backward(x)), None) for run in sides]
    own, other = (_norm(x, _GLANCE) if x else 0.0 for x in firsts)
    if own < thresholds.CLEARLY * other and other < thresholds.CLEARLY * own:
        return actual, reference
    own, other = (_norm(x) if x else 0.0 for x in firsts)
    if not (0 < own < math.inf and 0 < other < math.inf):
        return actual, reference
    power = math.log2(own / other)
    scale, scaled = 2.0 ** abs(round(power)), int(power < 0)
    is_power = abs(power - round(power)) < thresholds.BFLOAT16_TOLERANCE
    if not is_power or scale < thresholds.LEAST_LOSS_SCALE:
        return actual, reference
    run = sides[scaled]
    totals = [
        math.hypot(*(_norm(x) for x in side.ops if x.type == calls.TOTAL_GRADIENT))
        for side in sides
    ]
    is_stepped = any(x.type == calls.UPDATE for x in run.ops)
    is_left_on = not is_stepped and totals[scaled] > math.sqrt(scale) * totals[1 - scaled]
    records = [
        x._replace(inputs=_divided(x.inputs, scale), outputs=_divided(x.outputs, scale))
        if _is_backward(x) or (is_left_on and x.type == calls.TOTAL_GRADIENT)
        else x
        for x in run.ops
    ]
    note = Message("ports.loss_scale", path=run.path, scale=int(scale))
    sides[scaled] = replace(run, ops=records, notes=(*run.notes, note))
    return sides[0], sides[1]


def _is_backward(record: OpRecord) -> bool:
    is_named = ".backward." in record.name or ".grad" in record.name
    place = is_named and calls.place_of(record.name)
    return record.type == calls.GRADIENT or bool(place and place.side in ("grad", "backward"))


def _norm(record: OpRecord, most: float = math.inf) -> float:
    """Of the first values of its first result."""
    for _, x in tensors(record.outputs)[:1]:
        if x.dtype.kind == "float":
            values = view_of(x).head(int(min(x.size, most))).read()
            return float(np.linalg.norm(values.astype(np.float32)))
    return 0.0


def _divided(slots: Slots, scale: float) -> Slots:
    """In float32: float16 could not hold the small values, which is why they were scaled."""
    return {
        slot: computed(_widened(x), x.shape, partial(_quotient, x, scale))
        if isinstance(x, Tensor)
        else x
        for slot, x in slots.items()
    }


def _widened(tensor: Tensor) -> Tensor:
    return tensor._replace(dtype=FLOAT32) if tensor.dtype.name == "float16" else tensor


def _quotient(tensor: Tensor, scale: float) -> Array:
    values = tensor.read()
    return np.asarray(values / np.promote_types(values.dtype, np.float32).type(scale))
