"""Where the operators of a dump without a graph lie in the original model, if that is known."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from opdiff.core.graph import Graph
from opdiff.core.optypes import Trait, traits
from opdiff.core.run import Run

if TYPE_CHECKING:
    from opdiff.pairing.plan import Row


class InModel(NamedTuple):
    graph: Graph
    nodes: Mapping[str, str]  # by operator, the node whose result it holds
    products_before: Mapping[str, int]  # the undumped ones on the longest way to an operator


def in_model(rows: Iterable[Row], compiled: Graph, reference: Run) -> InModel | None:
    """`rows` are in execution order."""
    if (model := reference.graph) is None:
        return None
    nodes, makers = {}, dict[str, str]()
    for row in rows:
        record = reference.find(row.origin.op) if row.origin and not row.skip else None
        if record and record.name in model.ops and row.direction == "output":
            nodes[row.op] = record.name
            makers.setdefault(record.name, row.op)  # later ones only convert it
    depths: dict[str, int] = {}
    for node in model.order:
        before = (depths.get(name, 0) for name, _ in node.inputs if name not in makers)
        depths[node.name] = max(before, default=0) + _is_product(node.type)
    products = {
        op: max(depths[node] - _is_product(compiled.ops[op].type), 0) for node, op in makers.items()
    }
    return InModel(model, nodes, products)


def _is_product(kind: str) -> bool:
    return bool(traits(kind) & Trait.MATRIX)
