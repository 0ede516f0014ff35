"""What the files do not hold: tensors that are damaged, and nodes that the compiler removed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opdiff.core.graph import OUTPUT_TYPE, Port
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Finding, Remedy, TensorResult
from opdiff.core.run import Run, mangle, spellings
from opdiff.core.table import Table, field_of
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


def removed_nodes(flow: Flow, reference: Run) -> tuple[str, ...]:
    """The reference's nodes that no operator of the compiled graph stands for."""
    if not flow.graph.path or reference.is_device:
        return ()
    is_kept = bytearray(len(reference.ops))
    for place in map(reference.place, _kept_names(flow)):
        if place is not None:
            is_kept[place] = True
    others = [reference.ops[place].name for place, kept in enumerate(is_kept) if not kept]
    spelled = spellings(_kept_names(flow)) if others else set()
    return tuple(name for name in others if mangle(name) not in spelled)


def _kept_names(flow: Flow) -> Iterator[str]:
    ops = flow.graph.ops
    yield from ops
    yield from (name for op in ops.values() for name in op.originals or ())
    yield from (x.op for x in field_of(flow.rows, "origin") if x and x.op not in ops)
