"""Putting each operator's question to the replay back ends, as cheaply as it allows."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.graph import Op, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.diagnosis.evidence import quantised
from opdiff.diagnosis.evidence.odd_slices import second_looks
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.steps import Step
from opdiff.engine.workers import Workers
from opdiff.pairing.plan import Row
from opdiff.pairing.summarised import has_values
from opdiff.pairing.weights import weight
from opdiff.replay.deferred import Deferred
from opdiff.replay.floor import Arithmetic
from opdiff.replay.habits import Habit, WithHabit
from opdiff.replay.own_error import OwnError, Question, examine
from opdiff.replay.pooling import leaning_together
from opdiff.replay.protocol import Backend, Declined, Dumped, Recorded, Site
from opdiff.replay.sources.compiled.backend import TYPES, Compiled

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model

# After a culprit, the reference no longer shows where to look. This many elements are replayed
# whole in NumPy. A large run keeps to its samples once it has a culprit, and the result says so.
_AFTER_A_CULPRIT = 1 << 25
_LARGE_RUN = 1 << 26  # elements, from which the model replays fewer items of a batch
_WORTH_A_PROCESS = 16  # operators
_FRUITLESS = 2  # whole searches for a guess, beyond those that succeed, for one operator type
_MODEL_RUNS = 32  # that the replays of overlapping gaps may add up to
_LOOK = 1 << 12  # elements
# These choose where and how much to replay. They move no limit.
_USUAL_GROWTH = 2.0  # of an error, past which the replay is also tried on the reference's inputs
_MOSTLY_OWN = 3.0  # times its inputs' error, from which a result's error is the operator's own
_ALL_OVER = 0.25  # a typical element's error, from which no place is worse than another
_LEADING_SLICE = 4.0  # tolerances, from which the worst slice places the first sample


class Replayer:
    def __init__(
        self,
        flow: Flow,
        model: Model | None,
        workers: Workers = Workers(),  # noqa: B008
        recorded: Recorded | None = None,
        habit: Habit | None = None,
    ) -> None:
        self.flow, self.model, self.recorded, self.habit = flow, model, recorded, habit
        self.workers = Workers() if recorded else workers  # a user's step runs in the user's thread
        self.found: dict[Port, OwnError] = {}  # what `own_errors` gave
        self.declined: dict[Port, str] = {}  # why `own_errors` has none for a computing step
        self._rations: dict[Port, float] = {}  # the most that the model's replay may cost

    def own_errors(self, steps: Sequence[Step]) -> dict[Port, OwnError]:
        """The own error of each step that can be replayed. `declined` has the others' reasons.

        Each is replayed on a sample, and then whole wherever that could change the answer.
        """
        computing = list(filter(self._computes, steps))
        self.declined = {x.port: reason for x in computing if (reason := self._obstacle(x))}
        steps = [step for step in computing if step.port not in self.declined]
        if self.model:
            self._rations = self._rationed(self.model, steps)
        if self.model or self.recorded:
            found = self._examined(steps, False, self.workers)
        else:
            found = self._sampled_in_numpy(steps)
        found |= self._wrong_elsewhere(steps, found)
        for chosen in (_unsettled, self._after_faults):
            sampled = [x for x in steps if x.port in found and found[x.port].share < 1]
            found |= self._examined(chosen(sampled, found), True, self.workers) if sampled else {}
        self.declined = {port: x for port, x in self.declined.items() if port not in found}
        self.found = found | self._pooled({x.port: x for x in steps if x.port in found}, found)
        return self.found

    def sample(self, step: Step) -> OwnError | None:
        if not self._computes(step) or self._obstacle(step):
            return None
        return _unless_declined(self._examine(step, False))

    def site(self, step: Step) -> Site:
        flow, op = self.flow, step.op
        result = self._dumped(flow.rows[flow.witness[step.port]])
        assert result
        inputs = [self._input(op, slot) for slot in flow.input_slots(op)]
        if not self.model:
            has_gap = bool(step.span) or flow.has_unknown_inputs(op)
            return Site(op, step.port.slot, result, inputs, {}, has_gap)
        known = () if flow.has_unknown_inputs(op) else step.inputs
        near = filter(None, (*(self._dumped(each.row) for each in known), *inputs))
        sources = ChainMap({x.origin: x for x in near if x.origin}, self._by_origin)
        # Where a dump starts with a choice that differs, only a replay can show a tie.
        assumes = step.diverges and not step.inputs and bool(step.traits & Trait.CHOOSES)
        site = Site(op, step.port.slot, result, inputs, sources, bool(step.span), self._is_large)
        return site._replace(assumes_inputs=assumes, ration=self._rations.get(step.port, math.inf))

    def _computes(self, step: Step) -> bool:
        """Whether it is neither an input nor a constant that can be taken as given."""
        if step.traits & Trait.INPUT:
            return False
        if step.op.name in self.flow.plan.constants:  # as a mask or an index that is computed
            return bool(self.model and step.op.inputs and step.diverges)
        return True

    def _obstacle(self, step: Step) -> Message | None:
        """Why no back end need be asked."""
        is_known = step.op.type in TYPES or step.op.name in self.flow.plan.quantised
        if not (self.model or self.recorded or is_known):
            return Message("declined.type")
        row = self.flow.rows[self.flow.witness[step.port]]
        if row.skip == "damaged" or not has_values(row):
            return Message("declined.result")
        if step.op.name not in self.flow.plan.constants and is_exact_copy(step):
            return Message("declined.exact_copy")
        return None

    def _rationed(self, model: Model, steps: list[Step]) -> dict[Port, float]:
        """The most that each step's replay may cost, for the steps that need a limit.

        Each reader of an undumped trunk runs all of it again, as does each output of a node.
        Once that has used up a budget, the remaining steps share a second one equally.
        """
        unknown = self.flow.has_unknown_inputs
        repeating = [x for x in steps if x.span or x.port.slot or unknown(x.op)]
        left = budget = _MODEL_RUNS * sum(x.cost for x in model.network.nodes.values())
        for place, step in enumerate(repeating):
            with suppress(Declined):
                left -= sum(x.cost for x in model.replay(self.site(step)).nodes)
            if left < 0:
                return {x.port: budget / (len(repeating) - place) for x in repeating[place:]}
        return {}

    def _examined(self, steps: list[Step], whole: bool, workers: Workers) -> dict[Port, OwnError]:
        return self._noted(steps, workers.run(partial(self._examine, x, whole) for x in steps))

    def _noted(
        self, steps: list[Step], answers: Iterable[OwnError | Message]
    ) -> dict[Port, OwnError]:
        """The own errors among the answers. The reasons among them go to `declined`."""
        found = {}
        for step, answer in zip(steps, answers, strict=True):
            if isinstance(answer, Message):
                self.declined[step.port] = answer
            else:
                found[step.port] = answer
        return found

    def _sampled_in_numpy(self, steps: list[Step]) -> dict[Port, OwnError]:
        tasks = [partial(self._detached_sample, step) for step in steps]
        answers = self.workers.run_in_python(tasks, _WORTH_A_PROCESS, uses_blas=True)
        found = self._noted(steps, self._searched_further(steps, answers))
        for step in steps:
            if (own := found.get(step.port)) and isinstance(own.replay, Deferred):
                again = partial(Replayer._examine, self, step, False)
                kept = cache(again) if own.weight.is_wrong else again  # causes run it often
                found[step.port] = own._replace(replay=own.replay._replace(examine=kept))
        return found

    def _detached_sample(self, step: Step) -> OwnError | Message:
        own = self._examine(step, False, is_brief=True)
        return own if isinstance(own, Message) else own._replace(replay=Deferred.of(own.replay))

    def _searched_further(
        self, steps: list[Step], answers: Iterable[OwnError | Message]
    ) -> Iterator[OwnError | Message]:
        """Tries every guess where the likeliest failed, while that helps operators of that type."""
        fruitless: Counter[str] = Counter()
        for step, answer in zip(steps, answers, strict=True):
            is_open = isinstance(answer, Message) and answer.code == "declined.search_stopped"
            if is_open and fruitless[step.op.type] < _FRUITLESS:
                answer = self._examine(step, False)
                fruitless[step.op.type] += 1 if isinstance(answer, Message) else -1
            yield answer

    def _wrong_elsewhere(
        self, steps: list[Step], found: dict[Port, OwnError]
    ) -> dict[Port, OwnError]:
        """The steps that were sound on their first sample, and are wrong on a second."""
        acquitted = [
            step
            for step in steps
            if (own := found.get(step.port)) and own.share < 1 and not own.weight.is_wrong
        ]
        again = ((x.port, self._examine(x, False, centre=at)) for x, at in second_looks(acquitted))
        return {port: x for port, x in again if isinstance(x, OwnError) and x.weight.is_wrong}

    def _pooled(self, steps: dict[Port, Step], found: dict[Port, OwnError]) -> dict[Port, OwnError]:
        by_type: dict[tuple[str, int], dict[Port, OwnError]] = {}
        for port, step in steps.items():
            by_type.setdefault((step.op.type, port.slot), {})[port] = found[port]
        wrong: dict[Port, OwnError] = {}
        for peers in by_type.values():
            wrong |= leaning_together(
                peers, lambda x: _unless_declined(self._examine(steps[x], False, True))
            )
        return wrong

    def _examine(
        self,
        step: Step,
        is_whole: bool,
        is_pooled: bool = False,
        centre: tuple[int, ...] = (),
        is_brief: bool = False,
    ) -> OwnError | Message:
        site, known = self.site(step), self._arithmetic(step)._replace(has_leaning_peers=is_pooled)
        explained = _USUAL_GROWTH * step.inherited.error + thresholds.FLOORS * known.step
        has_grown = step.levels.error > explained
        has_grown |= step.diverges and not step.has_diverging_input
        centre = centre or focus(site.result.actual.shape, step.reading)
        backends: list[Backend] = [self.recorded or Compiled()]
        if self.model:
            backends.insert(0, self.model)

        def asked(backends: list[Backend]) -> OwnError | Message:
            arithmetic, backends = quantised.adapted(self.flow, step, known, backends)
            question = Question(site, arithmetic, centre, is_whole, has_grown, is_brief)
            return examine(question, backends)

        if not self.habit:
            return asked(backends)
        found = asked([WithHabit(backend, self.habit) for backend in backends])
        # A device may leave some operators out of its habit.
        return min(found, asked(backends), key=_wrongness) if any(_wrongness(found)) else found

    def _after_faults(self, sampled: list[Step], found: dict[Port, OwnError]) -> list[Step]:
        """The sampled steps in which a fault before them could hide a second, if affordable."""
        flow, wrong = self.flow, {port for port, own in found.items() if own.weight.is_wrong}
        after = flow.descendants([x.op for x in wrong] or flow.diverging_ops())
        blind = [x for x in sampled if x.op.name in after and x.port not in wrong]
        size = sum(math.prod(x.reading.shape) for x in blind if x.reading)
        is_affordable = size <= _AFTER_A_CULPRIT and not (wrong and self._is_large)
        return blind if self.model or self.recorded or is_affordable else []

    def _arithmetic(self, step: Step) -> Arithmetic:
        flow, reading = self.flow, step.reading
        view = flow.rows[flow.witness[step.port]].actual
        assert view
        tolerance, least = flow.own_tolerance(step.port), 0.0
        if step.span and reading and not any(x.is_float for x in (reading, *step.inputs)):
            # Integers do not show how the gap computed.
            tolerance = max(tolerance, flow.widest_tolerance, key=attrgetter("step"))
        if step.traits & Trait.UPDATES:  # it keeps its own dtype, whatever made the gradient
            tolerance = flow.tolerances[flow.stored_precision(step.port)]
        kind = step.traits | (self.model.traits_of(step.op) if self.model else Trait.NONE)
        is_wild = any(x.stats.nonfinite_mismatches or x.stats.saturated for x in step.inputs)
        is_wrong, dtype = step.has_diverging_input, view.tensor.dtype
        is_new = step.diverges and not is_wrong  # no gap's rounding goes past the tolerance
        holds_mask = flow.masks.are_harmless(step.op.name)
        # Unless sound inputs would overflow it too. A mask does, and that does no harm.
        if is_wrong and reading and not (is_wild or holds_mask):
            stats = reading.stats
            is_beyond = stats.saturated or (stats.nonfinite_mismatches and _is_beyond(reading))
            is_wrong = not is_beyond
        if is_wrong:
            least = max(least, dtype.smallest)
        return tolerance.arithmetic(dtype, kind)._replace(
            size=reading and reading.stats.reference.rms,
            flushed=tolerance.flushed(reading.stats.reference.rms) if reading else 0.0,
            least=least,
            unseen=tolerance.error / thresholds.FLOORS if kind & Trait.NESTS else 0.0,
            holds_mask=holds_mask,
            has_wrong_inputs=is_wrong,
            has_wild_inputs=is_wild,
            depth=1 + step.products_in_span if self.model and not is_new else 1,
        )

    def _input(self, op: Op, slot: int) -> Dumped | None:
        number = self.flow.input_row(op, slot)
        if number is None or not (found := self._dumped(row := self.flow.rows[number])):
            held = weight(self.flow.graph, op, slot)
            return held and Dumped(held, None, None, is_constant=True)
        shape = op.input_infos[slot].origin_shape if slot < len(op.input_infos) else None
        if row.op == op.name or not shape or math.prod(shape) != math.prod(found.actual.shape):
            return found
        # A Reshape was elided between the producer and this operator.
        reference = found.reference and found.reference.reshaped(shape)
        return found._replace(actual=found.actual.reshaped(shape), reference=reference)

    def _dumped(self, row: Row) -> Dumped | None:
        if row.actual is None or row.skip == "damaged" or not has_values(row):
            return None
        is_constant = bool(row.port and row.port.op in self.flow.plan.constants)
        has_reference = not row.skip or (row.skip == "shape_mismatch" and row.direction == "output")
        origin = None if row.skip in ("quantised", "internal") else row.origin
        return Dumped(row.actual, row.reference if has_reference else None, origin, is_constant)

    @cached_property
    def _is_large(self) -> bool:
        views = (self.flow.rows[number].actual for number in self.flow.witness.values())
        return sum(math.prod(view.shape) for view in views if view) > _LARGE_RUN

    @cached_property
    def _by_origin(self) -> dict[Port, Dumped]:
        rows = (self.flow.rows[number] for number in reversed(self.flow.witness.values()))
        dumped = filter(None, map(self._dumped, rows))
        return {each.origin: each for each in dumped if each.origin}


def _unsettled(sampled: list[Step], found: dict[Port, OwnError]) -> list[Step]:
    """A culprit's figure must be the whole tensor's, and a new divergence needs its reason."""

    def is_unsettled(step: Step) -> bool:
        if found[step.port].weight.is_wrong:
            return not is_mostly_own(step)
        return step.diverges and not step.has_diverging_input

    return list(filter(is_unsettled, sampled))


def _wrongness(answer: OwnError | Message) -> tuple[bool, bool, float]:
    """An order of answers: sound, then wrong by their error, then declined."""
    if isinstance(answer, Message):
        return True, True, 0.0
    return False, answer.weight.is_wrong, answer.error if answer.weight.is_wrong else 0.0


def _unless_declined(answer: OwnError | Message) -> OwnError | None:
    return None if isinstance(answer, Message) else answer


def _is_beyond(reading: Reading) -> bool:
    """Whether the reference is past the device's range, near the device's first inf."""
    view, reference = reading.row.actual, reading.row.reference
    assert view and reference and reading.stats.first_nonfinite_mismatch is not None
    box = boxes.sample(view.shape, reading.stats.first_nonfinite_mismatch, _LOOK)
    return bool(np.any(np.abs(boxes.read(reference, box)) > view.tensor.dtype.largest))


def is_exact_copy(step: Step) -> bool:
    """Whether it changes only the layout, and measuring found just its input's values."""
    if not (step.reading and len(step.inputs) == 1 and step.reading.stats is step.inputs[0].stats):
        return False
    return bool(step.traits & Trait.RESHAPES) and not step.span


def is_mostly_own(step: Step) -> bool:
    """Whether the error against the reference is, near enough, the operator's own."""
    return step.levels.error > _MOSTLY_OWN * step.inherited.error


def focus(shape: tuple[int, ...], reading: Reading | None) -> tuple[int, ...]:
    """Where the comparison with the reference saw the most harm."""
    if reading and reading.stats.first_nonfinite_mismatch is not None:
        return reading.stats.first_nonfinite_mismatch
    # Error all over is best seen from the start, where rearrangements begin.
    if not (reading and reading.stats.worst_element) or reading.stats.typical_error > _ALL_OVER:
        return (0,) * len(shape)
    place, part = list(reading.stats.worst_element.index), reading.stats.worst_dense_slice
    allowed = _LEADING_SLICE * reading.tolerance.error
    if part and part.axis < len(place) and reading.levels.slice > allowed:
        place[part.axis] = part.index
    return tuple(place)
