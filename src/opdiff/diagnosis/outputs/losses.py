"""Is the quantisation good enough? What each layer loses, and which layers cost the most."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from opdiff.core import thresholds
from opdiff.core.codes import coding_of
from opdiff.core.graph import Port
from opdiff.core.messages import Message, sentences
from opdiff.core.quality import LayerLoss
from opdiff.diagnosis.culprits import Culprit, finding_of
from opdiff.diagnosis.evidence.replaying import is_mostly_own
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.outputs.of_samples import relative_error
from opdiff.diagnosis.outputs.propagation import propagated
from opdiff.diagnosis.outputs.suspects import growth_at
from opdiff.diagnosis.ruling import Ruling
from opdiff.diagnosis.tolerance.levels import capped

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model

CAUSES = ("clipping", "quantisation_step")
_TRACED = 200  # layers, each of which costs a run of the rest of the model
_NAMED = 5


class Losses:
    def __init__(
        self,
        flow: Flow,
        rulings: Mapping[Port | None, Ruling],
        model: Model | None,
        is_traced: bool,
    ) -> None:
        """Measure what each quantised layer loses.

        With `is_traced` and a float model, each loss is run through to the outputs.
        """
        self.flow, self.model = flow, None if flow.plan.against_codes else model
        self._by_port = rulings
        found = [(_loss(flow, x), x) for x in rulings.values() if self._quantises(x)]
        found.sort(key=lambda each: -each[0].own)
        if is_traced and self.model:
            found = [(replace(loss, effect=self._effect(x)), x) for loss, x in found[:_TRACED]] + (
                found[_TRACED:]
            )
        self._rulings: dict[str, Ruling] = {}
        worst: dict[str, LayerLoss] = {}
        for loss, ruling in sorted(found, key=lambda x: (x[0].effect is not None, x[0].cost)):
            worst[loss.op], self._rulings[loss.op] = loss, ruling
        self.layers = sorted(worst.values(), key=lambda x: (x.effect is None, -x.cost))

    def costliest(self, results: Sequence[tuple[Reading, str]]) -> list[Culprit]:
        """The fewest layers before these spoiled results that bring most of the squared error."""
        if not results:
            return []
        before, (result, reason) = self.flow.ancestors(x.op for x, _ in results), results[0]
        layers = [each for each in self.layers if each.op in before]
        is_whole = result.levels.error > thresholds.INT8_RESULT_TOLERANCE
        if not (is_whole and any(each.effect is not None for each in layers)):
            # A step that wipes out small values does great harm with a small relative error.
            rulings = (self._rulings[each.op] for each in layers)
            abrupt = {self._behind(x) for x in rulings if growth_at(x) > thresholds.GROWTH}
            layers = [each for each in layers if each.op in abrupt] or layers
        left, found = thresholds.MAJORITY * sum(each.cost**2 for each in layers), []
        spoiled = Message("finding.spoiled", result=result.op, reason=reason)
        for loss in layers[:_NAMED]:
            if left <= 0:
                break
            left -= loss.cost**2
            number = self.flow.witness[self._rulings[loss.op].step.port]
            # Squared errors add up, so this asks which of the two parts is the larger.
            cause = CAUSES[2 * loss.clipping**2 <= loss.own**2]
            evidence = sentences(loss.words, spoiled)
            finding = finding_of(self.flow, self._rulings[loss.op], cause, evidence, loss.own)
            found.append(Culprit(replace(finding, effect=loss.effect), number))
        return found

    def _behind(self, steepest: Ruling) -> str:
        """The layer to blame for the error that grew at `steepest`.

        A product only uncovers the coarse step of the codes that it reads.
        """
        source = max(steepest.step.inputs, key=lambda each: each.levels, default=None)
        while (
            source
            and (ruling := self._by_port.get(source.row.port))
            and coding_of(source.row.actual)
        ):
            if ruling.step.op.originals != () or not ruling.step.inputs:
                return source.op if is_mostly_own(ruling.step) else steepest.step.op.name
            source = ruling.step.inputs[0]  # it only changes the layout
        return steepest.step.op.name

    def _quantises(self, ruling: Ruling) -> bool:
        step, quantised = ruling.step, self.flow.plan.quantised
        if not step.reading or ruling.check == "wrong" or step.op.originals == ():
            return False
        if quantised:
            return not quantised.isdisjoint((step.op.name, *step.span))
        return step.reading.tolerance.precision == "int8" and self.flow.computes(step.op)

    def _effect(self, ruling: Ruling) -> float | None:
        if not (self.model and ruling.own):
            return None
        effect = propagated(ruling.step.reading, ruling.own, self.model)
        return effect and min(effect, 1.0)


def _loss(flow: Flow, ruling: Ruling) -> LayerLoss:
    step, reading, own = ruling.step, ruling.step.reading, ruling.own
    assert reading
    total, coding = capped(step.levels.error), coding_of(reading.row.actual)
    values, clipping, rounding = reading.stats.reference, 0.0, 0.0
    if coding and values.rms:
        low, high = coding.ends
        # Error that is spread evenly over one step has an rms of step / sqrt(12).
        rounding = min(coding.scale.step / math.sqrt(12) / values.rms, 1)
        if values.min < low - coding.scale.step or values.max > high + coding.scale.step:
            reference = reading.sides()[1]
            clipping = relative_error(reference.clip(low, high), reference)
    if flow.plan.against_codes:  # the reference lost as much, so only the step tells
        added = rounding
    elif own and own.replay.basis != "operator":
        added = math.hypot(capped(own.error), clipping)
    else:
        added = max(math.sqrt(max(total**2 - step.inherited.error**2, 0)), clipping)
    return LayerLoss(step.op.name, added, total, None, clipping)
