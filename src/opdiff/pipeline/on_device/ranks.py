"""Axes of size 1, which a dump may add or drop, but a model's outputs may not."""

from __future__ import annotations

from dataclasses import replace

from opdiff.core.layouts import show
from opdiff.core.messages import Message
from opdiff.pairing.plan import Plan, Row
from opdiff.pairing.shapes import stored_view


def with_exact_ranks(plan: Plan) -> Plan:
    """The plan, in which an output of another rank misfits, back to where that began."""
    odd = {row.port: number for number, row in enumerate(plan.rows) if _has_other_rank(row)}
    rows, pending = list(plan.rows), list(plan.outputs)
    while pending:
        if (number := odd.pop(port := pending.pop(), None)) is not None:
            rows[number] = _misfitting(rows[number])
            pending += plan.graph.ops[port.op].inputs
    return replace(plan, rows=rows)


def _has_other_rank(row: Row) -> bool:
    if row.direction != "output" or row.skip or not (row.actual and row.reference):
        return False
    return row.actual.tensor.shape != row.reference.tensor.shape


def _misfitting(row: Row) -> Row:
    assert row.actual and row.reference
    reference = stored_view(row.reference.tensor)
    shapes = show(row.actual.shape), show(reference.shape)
    reason = Message("pairing.shapes_differ", shape=shapes[0], reference=shapes[1])
    return row._replace(reference=reference, skip="shape_mismatch", reason=reason)
