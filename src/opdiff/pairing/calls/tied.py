"""Tied weights: a recording lists their gradient once, and msprobe for each of their modules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opdiff.core.run import OpRecord
from opdiff.core.summaries import Summary
from opdiff.core.tensor import Tensor
from opdiff.pairing.calls.alignment import Alignment
from opdiff.pairing.calls.records import call_of
from opdiff.pairing.calls.tensors import matched


def without_repeats(found: Alignment) -> Alignment:
    """Less the gradients that have no twin, and repeat one that has."""
    ours = _trimmed(found.ours, found.twins)
    by_twin = {twin.name: x for x in ours if _is_gradient(x) and (twin := found.twins.get(x.name))}
    theirs = _trimmed(found.theirs, by_twin)
    twins = {by_twin[x.name].name: x for x in theirs if x.name in by_twin}
    return found._replace(ours=ours, theirs=theirs, twins={**found.twins, **twins})


def _trimmed(records: Sequence[OpRecord], twins: Mapping[str, OpRecord]) -> list[OpRecord]:
    paired: set[Summary | None] = set()
    lone: dict[str, set[int]] = {}
    for record in filter(_is_gradient, records):
        twin = twins.get(record.name)
        answered = matched(record.outputs, twin.outputs) if twin else {}
        paired.update(_figures(record.outputs[slot]) for slot in answered)
        if slots := record.outputs.keys() - answered:
            lone[record.name] = slots
    paired.discard(None)
    kept = []
    for record in records:
        if record.name in lone:
            repeats = {k for k in lone[record.name] if _figures(record.outputs[k]) in paired}
            if not (outputs := {k: x for k, x in record.outputs.items() if k not in repeats}):
                continue
            record = record._replace(outputs=outputs)
        kept.append(record)
    return kept


def _is_gradient(record: OpRecord) -> bool:
    return call_of(record).phase == "parameters_grad"


def _figures(tensor: object) -> Summary | None:
    """What tells one gradient from the others. Many can be all zeros."""
    summary = tensor.summary if isinstance(tensor, Tensor) else None
    return summary if summary and summary.norm else None
