"""The reference's nodes that no operator of the compiled graph stands for."""

from collections.abc import Iterator

from opdiff.core.run import Run, mangle, spellings
from opdiff.core.table import field_of
from opdiff.pairing.plan import Plan


def removed_nodes(plan: Plan, reference: Run) -> tuple[str, ...]:
    if not plan.graph.path or reference.is_device:
        return ()
    is_kept = bytearray(len(reference.ops))
    for place in map(reference.place, _kept_names(plan)):
        if place is not None:
            is_kept[place] = True
    others = [reference.ops[place].name for place, kept in enumerate(is_kept) if not kept]
    spelled = spellings(_kept_names(plan)) if others else set()
    return tuple(name for name in others if mangle(name) not in spelled)


def _kept_names(plan: Plan) -> Iterator[str]:
    ops = plan.graph.ops
    yield from ops
    yield from (name for op in ops.values() for name in op.originals or ())
    yield from (x.op for x in field_of(plan.rows, "origin") if x and x.op not in ops)
