"""The second question: are the results right? An excuse clears an operator, not the results."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.calls import is_gradient
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Port
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait
from opdiff.core.result import REPLAYED
from opdiff.core.view import View
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.judge import Judgement
from opdiff.diagnosis.outputs.decisions import Changes, changed_decisions, touched_rows
from opdiff.diagnosis.outputs.kinds import are_many
from opdiff.diagnosis.outputs.locating import ends_that_users_read
from opdiff.diagnosis.outputs.of_run import RunOutputs
from opdiff.diagnosis.outputs.suspects import Suspects, does_harm, follows_choice, growth_at
from opdiff.diagnosis.ruling import CHOICES, MEANINGLESS, Ruling
from opdiff.diagnosis.standing import Standing
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.replay.protocol import Declined

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model

_NARROW, _WIDE = ("float16", "bfloat16"), ("float32", "float64")
_LARGEST_REREAD = 1 << 22  # elements


class Harm(NamedTuple):
    """A result that is spoiled, although no operator before it is wrong."""

    result: Reading
    reason: str
    steepest: Ruling  # where its error grew the most
    rounder: Ruling  # the operator whose precision made that error
    ties: str | None = None  # the evidence, if that precision made scores level


class Outlook:
    """What is wrong with the results, apart from what the culprits did."""

    def __init__(self, judgement: Judgement, model: Model | None, outputs: RunOutputs) -> None:
        self._flow, self._rulings, self._standings = (
            judgement.flow,
            judgement.rulings,
            judgement.standings,
        )
        self._model, self._outputs = model, outputs
        self._suspects, self._harmed = Suspects(self._flow, self._rulings), set[str]()
        self._choices = [x for x in self._rulings.values() if x.excused_as in CHOICES]
        self.spoiled: dict[int, str] = {}  # by row, with the reason
        self.harms: dict[str, Harm] = {}  # by the operator to blame
        self.lossy: list[tuple[Reading, str]] = []  # results that quantising spoils, and why
        self.blind_spot: Ruling | None = None  # a choice or drift, which hides a result's error
        for result, is_output in self._results():
            self._examine(result, is_output)

    def _results(self) -> list[tuple[Reading, bool]]:
        """The tensors to judge, and whether a user reads each.

        Users read the outputs, and the scores behind a tie. Wherever else the dump ends, only the
        tolerance applies.
        """
        flow, located = self._flow, self._outputs.located
        found = {x.number: (x, False) for x in flow.last_readings}
        read = (*located.readings, *ends_that_users_read(flow, located))
        ranked = (x.step for x in self._choices if x.step.traits & Trait.RANKS)
        scores = (x for step in ranked for x in step.inputs[:1] if x.is_float and not step.span)
        found |= {x.number: (x, True) for x in (*read, *scores)}
        return list(found.values())

    def _examine(self, result: Reading, is_output: bool) -> None:
        ruling, standing = self._rulings.get(result.row.port), self._standings[result.op]
        is_meaningless = ruling and ruling.excused_as in MEANINGLESS
        # Statistics cannot say whose precision is at fault.
        if is_meaningless or result.stats.summarised or standing & Standing.AFTER_FAULT:
            return
        reason = self._judged(result, is_output)
        if reason and standing & Standing.AFTER_DRIFT and not result.stats.nonfinite_mismatches:
            drifted = (x for x in self._rulings.values() if x.excused_as == "drift")
            self.blind_spot = self.blind_spot or next(drifted)
            return
        if reason and standing & Standing.AFTER_CHOICE:
            reason = self._after_choices(result, reason)
        if reason and not (ruling and self._is_right_by_second_reading(result, ruling)):
            self._blame(result, reason)

    def _is_right_by_second_reading(self, result: Reading, ruling: Ruling) -> bool:
        """Whether only the reference's own rounding, in its last operator, spoils the result.

        A float32 device may give a true zero where onnxruntime leaves noise, as in a spectrum.
        """
        own, actual, is_onnx = ruling.own, result.row.actual, self._model and self._model.is_onnx
        is_wide = result.tolerance.precision in _WIDE and result.stats.count <= _LARGEST_REREAD
        if not (is_onnx and is_wide and actual and own and not own.weight.is_wrong):
            return False
        from opdiff.replay.variants.readings import by_second_reading

        sound = own.replay.on_reference()
        second = by_second_reading(sound.found()) if sound and sound.basis == "model" else None
        expected = second.trial(boxes.whole(second.shape)) if second else None
        if expected is None or expected.shape != actual.shape:
            return False
        return not self._outputs.spoiled_beside(result, actual, View.of(expected))

    def _judged(self, result: Reading, is_output: bool) -> str | None:
        tolerance = self._outputs.tolerance(result)
        if is_output and (reason := self._outputs.spoiled(result)):
            return reason
        # The row's own verdict knows more, such as that floats hold indices.
        return (
            result.divergence if tolerance is result.tolerance else judge(result.stats, tolerance)
        )

    def _blame(self, result: Reading, reason: str) -> None:
        self.spoiled[result.number] = reason
        if result.op in self._harmed or not (steepest := self._suspects.steepest(result)):
            return
        if result.tolerance.precision == "int8":
            self.lossy.append((result, reason))
        elif does_harm(steepest, result):
            self._add(Harm(result, reason, steepest, self._suspects.rounder(steepest)))
        else:
            self.spoiled[result.number] = sentences(reason, self._without_culprit(result))

    def _add(self, harm: Harm) -> None:
        name = harm.rounder.step.op.name
        self.harms[name] = harm
        self._harmed |= self._flow.descendants([name])

    def _without_culprit(self, result: Reading) -> str:
        """Say why nobody is blamed. It is rounding only if a replay has cleared every operator."""
        if self._unreplayed:
            return Message("finding.unexplained", count=len(self._unreplayed))
        if result.tolerance.precision in _NARROW:
            return sentences(Message("finding.accumulates"), Message("advice.accumulates"))
        return sentences(Message("finding.accumulates"), Message("advice.ill_conditioned"))

    @cached_property
    def _unreplayed(self) -> set[str]:
        flow = self._flow
        computing = (x for x in self._rulings.values() if flow.computes(x.step.op))
        names = {x.step.op.name for x in computing if x.step.inputs and x.basis not in REPLAYED}
        return names | {row.op for row in flow.rows if row.skip == "shape_mismatch"}

    def _after_choices(self, result: Reading, reason: str) -> str | None:
        """What is still wrong with a result, once the device's few other choices are allowed."""
        for choice, changes, reached in self._gross_ties:
            if result.op in reached:
                self._blame_ties(result, choice, changes)
                return None
        if self._standings[result.op] & Standing.UNVOUCHED:
            self.blind_spot = self.blind_spot or self._choices_before(result)[0]
            return None
        expected, actual = self._with_device_choices.get(result.row.origin), result.row.actual
        if actual and expected is not None and expected.size == result.stats.count:
            expected = expected.reshape(result.shape)
            return self._outputs.spoiled_beside(result, actual, View.of(expected))
        steepest = self._suspects.steepest(result)
        is_new = steepest and steepest.step.diverges and not follows_choice(steepest)
        if steepest and is_new and growth_at(steepest) > thresholds.GROWTH:
            return reason
        if self._is_spoiled_elsewhere(result):
            # Without the model, nothing shows whether one row's choice can reach the others.
            self.blind_spot = self.blind_spot or self._choices_before(result)[0]
        return None

    @cached_property
    def _gross_ties(self) -> list[tuple[Ruling, Changes, set[str]]]:
        """The rankings whose ties changed too many decisions, with all that they reach."""
        ties = (x for x in self._choices if x.excused_as == "tie")
        return [
            (choice, changes, self._flow.descendants([choice.step.op.name]))
            for choice in ties
            if (changes := changed_decisions(choice)) and are_many(changes.changed, changes.total)
        ]

    def _blame_ties(self, result: Reading, choice: Ruling, changes: Changes) -> None:
        """Blame the operator that rounded the scores, if that made most of these ties."""
        changed, count, level = changes
        reason = Message("finding.many_ties", op=choice.step.op.name, changed=changed, count=count)
        self.spoiled[result.number] = reason
        scores = choice.step.inputs[0] if choice.step.inputs else None
        maker = choice if choice.step.span or not scores else self._rulings.get(scores.row.port)
        if result.op in self._harmed:
            return
        if scores and scores.tolerance.precision == "int8":
            self.lossy.append((result, reason))
        elif choice.own and maker and level > changed - level:
            rounder = self._suspects.rounder(maker if maker.step.inputs else choice)
            evidence = Message("finding.level_scores", level=level, changed=changed)
            self._add(Harm(result, reason, rounder, rounder, evidence))
        else:
            self.spoiled[result.number] = sentences(reason, self._without_culprit(scores or result))

    def _is_spoiled_elsewhere(self, result: Reading) -> bool:
        """Whether it is spoiled in the items of the batch that no tie touched."""
        choices, rows = self._choices_before(result), (*result.shape, 1)[0]
        if rows == 1 or is_gradient(result.op) or any(x.excused_as != "tie" for x in choices):
            return False
        is_left = np.ones(rows, bool)
        for choice in choices:
            if (touched := touched_rows(choice, rows)) is None:
                return False
            is_left &= ~touched
        sides = (View.of(side[is_left]) for side in result.sides())
        return bool(is_left.any() and self._outputs.spoiled_beside(result, *sides))

    def _choices_before(self, result: Reading) -> list[Ruling]:
        before = self._flow.ancestors([result.op])
        return [x for x in self._choices if x.step.op.name in before]

    @cached_property
    def _with_device_choices(self) -> dict[Port | None, Array]:
        """The model's outputs, had the reference chosen as the device did."""
        if model := self._model:
            rows = [self._flow.rows[self._flow.witness[x.step.port]] for x in self._choices]
            made = {x.origin: x.actual.read() for x in rows if x.origin and x.actual}
            if all(port in model.values for port in made):
                with suppress(Declined, OpdiffError):
                    return {k: np.asarray(v) for k, v in model.outputs_given(made).items()}
        return {}
