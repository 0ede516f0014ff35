"""One pass along the dataflow, which rules once on each output: sound, wrong or unchecked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.core.result import Basis, Check
from opdiff.diagnosis import training
from opdiff.diagnosis.evidence import choices, growth, norms, ties
from opdiff.diagnosis.evidence.references import References
from opdiff.diagnosis.evidence.replaying import is_exact_copy
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import capped
from opdiff.replay.own_error import OwnError
from opdiff.replay.protocol import Recorded

CHOICES = ("tie", "random")  # after these, the reference no longer says what is right
MEANINGLESS = ("wrong_reference", "zero_sum")  # such a result's error says nothing of the run
_IS_RANDOM = Trait.RANDOM | Trait.DROPS


class Excuse(NamedTuple):
    """Why an output differs, through no fault of its operator."""

    cause: str
    evidence: str


class Ruling(NamedTuple):
    step: Step
    check: Check
    basis: Basis | None = None
    own: OwnError | None = None
    excuse: Excuse | None = None
    smallest_fault: float | None = None  # the relative error that would have made it wrong
    shift: norms.Shift | None = None  # of a summary's norm, if that made it wrong

    @property
    def gap(self) -> tuple[str, ...]:
        """The undumped operators that were judged together with this one."""
        return () if self.basis in ("model", "operator") else self.step.span


class Attribution:
    def __init__(
        self, flow: Flow, replayed: Mapping[Port, OwnError], recorded: Recorded | None = None
    ) -> None:
        self.flow, self._replayed, self._recorded = flow, replayed, recorded
        self._references = References(flow)
        self._wrong: set[str] = set()
        self.rulings: dict[Port | None, Ruling] = {}
        self.after_fault: set[str] = set()  # operators that a culprit reaches, and culprits
        self.after_choice: set[str] = set()
        self._in_wrong_gap: set[str] = set()  # and the undumped operators that follow from them
        self._misled: set[Port | None] = set()  # outputs whose reference is another tensor's
        self._filtered: Step | None = None  # the last step from which those were taken out
        self._shown_later: dict[str, float] = {}  # the error after an operator with no reference
        self._shift: norms.Shift | None = None

    def rule_on(self, steps: Sequence[Step], known_culprits: Sequence[str]) -> None:
        self.flow.spread(known_culprits, self.after_fault)
        self._shift = norms.first_wrong(steps)
        for span, ends in groupby((x for x in steps if x.span), attrgetter("span")):
            error = max(step.levels.error for step in ends)
            for name in span:
                self._shown_later[name] = max(self._shown_later.get(name, 0), error)
        for step in steps:
            if self._misled:
                step = self._without_misled_inputs(step)
            ruling = self.rulings[step.port] = self._unless_explained(self._ruling(step))
            if ruling.check == "wrong":
                self._accuse(ruling)
            elif ruling.excuse and ruling.excuse.cause in CHOICES:
                self.flow.spread([step.op.name], self.after_choice)
            elif ruling.excuse and ruling.excuse.cause == "wrong_reference":
                self._misled.add(step.port)

    def _without_misled_inputs(self, step: Step) -> Step:
        """The outputs of one operator share their inputs, which may be thousands."""
        if not self._filtered or self._filtered.op is not step.op:
            kept = [x for x in step.inputs if x.row.port not in self._misled]
            self._filtered = step.with_inputs(kept)
        return step._replace(inputs=self._filtered.inputs, intake=self._filtered.intake)

    def _accuse(self, ruling: Ruling) -> None:
        if (name := ruling.step.op.name) not in self._wrong:
            self._wrong.add(name)
            self.flow.spread([name, *ruling.gap], self.after_fault)
            self.flow.spread(ruling.gap, self._in_wrong_gap, until_measured=True)

    def _unless_explained(self, ruling: Ruling) -> Ruling:
        """Gaps overlap along an undumped trunk, and one fault there shows at the end of each."""
        is_new = ruling.check == "wrong" and ruling.step.op.name not in self._wrong
        if is_new and not self._in_wrong_gap.isdisjoint(ruling.gap):
            return Ruling(ruling.step, "unchecked")
        return ruling

    def _ruling(self, step: Step) -> Ruling:
        reading, own = step.reading, self._replayed.get(step.port)
        if reading and reading.stats.summarised:
            return self._summary_ruling(step, reading)
        if own and not (_is_telling(step, own) if reading else self._is_borne_out(step, own)):
            own = None
        if own and own.replay.is_guess and self._has_other_reference(step):
            own = None  # that reference chose the guess
        if own and reading and choices.may_be_other_order(reading, own):
            return Ruling(step, "unchecked", excuse=Excuse("tie", Message("excuse.ranked_in_gap")))
        if own and own.weight.is_wrong:
            if self._recorded and self._wrong.intersection(self._recorded.differentiated(step.op)):
                return Ruling(step, "unchecked")  # wrong code has another gradient too
            return Ruling(step, "wrong", own.replay.basis, own)
        if reading and (excuse := self._other_values(step, reading, own)):
            is_vouched = own or (excuse.cause == "random" and self._is_random_itself(step))
            check: Check = "sound" if is_vouched else "unchecked"
            return Ruling(step, check, own.replay.basis if own else None, own, excuse)
        if own:
            return self._replayed_ruling(step, own)
        if reading is None:
            return Ruling(step, "unchecked")
        if is_exact_copy(step):
            return Ruling(step, "sound", "operator", None, self._noise(step), 0.0)
        return self._weak_ruling(step, reading)

    def _has_other_reference(self, step: Step) -> bool:
        if self._misled and not self._misled.isdisjoint(step.op.inputs):
            return True
        reading = step.reading
        return bool(reading and reading.divergence and self._references.in_place(step.op, reading))

    def _is_borne_out(self, step: Step, own: OwnError) -> bool:
        """With no reference to confirm what a compiled operator means, later error must."""
        is_plain = own.replay.basis != "operator" or own.replay.traits & Trait.MOVES
        if is_plain or own.broken_rule or not own.weight.is_wrong:
            return True
        return thresholds.GROWTH * self._shown_later.get(step.op.name, 0) > min(own.error, 1)

    def _other_values(self, step: Step, reading: Reading, own: OwnError | None) -> Excuse | None:
        """Where the reference was never meant to hold the device's values."""
        if not reading.divergence:
            return None
        draws = step.traits & _IS_RANDOM and (
            not own or (step.span and self._is_random_itself(step))
        )
        if (
            draws
            and not _reference_copies(step, reading)
            and growth.looks_random(reading, self._is_random_itself(step))
        ):
            ops = map(self.flow.graph.ops.__getitem__, step.span)
            name = next((x.name for x in ops if traits(x.type) & _IS_RANDOM), step.op.name)
            return Excuse("random", Message("excuse.random", op=name))
        if self._inherits(step):
            return None
        evidence = self._references.mix_up(step.op, reading, bool(own and own.misfits))
        return Excuse("wrong_reference", evidence) if evidence else None

    def _is_random_itself(self, step: Step) -> bool:
        """It may be the last piece of a random node that the compiler expanded."""
        ops = (step.op, *map(self.flow.graph.ops.__getitem__, step.span))
        return any(
            traits(x.type) & _IS_RANDOM for x in ops if x.original_names == step.op.original_names
        )

    def _replayed_ruling(self, step: Step, own: OwnError) -> Ruling:
        basis, is_float = own.replay.basis, step.reading and step.reading.is_float
        smallest = thresholds.FLOORS * own.floor if is_float else None
        if own.misfits and len(step.inputs) >= len(self.flow.upstream(step.op).readings):
            return Ruling(step, "wrong", basis, own)
        # A few gradients hold most of the size, so a few ties can change any share of it.
        is_gradient = self._recorded and self._recorded.differentiated(step.op)
        is_rerouted = is_gradient and step.diverges and step.traits & Trait.CHOOSES
        if (is_rerouted or choices.has_chosen(step, own)) and not self._inherits(step):
            return Ruling(step, "sound", basis, own, Excuse("tie", Message("excuse.tie")), smallest)
        if _sums_to_zero(step):
            excuse = Excuse("zero_sum", Message("excuse.zero_sum"))
            return Ruling(step, "sound", basis, own, excuse, smallest)
        return Ruling(step, "sound", basis, own, self._noise(step), smallest)

    def _weak_ruling(self, step: Step, reading: Reading) -> Ruling:
        tolerance = reading.tolerance
        if not step.inputs:
            return self._first_ruling(step, reading)
        is_after_fault, inherits = step.op.name in self.after_fault, self._inherits(step)
        if is_after_fault and self._recorded:  # code that nobody has seen can do anything with it
            return Ruling(step, "unchecked")
        if inherits and not is_after_fault:  # it follows a choice
            is_wrong = growth.is_unlike_choice(reading)
            return Ruling(step, "wrong", "growth") if is_wrong else Ruling(step, "unchecked")
        if inherits and not _is_even(step, reading):
            return Ruling(step, "unchecked")
        has_chosen = not inherits and choices.may_have_chosen(step, reading)
        if has_chosen and not self._recorded:
            has_chosen = not choices.has_one_result(self.flow, step)
        if has_chosen and (ruling := self._choice_ruling(step, reading)):
            return ruling
        # A fault's error is not noise: it can hide within the tolerance, then show again.
        # And a module's code is many operators, so only a gross error there says anything.
        is_new = bool(reading.divergence) and not is_after_fault and not self._recorded
        # A summary that is past only the tolerance for a gain is left to `norms`.
        is_slight = reading.stats.summarised and reading.levels.error <= tolerance.error
        is_strict = is_new and not is_slight and step.op.name not in self.after_choice
        bound, gradual = growth.bounds(step, reading, is_strict)
        is_unlike_noise = (
            reading.divergence and not inherits and growth.is_unlike_noise(step, reading)
        )
        if is_unlike_noise or reading.levels.over(bound) > 1:
            return Ruling(step, "wrong", "growth")
        smallest = min(bound.error, max(tolerance.error, gradual))
        return Ruling(step, "sound", "growth", None, self._noise(step), smallest)

    def _summary_ruling(self, step: Step, reading: Reading) -> Ruling:
        """Statistics understate the error that a fault or a choice passes on, by any amount."""
        if step.op.name in self.after_fault or step.op.name in self.after_choice:
            return Ruling(step, "unchecked")
        ruling, shift = self._weak_ruling(step, reading), self._shift
        is_tie = ruling.excuse and ruling.excuse.cause in CHOICES
        if shift and shift.port == step.port and ruling.check == "sound" and not is_tie:
            ruling = Ruling(step, "wrong", "summary", shift=shift)
        if (
            ruling.check == "wrong"
            and step.traits & _IS_RANDOM
            and not growth.is_unlike_choice(reading)
        ):
            random = Excuse("random", Message("excuse.random", op=step.op.name))
            return Ruling(step, "unchecked", excuse=random)
        return ruling._replace(basis="summary") if ruling.basis else ruling

    def _first_ruling(self, step: Step, reading: Reading) -> Ruling:
        """With no input to set it beside, there is only the tolerance. An input is only rounded."""
        if not step.traits & Trait.INPUT:
            is_off = self._recorded and training.is_other_weight(step.op, reading)
            check: Check = "wrong" if reading.divergence or is_off else "sound"
            return Ruling(step, check, "tolerance", smallest_fault=reading.tolerance.error)
        allowed = self.flow.input_allowance
        is_wrong = reading.divergence or reading.levels.over(allowed) > 1
        return Ruling(
            step, "wrong" if is_wrong else "sound", "tolerance", None, None, allowed.error
        )

    def _choice_ruling(self, step: Step, reading: Reading) -> Ruling | None:
        tie = Excuse("tie", Message("excuse.likely_tie"))
        if step.traits & Trait.SUPPRESSES and not reading.stats.summarised:
            is_valid = ties.is_valid_selection(self.flow, step, reading)
            return Ruling(step, "sound", "growth", None, tie) if is_valid else None
        if not growth.is_within_choice(step, reading):
            return None
        # One wrong index cannot be told from a tie without the scores.
        if step.traits & Trait.RANKS:
            return Ruling(step, "unchecked", None, None, tie)
        return Ruling(step, "sound", "growth", None, tie)

    def _inherits(self, step: Step) -> bool:
        """Amplified noise is no cover: what follows it must still account for itself."""
        return not all(map(self._is_noise, step.diverging_inputs))

    def _is_noise(self, reading: Reading) -> bool:
        ruling = self.rulings.get(reading.row.port)
        return bool(ruling and ruling.excuse and ruling.excuse.cause in ("amplified", "zero_sum"))

    def _noise(self, step: Step) -> Excuse | None:
        """A sound operator's result that rounding alone has carried past the tolerance."""
        if not step.diverges or step.op.name in self.after_fault or self._inherits(step):
            return None
        before, after = step.inherited.error, capped(step.levels.error)
        return Excuse("amplified", Message("excuse.amplified", before=before, after=after))


