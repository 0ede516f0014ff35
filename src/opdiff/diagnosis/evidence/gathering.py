"""Finding the best evidence that the files allow for each output."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from opdiff.core import thresholds
from opdiff.core.graph import Op, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.diagnosis.evidence import (
    choices,
    draws,
    growth,
    history,
    norms,
    other_points,
    peers,
    rerouting,
    shapes,
    tolerated,
)
from opdiff.diagnosis.evidence.references import MixUps
from opdiff.diagnosis.evidence.replaying import Replayer, is_exact_copy
from opdiff.diagnosis.evidence.spans import Spans
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.ruling import Evidence
from opdiff.diagnosis.standing import Standing
from opdiff.diagnosis.steps import Step
from opdiff.replay.own_error import OwnError

_EXACT_COPY = Evidence("operator", smallest_fault=0.0)


class Gatherer:
    def __init__(
        self,
        steps: Sequence[Step],
        replayer: Replayer,
        has_witness: Callable[[Step, Evidence], bool],
    ) -> None:
        """Replay the steps, ready to give the evidence on each.

        `has_witness` says whether a cause, or harm to the results, bears an accusation out.
        """
        self._flow = flow = replayer.flow
        self._recorded, self._has_model = replayer.recorded, replayer.model is not None
        self._replayed, self._declined = replayer.own_errors(steps), replayer.declined
        self._has_witness = has_witness
        self._steps = steps
        self._mix_ups = MixUps(flow)
        self._shift = norms.first_wrong(steps)
        self._suspects = {shift.port for shift in norms.suspects(steps)}
        self._over_peers = dict(peers.excess_over_peers(steps)) if flow.plan.is_ported else {}
        self._spans = (
            Spans(flow, steps, self._replayed, self._has_grown) if flow.plan.is_ported else None
        )
        self._shown_later: dict[str, float] = {}  # the error after an operator with no reference
        for span, ends in groupby((x for x in steps if x.span), attrgetter("span")):
            error = max(step.levels.error for step in ends)
            for name in span:
                self._shown_later[name] = max(self._shown_later.get(name, 0), error)

    def differentiated(self, op: Op) -> Sequence[str]:
        """The forward operators whose code a gradient comes from."""
        return self._recorded.differentiated(op) if self._recorded else ()

    def narrowed(self, step: Step) -> Step:
        """A wrong step, without the operators of its span that are known to be right."""
        return self._spans.narrowed(step) if self._spans else step

    def evidence_of(self, step: Step, standing: Standing) -> Evidence:
        reading, own = step.reading, self._replayed.get(step.port)
        if self._flow.plan.has_history and history.has_drifted(step):
            return Evidence("tolerance", has_drifted=True)
        if reading and reading.stats.summarised:
            return self._of_summary(step, reading, standing)
        declined = self._objection(step, own, standing) if own else self._declined.get(step.port)
        if not reading and (symptom := shapes.other_shape(self._flow, step, self._has_model)):
            return Evidence(excess=math.inf, symptom=symptom)
        if own and not declined:
            found = self._of_replay(step, own, standing)
        elif not reading:
            return Evidence(declined=declined)
        elif is_exact_copy(step):
            found = _EXACT_COPY
        else:
            found = self._without_replay(step, reading, standing)._replace(declined=declined)
        if reading and reading.divergence:
            found = self._with_other_values(found, step, reading, standing)
        if found.excess > 1 and _is_marginal(step, found) and not found.other_point:
            is_supported = self._stands_out(step, found) or self._has_witness(step, found)
            return found._replace(is_unsupported=not is_supported)
        return found

    def _stands_out(self, step: Step, evidence: Evidence) -> bool:
        """Whether all of it is past its floor, while many others of its type show that floor right.

        A module's type says too little of its code for that.
        """
        if step.is_module or not evidence.own or evidence.own.weight.overall <= thresholds.FLOORS:
            return False
        kind, counts = step.op.type, self._by_type
        return counts[kind, True] == 1 and counts[kind, False] >= thresholds.MANY_PEERS

    @cached_property
    def _by_type(self) -> Counter[tuple[str, bool]]:
        """How many replayed outputs of each type are past their floor, and how many are not."""
        ops, owns = self._flow.graph.ops, self._replayed.items()
        return Counter((ops[port.op].type, own.weight.is_wrong) for port, own in owns)

    def _objection(self, step: Step, own: OwnError, standing: Standing) -> str | None:
        """Why a replay that was made says nothing of this output."""
        if not (reading := step.reading):
            is_misled = own.replay.is_guess and standing & Standing.WRONG_REFERENCE
            return Message("objection.misled_guess") if is_misled else None
        if _was_fed_otherwise(step, own):
            return Message("objection.other_inputs")
        if not own.weight.is_wrong and not _accounts_for(step, reading, own):
            return Message("objection.unconfirmed_guess")
        if own.replay.is_guess and (
            standing & Standing.WRONG_REFERENCE
            or (reading.divergence and self._mix_ups.in_place(step.op, reading))
        ):
            return Message("objection.misled_guess")
        return None

    def _of_replay(self, step: Step, own: OwnError, standing: Standing) -> Evidence:
        is_float, basis = step.reading and step.reading.is_float, own.replay.basis
        smallest = thresholds.FLOORS * own.floor if is_float else None
        excess = own.weight.floors / thresholds.FLOORS
        if own.weight.is_wrong:
            return Evidence(basis, excess, may_accuse=self._is_borne_out(step, own), own=own)
        if own.misfits and len(step.inputs) >= len(self._flow.upstream(step.op).readings):
            return Evidence(basis, math.inf, own=own)
        # A few gradients hold most of the size, so a few ties can change any share of it.
        is_rerouted = step.diverges and step.traits & Trait.CHOOSES and self.differentiated(step.op)
        has_tie = bool(is_rerouted) or choices.has_chosen(step, own)
        has_tie = has_tie and not standing & Standing.INHERITS
        return Evidence(basis, excess, smallest, True, has_tie, own=own)

    def _is_borne_out(self, step: Step, own: OwnError) -> bool:
        """Whether a reference, or later error, confirms what a compiled operator means."""
        if self._spans and not step.reading:
            return self._spans.bears_out(step)
        is_plain = own.replay.basis != "operator" or own.replay.traits & Trait.MOVES
        if step.reading or is_plain or own.broken_rule:
            return True
        return thresholds.FADING * self._shown_later.get(step.op.name, 0) > min(own.error, 1)

    def _has_grown(self, step: Step) -> bool:
        return bool(
            step.reading and self._without_replay(step, step.reading, Standing.CLEAR).excess > 1
        )

    def _without_replay(self, step: Step, reading: Reading, standing: Standing) -> Evidence:
        if not step.inputs:
            return tolerated.evidence_of(self._flow, step)
        found = growth.evidence_of(step, reading, standing)
        if not standing and (excess := self._over_peers.get(step.port, 0)) > max(found.excess, 1):
            found = found._replace(excess=excess)
        may_tie = not standing & Standing.INHERITS and choices.may_have_chosen(step, reading)
        if may_tie and choices.is_likely_tie(self._flow, step, reading):
            return found._replace(has_tie=True, smallest_fault=None)
        is_suspect = found.excess > 1 and not (
            standing & Standing.INHERITS or reading.stats.summarised
        )
        if is_suspect and (forward := self.differentiated(step.op)):
            return found._replace(has_tie=rerouting.is_rerouted(self._flow, step, reading, forward))
        return found

    def _of_summary(self, step: Step, reading: Reading, standing: Standing) -> Evidence:
        found = self._without_replay(step, reading, standing)._replace(basis="summary")
        if found.has_tie:
            return found
        is_shifted = self._shift and self._shift.port == step.port
        if is_shifted and found.excess <= 1 and not standing & Standing.INHERITS:
            found = Evidence("summary", math.inf, shift=self._shift)
        if found.excess > 1:
            return found._replace(draw=draws.in_summary(step, reading))
        return found._replace(is_suspect=step.port in self._suspects)

    def _with_other_values(
        self, found: Evidence, step: Step, reading: Reading, standing: Standing
    ) -> Evidence:
        """Add any sign that the two sides were never meant to hold the same values."""
        own = found.own
        if not (own and own.weight.is_wrong):
            if draw := draws.in_values(self._flow, step, reading, is_replayed=bool(own)):
                return found._replace(draw=draw, smallest_fault=None)
            is_new = not standing & Standing.INHERITS
            if is_new and (
                mix_up := self._mix_ups.found(step.op, reading, bool(own and own.misfits))
            ):
                return found._replace(mix_up=mix_up, smallest_fault=None)
        if found.excess > 1 and not reading.stats.nonfinite_mismatches:
            return found._replace(other_point=self._other_point(step.op.name, reading))
        return found

    def _other_point(self, op: str, reading: Reading) -> str | None:
        """The proof that its readers were given other values than those that were saved."""
        if later := other_points.later_values(self._flow, op, reading, self._mix_ups.readers):
            return later
        if reading.levels.error < thresholds.GROSS or not self._mix_ups.readers_agree(op):
            return None
        # A reader may only have hidden the error, as ReLU hides that of negative values.
        for name in self._mix_ups.readers(op):
            for port in self._flow.ports[name]:
                step, own = self._by_port[port], self._replayed.get(port)
                if not (own and _was_fed_otherwise(step, own)):
                    return None
        return Message("excuse.readers_right")

    @cached_property
    def _by_port(self) -> dict[Port, Step]:
        return {step.port: step for step in self._steps}


def _is_marginal(step: Step, evidence: Evidence) -> bool:
    """Whether a sound kernel of another design might stand this far past the floor.

    None can where values are only moved, or where the floor is the step of a quantised code.
    """
    own = evidence.own
    if not (own and own.weight.is_wrong) or own.replay.traits & Trait.MOVES:
        return False
    is_quantised = step.reading and step.reading.tolerance.code_step
    return own.weight.floors < thresholds.CERTAIN_FLOORS and not is_quantised


def _accounts_for(step: Step, reading: Reading, own: OwnError) -> bool:
    """Whether a replay that acquits can be believed. A guess may share the device's mistake."""
    if own.is_confirmed or not step.diverges or step.has_diverging_input:
        return True
    return own.weight.has_tie and choices.is_within_choice(step, reading)


def _was_fed_otherwise(step: Step, own: OwnError) -> bool:
    """Whether the result is too good to have come from the dumped inputs."""
    if not (step.reading and own.weight.is_wrong) or step.reading.stats.nonfinite_mismatches:
        return False
    stats = step.reading.stats
    if any(each.stats.nonfinite_mismatches for each in step.inputs):
        return True
    from_reference = stats.rms_error**2 * stats.count
    is_nearer = own.weight.error > thresholds.CLEARLY**2 * from_reference  # both are squares
    return is_nearer and not (own.broken_rule and stats.differing)
