"""The outputs of a run, each measured by its kind."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from opdiff.core.quality import OutputQuality
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.outputs import kinds
from opdiff.diagnosis.outputs.reading import judge_use

if TYPE_CHECKING:
    from opdiff.replay.model import Model

_LARGEST = 1 << 22  # elements of an output whose kind is inferred, as that reads it whole


class Output(NamedTuple):
    quality: OutputQuality | None
    spoiled: str | None


def measured_outputs(
    flow: Flow, model: Model | None, stated: Mapping[str, str] | None
) -> dict[int, Output]:
    """By row. Without a graph, the last tensor stands for the outputs."""
    readings = list(filter(None, map(flow.reading, flow.plan.outputs)))
    if not readings and flow.plan.edges_guessed:
        readings = flow.last_readings[:1]
    names = {each.number: _names(each, model) for each in readings}
    given = kinds.checked_kinds(stated, (name for each in names.values() for name in each))
    found = {}
    for reading in (each for each in readings if not each.stats.summarised):
        own, tolerance = names[reading.number], flow.tolerances[reading.row.precision]
        kind = next((given[name] for name in (*own, "") if name in given), None)
        is_quantised = tolerance.precision == "int8"
        if not (kind or is_quantised or (reading.is_float and reading.stats.count <= _LARGEST)):
            continue
        actual, reference = reading.sides()
        op = flow.graph.ops[reading.op]
        read_as = kind or kinds.inferred_kind(reference, (op.type, *op.original_types[-1:]), own)
        quality = kinds.quality_of(own[0], read_as, actual, reference)
        reason = judge_use(reference, reading.stats, quality, tolerance, is_stated=bool(kind))
        found[reading.number] = Output(quality, reason)
    return found


def _names(reading: Reading, model: Model | None) -> list[str]:
    """The model's name for it, its node's, and the compiled operator's."""
    origin = reading.row.origin
    value = model.values.get(origin) if model and origin else None
    nodes = [str(origin) if origin.slot else origin.op] if origin else []
    return list(dict.fromkeys(filter(None, (value, *nodes, reading.op))))
