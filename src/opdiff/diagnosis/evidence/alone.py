"""One run with no reference: where a NaN, an inf or a saturated value is born."""

from __future__ import annotations

import math

from opdiff.causes import findings
from opdiff.causes.findings import Culprit
from opdiff.core.dtypes import FLOAT16
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.diagnosis.flow import Flow
from opdiff.metrics.summarised import summary_of


def births(flow: Flow) -> list[Culprit]:
    """The first NaN; and before it, the first inf or saturation, which may be its cause.

    A hugely negative value is a mask's, and is a fault only in the result of a matrix product.
    """
    found: list[Culprit] = []
    for op in flow.graph.order:
        for port in flow.ports.get(op.name, ()):
            number = flow.witness[port]
            if sign := _sign(flow, number, bool(traits(op.type) & Trait.MATRIX)):
                is_nan = sign == "nan"
                if is_nan or not found:
                    evidence = Message(f"birth.{sign}", slot=port.slot)
                    cause = "nan" if is_nan else "overflow"
                    finding = findings.finding(flow, number, op.name, cause, evidence)
                    found.append(Culprit(finding, number))
                if is_nan:
                    return found
    return found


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
