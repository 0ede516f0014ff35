"""Where a spoiled result's error arose, when no operator before it is wrong."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.graph import Port
from opdiff.core.optypes import Trait
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.ruling import CHOICES, Ruling
from opdiff.diagnosis.standing import Standing
from opdiff.diagnosis.tolerance.levels import NO_ERROR, Levels


class _OnTheWay(NamedTuple):
    """The suspects among the operators on one way back from a result."""

    steepest_diverging: Ruling | None = None
    steepest: Ruling | None = None
    last_original: Ruling | None = None  # not one that the compiler inserted

    def followed_by(self, ruling: Ruling) -> _OnTheWay:
        def steeper(earlier: Ruling | None) -> Ruling:
            return max(ruling, earlier or ruling, key=growth_at)

        return _OnTheWay(
            steeper(self.steepest_diverging) if ruling.step.diverges else self.steepest_diverging,
            steeper(self.steepest),
            self.last_original if ruling.step.op.originals == () else ruling,
        )


class Suspects:
    def __init__(self, flow: Flow, rulings: Mapping[Port | None, Ruling]) -> None:
        self._flow, self._rulings = flow, rulings
        self._known: dict[Port, _OnTheWay] = {}

    def steepest(self, result: Reading) -> Ruling | None:
        """Back along the largest error, the operator at which it grew the most."""
        own = self._rulings.get(result.row.port)
        diverging, anywhere, last = self._before(own)
        # If only a user's reading shows it, the last computation spoiled it.
        return diverging or (anywhere if result.divergence else last) or own

    def rounder(self, ruling: Ruling) -> Ruling:
        """The operator whose precision made the error. A wide one only uncovers that rounding."""
        flow = self._flow
        while True:
            step = ruling.step
            is_wide = (
                step.reading and flow.stored_precision(step.port) != step.reading.row.precision
            )
            source = max(step.inputs, key=lambda each: each.stats.rms_error, default=None)
            earlier = source and self._rulings.get(source.row.port)
            is_inserted = step.op.originals == ()
            if not ((is_wide or is_inserted) and earlier and earlier.step.inputs):
                return ruling
            if flow.position[earlier.step.op.name] >= flow.position[step.op.name]:
                return ruling  # a loop
            ruling = earlier

    def _before(self, ruling: Ruling | None) -> _OnTheWay:
        """Walk back from a result. Many results can share one long way, which is walked once."""
        path: dict[Port, Ruling] = {}
        while ruling and ruling.step.port not in path and ruling.step.port not in self._known:
            path[ruling.step.port] = ruling
            is_sum = bool(ruling.step.traits & Trait.GENTLE)  # where a faint term counts for little
            sizes = {x.number: _size(x, is_sum) for x in ruling.step.inputs}
            source = max(ruling.step.inputs, key=lambda each: sizes[each.number], default=None)
            ruling = self._rulings.get(source.row.port) if source else None
        is_loop = bool(ruling and ruling.step.port in path)
        found = self._known.get(ruling.step.port, _OnTheWay()) if ruling else _OnTheWay()
        for port, each in reversed(path.items()):
            if each.step.inputs and not follows_choice(each):
                found = found.followed_by(each)
            if not is_loop:
                self._known[port] = found
        return found


def follows_choice(ruling: Ruling) -> bool:
    """Whether its error says how much a choice changed, and nothing of precision."""
    if ruling.excuse:
        return ruling.excuse.cause in CHOICES
    return bool(ruling.standing & Standing.AFTER_CHOICE) and ruling.step.has_diverging_input


def does_harm(ruling: Ruling, result: Reading) -> bool:
    """Whether a real share of a result's error arises at this operator, and not along the way."""
    step = ruling.step
    error, _, _, part = step.levels
    if not step.reading or max(error, part) < thresholds.HARM_SHARE * min(result.levels.error, 1):
        return False
    is_fresh = min(error, step.inherited.error) <= thresholds.FLOORS * step.reading.tolerance.step
    return is_fresh or growth_at(ruling) > thresholds.HARMFUL_GROWTH


def is_rounding(flow: Flow, ruling: Ruling) -> bool:
    """Whether rounding reproduces an operator's error.

    It must be sound, and the error must come from its floor or from inputs that were compared.
    """
    step, own = ruling.step, ruling.own
    before = flow.ancestors([step.op.name])
    is_unpaired = any(x.skip == "shape_mismatch" and x.op in before for x in flow.rows)
    if ruling.check != "sound" or is_unpaired:
        return False
    is_inherited = not own or step.inherited.error > 0
    return is_inherited or bool(own and step.levels.error <= thresholds.FLOORS * own.floor)


def growth_at(ruling: Ruling) -> float:
    """How many times larger an operator's error is than its inputs', or than one rounding."""
    step = ruling.step
    if step.reading is None:
        return 0.0
    least = step.reading.tolerance.step
    error, _, peak, part = step.inherited if step.inputs else NO_ERROR
    before = max(error, least), max(part, peak, least)
    return max(step.levels.error / before[0], step.levels.slice / before[1])


def _size(reading: Reading, is_absolute: bool) -> tuple[float, Levels]:
    absolute = math.inf if reading.stats.nonfinite_mismatches else reading.stats.rms_error
    return absolute if is_absolute else 0, reading.levels
