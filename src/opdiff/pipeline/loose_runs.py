"""Files as runtimes save them, put under the names of the nodes that make them."""

from __future__ import annotations

from dataclasses import replace

from opdiff.core.graph import Port
from opdiff.core.run import Run
from opdiff.formats.loose import is_loose, is_raw
from opdiff.pairing.loose_files import by_node, with_shapes
from opdiff.replay.sources.loading import load_model


def under_nodes(actual: Run, reference: Run) -> tuple[Run, Run]:
    """The model gives the names of the tensors, and the order of the outputs."""
    runs = actual, reference
    if not any(map(is_loose, runs)):
        return runs
    if len(actual.ops) == len(reference.ops) == 1 and not reference.model:
        (ours, theirs), remark = with_shapes(actual.ops[0], reference.ops[0])
        notes = (*actual.notes, remark) if remark else actual.notes
        return replace(actual, ops=[ours], notes=notes), replace(reference, ops=[theirs])
    has_raw = any(is_raw(record) for run in runs for record in run.ops)
    if not (has_raw or is_loose(reference)) and all(map(reference.counterpart, actual.ops)):
        return runs  # they are named after nodes
    model, reference = load_model(reference)
    if model:
        tensors, outputs = (
            model.ports,
            [model.ports.get(x, Port("", 0)) for x in model.network.outputs],
        )
    elif has_raw:
        tensors, outputs = {}, reference.graph.outputs if reference.graph else []
    else:
        return actual, reference
    if is_loose(reference):
        reference = by_node(reference, tensors, outputs, actual)
    return by_node(actual, tensors, outputs, reference) if is_loose(actual) else actual, reference
