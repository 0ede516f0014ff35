"""What the original model says of a compiled graph: its nodes' true names, and their types."""

from __future__ import annotations

import re
from dataclasses import replace

from opdiff.core.graph import CONSTANT_TYPES, Graph, Op
from opdiff.core.optypes import Trait, traits
from opdiff.pairing.renaming import with_originals

_GEAR = re.compile(r"_ascend_mbatch_batch_\d+")


def bare(name: str) -> str:
    """Without what ATC adds to each gear's copy of a node."""
    return _GEAR.sub("", name) if "_ascend_mbatch_" in name else name


def as_in_model(graph: Graph, model: Graph | None) -> Graph:
    """`graph` with the model's own names and types. Those of fused nodes need its dataflow."""
    if any("_ascend_mbatch_" in name for name in graph.ops):
        graph = with_originals(graph, bare)
    if disguised := [op for op in graph.ops.values() if op.type == "FrameworkOp"]:
        plain = (op._replace(type=str(op.attrs.get("original_type", op.type))) for op in disguised)
        graph = replace(graph, ops={**graph.ops, **{op.name: op for op in plain}})
    if model is None or not any(op.originals for op in graph.ops.values()):
        return graph
    computing = _computing(model)

    def typed(op: Op) -> Op:
        if op.original_types or not op.originals:
            return op
        # The order of the originals is that of the operator's inputs, so keep it where it can be.
        members = {x: model.ops[x] for x in op.originals if x in computing}
        inner = replace(model, ops=members).order
        unknown = ("",) * (not model.ops.keys() >= {*op.originals})
        return op._replace(original_types=(*(x.type for x in inner), *unknown) if inner else ())

    return replace(graph, ops={name: typed(op) for name, op in graph.ops.items()})


def _computing(model: Graph) -> set[str]:
    """The nodes that the compiler cannot fold into constants."""
    found: set[str] = set()
    for op in model.order:
        kind = traits(op.type)
        starts = not op.inputs or kind & (Trait.INPUT | Trait.SOURCE)
        if op.type in CONSTANT_TYPES or kind & Trait.MEASURES:
            if op.type.startswith("Variable"):
                found.add(op.name)
        elif starts or any(port.op in found for port in op.inputs):
            found.add(op.name)
    return found
