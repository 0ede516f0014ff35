"""Whether a tensor differs only because the device saved it at another point of the computation."""

from __future__ import annotations

from collections.abc import Callable

from opdiff.core import thresholds
from opdiff.core.messages import Message
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.metrics.measure import measure

_CHAIN = 8  # operators that a runtime may fuse into the one before them


def later_values(
    flow: Flow, op: str, result: Reading, readers_of: Callable[[str], list[str]]
) -> str | None:
    """The proof that it holds a later operator's result, as when an activation was fused into it.

    Each operator on the way must be the only reader of the last, or a wrong value could leak.
    """
    assert result.row.actual
    for _ in range(_CHAIN):
        if len(readers := readers_of(op)) != 1:
            return None
        op = readers[0]
        for later in filter(None, map(flow.reading, flow.ports.get(op, ()))):
            if later.shape != result.shape or not later.row.reference:
                return None
            if not later.divergence:
                stats = measure(result.row.actual, later.row.reference)
                is_nearer = thresholds.CLEARLY * stats.rms_error < result.stats.rms_error
                if is_nearer and stats.reference.std and not judge(stats, result.tolerance):
                    return Message("excuse.later_values", other=later.op)
                return None
    return None