def _reference_copies(step: Step, reading: Reading) -> bool:
    """As Dropout does in inference."""
    std, step_size = reading.stats.reference.std, thresholds.FLOAT32_STEP
    return any(math.isclose(x.stats.reference.std, std, rel_tol=step_size) for x in step.inputs[:1])


def _is_telling(step: Step, own: OwnError) -> bool:
    reading = step.reading
    assert reading
    if not own.weight.is_wrong:
        is_explained = step.has_diverging_input or (
            own.weight.has_tie and growth.is_within_choice(step, reading)
        )
        return own.is_confirmed or not step.diverges or is_explained
    # A result that is far nearer the reference than the replay is did not come from those dumps.
    stats = reading.stats
    if not stats.nonfinite_mismatches and any(x.stats.nonfinite_mismatches for x in step.inputs):
        return False
    is_nearer = own.weight.error > thresholds.CLEARLY**2 * stats.rms_error**2 * stats.count
    return not is_nearer or bool(
        stats.nonfinite_mismatches or (own.broken_rule and stats.differing)
    )


def _is_even(step: Step, result: Reading) -> bool:
    """Error in a few elements, or in an index, can grow without limit. Only even error cannot."""
    is_moderate = step.inherited.peak <= 1 and step.inherited.error <= thresholds.GROSS
    are_values = all(each.is_float for each in step.diverging_inputs)
    has_size = (result.stats.unmasked or result.stats).reference.rms > 0  # a mask has none
    return is_moderate and has_size and are_values and not step.traits & Trait.CHOOSES


def _sums_to_zero(step: Step) -> bool:
    """Whether it is a bias's gradient that is zero by construction, as before BatchNorm."""
    result = step.reading
    if not (result and step.diverges and step.traits & Trait.SUMS and len(result.shape) == 1):
        return False
    count = result.stats.count
    terms = (x.stats for x in step.inputs if count in x.shape and count < x.stats.count)
    # Which input is the gradient is not known, so take the size that allows the least.
    usual = min((x.reference.rms * math.sqrt(x.count / count) for x in terms), default=0.0)
    return result.stats.reference.rms < thresholds.CANCELLED * usual
