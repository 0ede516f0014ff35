"""Determinism: the first call whose inputs have the same bits, and whose result has not."""

from __future__ import annotations

from collections.abc import Sequence

from opdiff.core.messages import Message
from opdiff.core.result import error_of
from opdiff.diagnosis.ruling import Symptom
from opdiff.metrics.jobs import Outcome
from opdiff.pairing.plan import Plan


def first_other_bits(plan: Plan, outcomes: Sequence[Outcome]) -> tuple[str, Symptom] | None:
    """None if all bits are the same, or if the runs start from other inputs or weights.

    A module's producers include the calls within it, so a parent never comes first.
    """
    differing = {
        row.op: each.stats
        for row, each in zip(plan.rows, outcomes, strict=True)
        if row.direction == "output" and each.stats and each.stats.differing
    }
    op = next((x for x in plan.graph.order if x.name in differing), None)
    if not (op and op.inputs):
        return None
    stats = differing[op.name]
    words = Message("training.other_bits", op=op.name, some=stats.differing, all=stats.count)
    return op.name, Symptom("nondeterministic", words, error_of(stats))
