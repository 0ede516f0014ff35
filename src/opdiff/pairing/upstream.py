"""What an operator's results inherit along the dataflow: being constant, and their precision."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache

from opdiff.core.dtypes import DType
from opdiff.core.graph import CONSTANT_TYPES, OUTPUT_TYPE, Graph, TensorInfo
from opdiff.core.optypes import Trait, traits
from opdiff.core.precision import PRECISIONS, coarsest, precision_of
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.pairing.plan import Plan, Row

_INT8 = PRECISIONS.index("int8")


def constants(graph: Graph) -> frozenset[str]:
    """Weights, and whatever is computed from weights alone."""
    found: set[str] = set()
    for op in graph.order if any(x.type in CONSTANT_TYPES for x in graph.ops.values()) else ():
        if op.type in CONSTANT_TYPES or (
            op.inputs
            and op.inputs[0].op in found
            and all(port.op in found for port in op.inputs)
            and op.type != OUTPUT_TYPE
            and not traits(op.type) & Trait.SOURCE
        ):
            found.add(op.name)
    return frozenset(found)


@cache
def coarseness(dtype: DType | None) -> int:
    """The place of a dtype's precision in PRECISIONS."""
    return PRECISIONS.index(precision_of(dtype)) if dtype else 0


def coarseness_by_op(
    graph: Graph,
    sides: tuple[Mapping[str, OpRecord], ...],
    quantised: Collection[str],
    guessed: bool,
) -> dict[str, int]:
    """The coarsest arithmetic at or before each operator.

    Where the dataflow is unknown, anything that ran earlier counts.
    """
    found: dict[str, int] = {}
    so_far = 0
    for op in graph.order:
        name = op.name
        level = _INT8 if name in quantised else 0
        for producer, _ in op.inputs:
            if (inherited := found.get(producer, so_far)) > level:
                level = inherited
        holders: list[TensorInfo | Tensor | Unreadable] = [*op.outputs]
        for records in sides:
            if record := records.get(name):
                holders += record.inputs.values()
                holders += record.outputs.values()
        for holder in holders:
            if not isinstance(holder, Unreadable) and (own := coarseness(holder.dtype)) > level:
                level = own
        so_far = max(so_far, level)
        found[name] = so_far if guessed else level
    return found


def loosened(plan: Plan, ops: Collection[str], precision: str) -> Plan:
    """The plan, with the results of these operators at least as coarse as `precision`."""

    def changed(row: Row) -> Row:
        is_reached = (row.port.op if row.port else row.op) in ops
        return row._replace(precision=coarsest((row.precision, precision))) if is_reached else row

    return replace(plan, rows=list(map(changed, plan.rows)))
