"""Tensors whose files are damaged, and what that means for a culprit after them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opdiff.core.graph import OUTPUT_TYPE, Port
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Finding, Remedy, TensorResult
from opdiff.core.table import Table
from opdiff.diagnosis.flow import Flow


def damaged_ports(flow: Flow) -> Iterator[Port]:
    """The tensors whose own file is damaged, whatever a consumer's copy of them shows."""
    for row in flow.rows:
        if row.skip != "damaged":
            continue
        op = flow.graph.ops[row.op]
        if row.direction is None and op.type == OUTPUT_TYPE:
            yield from op.inputs
        elif row.direction is None:
            yield from flow.ports.get(op.name) or [Port(op.name, 0)]
        elif row.port and (row.direction == "output" or op.type == OUTPUT_TYPE):
            yield row.port


def damage_before(
    culprits: Sequence[Finding], tensors: Table[TensorResult]
) -> list[TensorResult | None]:
    """For each culprit, a damaged tensor of an operator that may be the real one."""
    damaged = {x.op: x for x in tensors.where("skip", "damaged") if x.direction != "input"}
    return [next((damaged[op] for op in each.span if op in damaged), None) for each in culprits]


def with_copy_first(finding: Finding, damaged: TensorResult | None) -> Finding:
    """The device has dumped that operator already. No other remedy is worth trying before."""
    if damaged is None:
        return finding
    advice = sentences(Message("gaps.copy_again", op=damaged.op), damaged.reason)
    return replace(finding, remedy=Remedy(advice))
