"""The weights and the results of a recorded PyTorch step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opdiff.core import thresholds
from opdiff.core.graph import Graph
from opdiff.diagnosis.tolerance.one_tensor import judge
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
        if place and place.side == "forward":
            results.append(_by_rows(each))
        elif each.stats.nonfinite_mismatches:
            results.append(each)
        else:
            by_type.setdefault(graph.ops[each.op].type, []).append(each)
    for parts in filter(are_spoiled, by_type.values()):
        results += [x for x in parts if x.divergence]
    return results


def are_spoiled(parts: Sequence[Reading]) -> bool:
    """Whether they are past the tolerance, taken as one tensor."""
    sized = [(math.prod(x.shape), x.stats, x.tolerance.error) for x in parts]
    error = sum(size * stats.rms_error**2 for size, stats, _ in sized)
    return error > sum(size * (stats.reference.rms * most) ** 2 for size, stats, most in sized)


def _by_rows(output: Reading) -> Reading:
    """The output, judged again with more room for a gain.

    A normalisation gives each token one gain, so a gain rests on the rows, not the elements.
    """
    if not (output.divergence and output.is_float):
        return output
    usual, rows = output.tolerance, math.prod(output.shape[:-1])
    tolerance = usual._replace(bias=min(usual.bias * thresholds.by_chance(rows), usual.error))
    return output._replace(tolerance=tolerance, divergence=judge(output.stats, tolerance))
