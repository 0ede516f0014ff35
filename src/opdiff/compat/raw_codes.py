"""The vendor's table measures codes against codes as they are stored, with no offset taken off."""

from __future__ import annotations

from dataclasses import replace

from opdiff.core.codes import as_stored, coding_of
from opdiff.core.result import Comparison
from opdiff.metrics.measure import measure
from opdiff.pairing.plan import Plan


def with_raw_codes(result: Comparison, plan: Plan) -> Comparison:
    if not plan.against_codes:
        return result
    tensors = list(result.tensors)
    for place, (row, tensor) in enumerate(zip(plan.rows, result.tensors, strict=True)):
        coding = coding_of(row.actual)
        if coding and coding.against_codes and tensor.stats and row.actual and row.reference:
            stats = measure(as_stored(row.actual), as_stored(row.reference))
            tensors[place] = replace(tensor, stats=stats)
    return replace(result, tensors=tuple(tensors))
