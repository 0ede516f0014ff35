"""Ranking culprits by what they do to the model's outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from opdiff.causes.findings import Culprit
from opdiff.core import boxes
from opdiff.core.codes import coding_of
from opdiff.core.errors import OpdiffError
from opdiff.core.result import Finding
from opdiff.diagnosis.attribution import MEANINGLESS, Ruling
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.outputs.reading import relative_error
from opdiff.diagnosis.tolerance.levels import UNBOUNDED, bounded
from opdiff.replay.own_error import OwnError
from opdiff.replay.protocol import Declined

if TYPE_CHECKING:
    from opdiff.replay.model import Model

_TRACED = 20  # culprits; the rest are ranked by their own error, up to the outputs'


def ranked(
    culprits: Sequence[Culprit], flow: Flow, model: Model | None, rulings: Iterable[Ruling]
) -> list[Finding]:
    """Past 100% of error nothing is left to spoil, and the earlier operator comes first."""
    if not culprits:
        return []
    left_out = {x.step.port for x in rulings if x.excuse and x.excuse.cause in MEANINGLESS}
    ends = [end for end in flow.last_readings if end.row.port not in left_out]
    at_most = max((end.levels.error for end in ends), default=UNBOUNDED)
    keyed = []
    for count, (finding, _, ruling) in enumerate(culprits):
        added = UNBOUNDED if finding.error is None else finding.error
        effect = None
        if count < _TRACED:
            if model and ruling and len(culprits) > 1:
                own = ruling.own if ruling.own and ruling.own.weight.is_wrong else None
                effect = propagated(ruling.step.reading, own, model)
            if effect is None:
                # Several culprits share the outputs' error, each by no more than it added.
                effect = _reached(flow, ends, finding.op, added if len(culprits) > 1 else UNBOUNDED)
        weight = min(added, at_most) if effect is None else effect
        key = (-min(weight, 1.0), flow.position[finding.op])
        keyed.append((key, replace(finding, effect=bounded(effect))))
    return [finding for _, finding in sorted(keyed, key=lambda entry: entry[0])]


def propagated(reading: Reading | None, own: OwnError | None, model: Model) -> float | None:
    """What a tensor's error does to the model's outputs. With `own`, only its own error."""
    if not (reading and reading.row.origin in model.values):
        return None
    with suppress(Declined, OpdiffError):
        values, reference = reading.sides()
        if own and values.dtype.kind == "f":
            if coding := coding_of(reading.row.actual):
                reference = reference.clip(*coding.ends)
            values = reference + (values - own.replay.run(boxes.whole(values.shape)))
        results = model.outputs_given({reading.row.origin: values})
        sound = ((x, model.reference(model.values[port])) for port, x in results.items())
        errors = (relative_error(x, tensor.read(), UNBOUNDED) for x, tensor in sound if tensor)
        return max(errors, default=0.0)
    return None


def _reached(flow: Flow, ends: Sequence[Reading], op: str, most: float) -> float | None:
    reach = flow.descendants([op])
    errors = [min(end.levels.error, most) for end in ends if end.op in reach]
    return max(errors, default=None)
