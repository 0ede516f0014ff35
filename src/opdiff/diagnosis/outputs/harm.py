"""The second question: are the results right? An explanation is no acquittal."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Graph, Port
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait, traits
from opdiff.core.result import REPLAYED
from opdiff.core.view import View
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.judge import Judgement
from opdiff.diagnosis.outputs.of_run import Output
from opdiff.diagnosis.outputs.reading import judge_result
from opdiff.diagnosis.ruling import CHOICES, MEANINGLESS, Ruling
from opdiff.diagnosis.standing import Standing
from opdiff.diagnosis.tolerance.levels import NO_ERROR, Levels
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.metrics.measure import measure
from opdiff.replay.protocol import Declined

if TYPE_CHECKING:
    from opdiff.replay.model import Model


class Harm(NamedTuple):
    """A result that is spoiled, although no operator before it is wrong."""

    result: Reading
    reason: str
    steepest: Ruling  # where its error grew the most
    rounder: Ruling  # the operator whose precision made that error


class Outlook(NamedTuple):
    harms: list[Harm]
    spoiled: dict[int, str]  # by row, with the reason
    lossy: list[tuple[Reading, str]]  # results that quantising spoils, and why
    blind_spot: Ruling | None  # a choice, after which a result differs that nothing vouches for


class _Suspects(NamedTuple):
    """Of the operators on one way back from a result."""

    steepest_diverging: Ruling | None = None
    steepest: Ruling | None = None
    last_original: Ruling | None = None  # not one that the compiler inserted

    def followed_by(self, ruling: Ruling) -> _Suspects:
        def steeper(earlier: Ruling | None) -> Ruling:
            return max(ruling, earlier or ruling, key=growth_at)

        return _Suspects(
            steeper(self.steepest_diverging) if ruling.step.diverges else self.steepest_diverging,
            steeper(self.steepest),
            self.last_original if ruling.step.op.originals == () else ruling,
        )


class Results:
    def __init__(
        self, judgement: Judgement, model: Model | None, outputs: Mapping[int, Output]
    ) -> None:
        self.flow, self.rulings, _, self.standings = judgement
        self.model, self.outputs = model, outputs
        self._suspects: dict[Port, _Suspects] = {}

    def outlook(self) -> Outlook:
        harms: dict[str, Harm] = {}
        lossy = []
        spoiled, blind_spot, harmed = {}, None, set[str]()
        for result in self._results():
            ruling, op = self.rulings.get(result.row.port), result.op
            excuse = ruling and ruling.excuse
            if excuse and excuse.cause in MEANINGLESS:
                continue
            if result.stats.summarised:
                continue  # statistics cannot say whose precision is at fault
            if self.standings[op] & Standing.AFTER_FAULT or not (reason := self._judged(result)):
                continue
            if self.standings[op] & Standing.AFTER_CHOICE:
                if self.standings[op] & Standing.UNVOUCHED:
                    blind_spot = blind_spot or self._choice_before(op)
                    continue
                if not (reason := self._after_choices(result, reason)):
                    continue
            spoiled[result.number] = reason
            if op in harmed or not (steepest := self._steepest(result)):
                continue
            if result.tolerance.precision == "int8":
                lossy.append((result, reason))
            elif not does_harm(steepest, result):
                spoiled[result.number] = sentences(reason, self._accumulation)
            else:
                rounder = self._rounder(steepest)
                harms[rounder.step.op.name] = Harm(result, reason, steepest, rounder)
                harmed |= self.flow.descendants([rounder.step.op.name])
        return Outlook(list(harms.values()), spoiled, lossy, blind_spot)

    @cached_property
    def _accumulation(self) -> str:
        computing = (x for x in self.rulings.values() if x.step.inputs and x.step.reading)
        is_vouched = self.model or all(x.basis in REPLAYED for x in computing)
        doubt = "" if is_vouched else Message("finding.accumulates_unreplayed")
        return sentences(Message("finding.accumulates"), Message("advice.accumulates"), doubt)

    def _judged(self, result: Reading) -> str | None:
        """By its precision's tolerance: a tighter one only serves to find faults."""
        row, tolerance = result.row, self.flow.tolerances[result.row.precision]
        assert row.actual and row.reference
        if result.tolerance.error == tolerance.error:
            if result.divergence:
                return result.divergence
            tolerance = result.tolerance
        if result.number in self._inner_ends:
            return judge(result.stats, tolerance)
        output = self.outputs.get(result.number)
        reason = output.spoiled if output else None
        return reason or judge_result(row.actual, row.reference, result.stats, tolerance)

    @cached_property
    def _inner_ends(self) -> set[int]:
        """Where a partial dump ends before a matrix product. No user reads those columns."""
        flow, model = self.flow, self.flow.plan.in_model
        if model:
            inner = _inner_ops(model.graph, model.graph.outputs)
            return {x.number for x in flow.last_readings if model.nodes.get(x.op) in inner}
        outputs = set(flow.plan.outputs)
        ends = [each for each in flow.last_readings if each.row.port not in outputs]
        if not ends or flow.plan.edges_guessed:
            return set()
        inner = _inner_ops(flow.graph, outputs)
        return {each.number for each in ends if each.op in inner}

    def _results(self) -> list[Reading]:
        """Where the dump ends. A class that a tie decided is only as good as its scores."""
        ends = {each.number: each for each in self.flow.last_readings}
        ranked = (x.step for x in self._choices if x.step.traits & Trait.RANKS)
        scores = (x for step in ranked for x in step.inputs[:1] if x.is_float and not step.span)
        return list((ends | {each.number: each for each in scores}).values())

    @cached_property
    def _choices(self) -> list[Ruling]:
        return [x for x in self.rulings.values() if x.excuse and x.excuse.cause in CHOICES]

    def _choice_before(self, op: str) -> Ruling:
        before = self.flow.ancestors([op])
        return next(x for x in self._choices if x.step.op.name in before)

    def _after_choices(self, result: Reading, reason: str) -> str | None:
        """What is still wrong with a result, once the reference has made the device's choices."""
        row = result.row
        expected = self._with_device_choices.get(row.origin)
        if row.actual and expected is not None and expected.size == result.stats.count:
            reference = View.of(expected.reshape(result.shape))
            stats = measure(row.actual, reference)
            return judge_result(row.actual, reference, stats, result.tolerance)
        steepest = self._steepest(result)
        if not steepest or not steepest.step.diverges or self._follows_choice(steepest):
            return None
        return reason if growth_at(steepest) > thresholds.GROWTH else None

    @cached_property
    def _with_device_choices(self) -> dict[Port | None, Array]:
        if self.model:
            rows = [self.flow.rows[self.flow.witness[x.step.port]] for x in self._choices]
            made = {x.origin: x.actual.read() for x in rows if x.origin and x.actual}
            with suppress(Declined, OpdiffError, KeyError):
                return {k: np.asarray(v) for k, v in self.model.outputs_given(made).items()}
        return {}

    def _steepest(self, result: Reading) -> Ruling | None:
        """Back along the largest error, the operator at which it grew the most."""
        own = self.rulings.get(result.row.port)
        diverging, anywhere, last = self._suspects_before(own)
        # If only a user's reading shows it, the last computation spoiled it.
        return diverging or (anywhere if result.divergence else last) or own

    def _suspects_before(self, ruling: Ruling | None) -> _Suspects:
        """Many results can share one long way back, which is walked once."""
        path: dict[Port, Ruling] = {}
        while ruling and ruling.step.port not in path and ruling.step.port not in self._suspects:
            path[ruling.step.port] = ruling
            is_sum = bool(ruling.step.traits & Trait.GENTLE)  # where a faint term counts for little
            sizes = {x.number: _size(x, is_sum) for x in ruling.step.inputs}
            source = max(ruling.step.inputs, key=lambda each: sizes[each.number], default=None)
            ruling = self.rulings.get(source.row.port) if source else None
        is_loop = bool(ruling and ruling.step.port in path)
        found = self._suspects.get(ruling.step.port, _Suspects()) if ruling else _Suspects()
        for port, each in reversed(path.items()):
            if each.step.inputs and not self._follows_choice(each):
                found = found.followed_by(each)
            if not is_loop:
                self._suspects[port] = found
        return found

    def _follows_choice(self, ruling: Ruling) -> bool:
        """Its error says how much a choice changed, and nothing of precision."""
        if ruling.excuse:
            return ruling.excuse.cause in CHOICES
        return bool(ruling.standing & Standing.AFTER_CHOICE) and ruling.step.has_diverging_input

    def _rounder(self, ruling: Ruling) -> Ruling:
        """An operator that computes in a wide type only uncovers the rounding before it."""
        while True:
            step = ruling.step
            is_wide = (
                step.reading and self.flow.stored_precision(step.port) != step.reading.row.precision
            )
            source = max(step.inputs, key=lambda each: each.stats.rms_error, default=None)
            earlier = source and self.rulings.get(source.row.port)
            is_inserted = step.op.originals == ()
            if not ((is_wide or is_inserted) and earlier and earlier.step.inputs):
                return ruling
            if self.flow.position[earlier.step.op.name] >= self.flow.position[step.op.name]:
                return ruling  # a loop
            ruling = earlier


