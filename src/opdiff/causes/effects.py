"""Ranking culprits by what they do to the model's outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from opdiff.core.calls import is_gradient
from opdiff.core.result import Finding
from opdiff.diagnosis.culprits import Culprit
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.outputs.propagation import propagated
from opdiff.diagnosis.ruling import MEANINGLESS, Ruling
from opdiff.diagnosis.tolerance.levels import UNBOUNDED, bounded
from opdiff.formats.calls import AFTER_BACKWARD, GRADIENT

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model

_TRACED = 20  # culprits; the rest are ranked by their own error, up to the outputs'
_OF_WEIGHTS = (GRADIENT, *AFTER_BACKWARD)


def ranked(
    culprits: Sequence[Culprit], flow: Flow, model: Model | None, rulings: Iterable[Ruling]
) -> list[Finding]:
    """The findings, by their effect. Past 100% of error, the earlier operator comes first."""
    if not culprits:
        return []
    left_out = {x.step.port for x in rulings if x.excuse and x.excuse.cause in MEANINGLESS}
    ends = [end for end in flow.last_readings if end.row.port not in left_out]
    at_most = max((end.levels.error for end in ends), default=UNBOUNDED)
    # A step's gradients and new weights rank its culprits too, but they are not its outputs.
    outputs = [end for end in ends if not is_gradient(end.op)]
    outputs = [end for end in outputs if flow.graph.ops[end.op].type not in _OF_WEIGHTS]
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
        if effect is not None and len(outputs) < len(ends):
            effect = _reached(flow, outputs, finding.op, effect)
        keyed.append((key, replace(finding, effect=bounded(effect))))
    return [finding for _, finding in sorted(keyed, key=lambda entry: entry[0])]


def _reached(flow: Flow, ends: Sequence[Reading], op: str, most: float) -> float | None:
    reach = flow.descendants([op])
    errors = [min(end.levels.error, most) for end in ends if end.op in reach]
    return max(errors, default=None)
