"""Replaying a compiled operator from its dumped inputs and attributes, with no model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.graph import Op, Port
from opdiff.core.view import View
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.replay import arithmetic, windows
from opdiff.diagnosis.replay.call import Call, Declined, Knob

REPLAYS = arithmetic.REPLAYS | windows.REPLAYS
# The compiler makes these from many nodes, and their own type says all that they do.
_SPELLED_OUT = ("LayerNorm", "GeluV2")
RESIZE_MODES = ("half_pixel", "align_corners", "asymmetric")
OVERFLOW = Knob("hidden_overflow", "overflow", None, ("saturate", "inf"))


class CompiledReplay(NamedTuple):
    call: Call
    reference_inputs: list[View] | None  # with the device's constants; None if one is missing

    @staticmethod
    def of(flow: Flow, port: Port, result: View) -> CompiledReplay | None:
        op = flow.graph.ops[port.op]
        if (
            op.type not in REPLAYS
            or not _meaning_is_known(op)
            or (port.slot and not op.type.startswith("Split"))
        ):
            return None
        actual, reference = [], []
        for slot in flow.input_slots(op):
            number = flow.input_row(op, slot)
            row = None if number is None else flow.rows[number]
            if row is None or row.actual is None or row.skip == "damaged":
                return None
            shape = row.actual.shape
            stated = op.input_infos[slot].origin_shape if slot < len(op.input_infos) else None
            if row.op != op.name and stated and math.prod(stated) == math.prod(shape):
                shape = stated  # a Reshape was elided between the producer and this operator
            actual.append(row.actual.reshaped(shape))
            if row.reference and not row.skip:
                reference.append(row.reference.reshaped(shape))
            elif row.skip == "constant":
                reference.append(actual[-1])
        call = Call(op, port.slot, result.shape, actual, {})
        return CompiledReplay(call, reference if len(reference) == len(actual) else None)

    def run(self, box: Box, turned: Mapping[str, Any] | None = None) -> Array:
        """Raises Declined if the inputs or attributes are not what this type needs."""
        call = self.call._replace(turned=turned or {})
        try:
            result = np.asarray(REPLAYS[call.op.type](call, box))
        except (ValueError, TypeError, LookupError, ArithmeticError, StopIteration) as error:
            raise Declined from error
        if result.shape != boxes.extents(box):
            raise Declined
        return result

    def on_reference(self) -> CompiledReplay | None:
        inputs = self.reference_inputs
        return None if inputs is None else CompiledReplay(self.call._replace(inputs=inputs), None)

    def knobs(self) -> list[Knob]:
        op = self.call.op
        if op.type == "LayerNorm":
            return [OVERFLOW, Knob("epsilon", "epsilon", op.attrs["epsilon"])]
        if op.type == "GeluV2":
            return [Knob("gelu_form", "approximate", op.attrs["approximate"], ("none", "tanh"))]
        if op.type.startswith("Resize"):
            return [
                Knob("resize_mode", "coordinates", windows.resize_mode(self.call), RESIZE_MODES)
            ]
        return []


def _meaning_is_known(op: Op) -> bool:
    if op.is_multiop and op.type not in ("Cast", "TransData"):
        return False
    if len(set(op.original_names)) <= 1 or op.type in _SPELLED_OUT:
        return True
    known = bool(op.original_types) and windows.EPILOGUE_TYPES.issuperset(op.original_types)
    return known and op.type in windows.PRODUCTS
