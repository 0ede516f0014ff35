"""The results of a recorded training step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opdiff.core.graph import Graph
from opdiff.formats import calls

if TYPE_CHECKING:
    from opdiff.diagnosis.flow import Reading


def step_results(outputs: Sequence[Reading], graph: Graph) -> list[Reading]:
    """The model's outputs and, where they are spoiled as a whole, its gradients or new weights.

    Nobody reads one weight's gradient, and rounding alone can swamp a small one.
    """
    results: list[Reading] = []
    by_type: dict[str, list[Reading]] = {}
    for each in outputs:
        place = calls.place_of(each.op)
        if (place and place.side == "forward") or each.stats.nonfinite_mismatches:
            results.append(each)
        else:
            by_type.setdefault(graph.ops[each.op].type, []).append(each)
    for parts in by_type.values():
        error = sum(x.stats.count * x.stats.rms_error**2 for x in parts)
        allowed = sum(
            x.stats.count * (x.stats.reference.rms * x.tolerance.error) ** 2 for x in parts
        )
        results += [x for x in parts if x.divergence and error > allowed]
    return results
