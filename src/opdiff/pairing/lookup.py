"""Finding the operator that a user names."""

from __future__ import annotations

from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.messages import Message, sentences
from opdiff.core.run import mangle
from opdiff.pairing.planning import Planned


def operator_named(planned: Planned, name: str) -> tuple[str, list[str]]:
    """The operator meant by its name or an original node's, however spelled, and a note on it."""
    ops, spelled = planned.plan.graph.ops, mangle(name)
    alike = [name] if name in ops else [known for known in ops if mangle(known) == spelled]
    if len(alike) == 1:
        return alike[0], []
    made = [x.name for x in ops.values() if name in x.original_names] or [
        x.name for x in ops.values() if spelled in map(mangle, x.original_names)
    ]
    # Of the operators that one node became, the node's result is that of the last.
    last = [x for x in made if not set(planned.plan.graph.consumers[x]) & set(made)]
    if len(last) == 1:
        return last[0], [Message("single_op.compiled_into", name=name, op=last[0])]
    if made:
        raise OpdiffError(Message("single_op.fused", name=name, fused=made))
    if planned.plan.graph.path and planned.reference.find(name):
        raise OpdiffError(Message("single_op.removed", name=name))
    known = {*ops, *(node for x in ops.values() for node in x.original_names)}
    raise OpdiffError(sentences(Message("single_op.no_such_op", name=name), nearest(name, known)))