def _inner_ops(graph: Graph, outputs: Iterable[Port]) -> set[str]:
    """Those that a product follows, unless their values are also moved to an output."""
    shown = {port.op for port in outputs}
    for op in reversed(graph.order):
        if op.name in shown and traits(op.type) & Trait.MOVES:
            shown.update(port.op for port in op.inputs)
    products = (op for op in graph.order if traits(op.type) & Trait.MATRIX)
    return graph.ancestors(port.op for op in products for port in op.inputs) - shown


def _size(reading: Reading, is_absolute: bool) -> tuple[float, Levels]:
    stats = reading.stats
    return (
        math.inf if stats.nonfinite_mismatches else stats.rms_error
    ) if is_absolute else 0, reading.levels


def does_harm(ruling: Ruling, result: Reading) -> bool:
    """Whether a real share of a result's error arises at this operator, and not along the way."""
    step = ruling.step
    error, _, _, part = step.levels
    if not step.reading or thresholds.CLEARLY * max(error, part) < min(result.levels.error, 1):
        return False
    is_fresh = min(error, step.inherited.error) <= thresholds.FLOORS * step.reading.tolerance.step
    return is_fresh or growth_at(ruling) > thresholds.CLEARLY


def growth_at(ruling: Ruling) -> float:
    step = ruling.step
    if step.reading is None:
        return 0.0
    least = step.reading.tolerance.step
    error, _, peak, part = step.inherited if step.inputs else NO_ERROR
    before = max(error, least), max(part, peak, least)
    return max(step.levels.error / before[0], step.levels.slice / before[1])
