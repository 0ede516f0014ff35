"""One run with no reference: where a NaN, an inf or a saturated value is born."""

from __future__ import annotations

import math
from collections.abc import Iterator

from opdiff.core.dtypes import FLOAT16
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.ruling import Symptom
from opdiff.metrics.summarised import summary_of


def births(flow: Flow) -> Iterator[tuple[int, Symptom]]:
    """The first NaN; and before it, the first inf or saturation, which may be its cause.

    A hugely negative value is a mask's, and is a fault only in the result of a matrix product.
    """
    has_overflowed = False
    for op in flow.graph.order:
        for port in flow.ports.get(op.name, ()):
            number = flow.witness[port]
            if sign := _sign(flow, number, bool(traits(op.type) & Trait.MATRIX)):
                if sign == "nan":
                    yield number, Symptom("nan", Message("birth.nan", slot=port.slot))
                    return
                if not has_overflowed:
                    has_overflowed = True
                    yield number, Symptom("overflow", Message(f"birth.{sign}", slot=port.slot))


def _sign(flow: Flow, number: int, is_product: bool) -> str | None:
    row, stats = flow.rows[number], flow.outcomes[number].stats
    if not (stats and row.actual and row.actual.tensor.dtype.kind == "float"):
        return None
    side, dtype = stats.actual, row.actual.tensor.dtype
    if side.nan:
        return "nan"
    top, low = side.max, side.min
    if side.inf or stats.summarised:
        summary = summary_of(row.actual)
        top, low = summary.max or 0.0, summary.min or 0.0
    reached = max(top, -low) if is_product else top
    if reached == math.inf:
        return "inf"
    # float32 files can hold float16's values.
    return "saturated" if reached in (dtype.largest, FLOAT16.largest) and dtype.bits > 8 else None
