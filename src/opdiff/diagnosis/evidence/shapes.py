"""An operator whose inputs agree, and whose result has another number of elements or of axes."""

from __future__ import annotations

import math

from opdiff.core import layouts
from opdiff.core.layouts import squeezed
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.ruling import Symptom
from opdiff.diagnosis.steps import Step

_COUNTS_BY_VALUES = Trait.CHOOSES | Trait.NESTS | Trait.SOURCE


def other_shape(flow: Flow, step: Step, has_model: bool) -> Symptom | None:
    """The symptom, unless the files, the values or an earlier operator may explain the shape."""
    row = flow.rows[flow.witness[step.port]]
    if not (row.skip == "shape_mismatch" and row.actual and row.reference and step.inputs):
        return None
    ours, theirs = row.actual.shape, row.reference.tensor.origin_shape or row.reference.shape
    sides = (row.actual.tensor, row.reference.tensor)
    may_be_padded = any(x.layout in layouts.TILED and not x.origin_shape for x in sides)
    is_rearranged = math.prod(ours) == math.prod(theirs) and squeezed(ours) != squeezed(theirs)
    if may_be_padded or is_rearranged or not row.actual.tensor.has_values:
        return None
    if not _has_one_shape(step, has_model) or not _has_same_inputs(flow, step):
        return None
    readers = (x for name in flow.followers(step.op.name) for x in flow.ports.get(name, ()))
    if (read := [*map(flow.reading, readers)]) and all(x and not x.divergence for x in read):
        return None  # only the saved copy is odd
    said = Message("shape.differs", shape=layouts.show(ours), reference=layouts.show(theirs))
    return Symptom("shape", said)


def _has_one_shape(step: Step, has_model: bool) -> bool:
    """Whether rounding cannot change its shape. Code that we do not know may select by value."""
    is_known = has_model or traits(step.op.type)
    is_exact = not any(each.stats.differing for each in step.inputs)
    return not step.traits & _COUNTS_BY_VALUES and bool(is_known or is_exact)


def _has_same_inputs(flow: Flow, step: Step) -> bool:
    """Whether all that it read agrees, in values and in shape."""
    if step.has_diverging_input or flow.has_unknown_inputs(step.op):
        return False
    for op in (step.op, *map(flow.graph.ops.__getitem__, step.span)):
        for slot in flow.input_slots(op):
            number = flow.input_row(op, slot)
            row = None if number is None else flow.rows[number]
            if row and row.skip and row.reference and (step.is_module or row.skip != "constant"):
                return False
    return True
