"""Words for what statistics and checksums show."""

from __future__ import annotations

import heapq
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.calls import is_gradient
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait
from opdiff.core.stats import Stats
from opdiff.diagnosis.evidence import norms
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.ruling import CHOICES, Ruling
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import capped
from opdiff.diagnosis.training import are_spoiled
from opdiff.pairing.summarised import figures

_SUSPECTS = 3


def cause_of(flow: Flow, step: Step, shift: norms.Shift | None = None) -> tuple[str, str]:
    """The cause and the evidence that statistics show.

    With no values, no hypothesis can be tested.
    """
    assert step.reading
    stats, shown = step.reading.stats, figures(step.reading.row)
    if stats.actual.nan > stats.reference.nan:
        return "nan", shown
    if stats.actual.inf > stats.reference.inf or stats.saturated:
        return "overflow", shown
    if step.traits & Trait.INPUT:
        return "input", shown
    if step.op.name in flow.plan.constants:
        return "constant", shown
    return "statistics", _evidence(step, shift) if _is_sized(stats) else shown


def _evidence(step: Step, shift: norms.Shift | None) -> str:
    assert step.reading
    usual = Message("summaries.before", error=step.inherited.error)
    if shift and shift.own > shift.floor:
        usual = Message("summaries.shift", change=capped(shift.change), floor=shift.floor)
    return sentences(figures(step.reading.row), usual)


def _is_sized(stats: Stats) -> bool:
    return stats.relative_error is not None and not stats.nonfinite_mismatches


def first_other_bits(flow: Flow) -> str | None:
    """Where checksums first differ, if both sides have them."""
    for row in flow.rows:
        ours = row.actual and row.actual.tensor.summary
        if not ours or row.skip == "internal":
            continue
        theirs = row.reference and row.reference.tensor.summary
        if theirs and ours.checksum and theirs.checksum not in (None, ours.checksum):
            return Message("summaries.checksum", tensor=row.name)
    return None


class Doubt(NamedTuple):
    words: str
    suspects: list[str]  # the operators whose tensors would settle it


def doubt(rulings: Iterable[Ruling]) -> Doubt | None:
    """Why statistics that blame nothing do not agree either."""
    weak = [x for x in rulings if x.step.reading and x.step.reading.stats.summarised]
    if drawn := next((x.step.op for x in weak if x.excused_as in CHOICES), None):
        return Doubt(Message("summaries.after_choice", op=drawn.name), [])
    steps = {x.step.port: x.step for x in weak}
    if shifts := norms.suspects(steps.values()):  # the later ones may inherit from the first
        suspects = [steps[x.port] for x in shifts]
        said = Message("summaries.suspect", op=suspects[0].op.name)
        reason = sentences(said, _evidence(suspects[0], shifts[0]))
    elif drifted := _drifted([x.reading for x in steps.values() if x.reading]):
        suspects = heapq.nlargest(_SUSPECTS, steps.values(), norms.rise)
        reason = Message("summaries.noisy", error=capped(max(x.levels.error for x in drifted)))
    else:
        return None
    names = dict.fromkeys(x.op.attrs.get("reader", x.op.name) for x in suspects[:_SUSPECTS])
    is_narrow = any(
        x.reading and x.reading.tolerance.step > thresholds.FLOAT32_STEP for x in suspects
    )
    look_closer = Message("summaries.look_closer", names=json.dumps(list(names)))
    words = sentences(reason, look_closer, Message("summaries.or_float32") if is_narrow else "")
    return Doubt(words, [x.op.name for x in suspects[:_SUSPECTS]])


def _drifted(readings: Sequence[Reading]) -> list[Reading]:
    """Those past the tolerance, where that says something of the run.

    Rounding alone moves a few large values, or one gradient, by more than a whole network's error.
    """
    forward = [x for x in readings if not is_gradient(x.op)]
    gradients = [x for x in readings if is_gradient(x.op)]
    telling = [x for x in forward if x.stats.count >= thresholds.TELLING or not x.is_float]
    counted = (*telling, *forward[-1:], *(gradients if are_spoiled(gradients) else ()))
    return [x for x in counted if x.divergence]


def shared_nan(flow: Flow) -> str | None:
    """A note on the first tensor with NaN on both sides.

    One NaN hides all of a tensor's statistics.
    """
    for number, (stats, _, _) in enumerate(flow.outcomes):
        if stats and stats.summarised and stats.is_void:
            return Message("summaries.shared_nan", op=flow.rows[number].op)
    return None


def reach(flow: Flow) -> str | None:
    """What an agreement of summaries is worth."""
    rows = [x.row for x in flow.readings.values() if x.stats.summarised]
    if not rows:
        return None
    views = (view for row in rows for view in (row.actual, row.reference) if view)
    if all(view.tensor.summary and view.tensor.summary.checksum for view in views):
        return Message("summaries.same_bits", count=len(rows))
    return Message("summaries.only", count=len(rows))
