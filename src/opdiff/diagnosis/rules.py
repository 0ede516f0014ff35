"""Is an operator wrong? Every ruling comes from `RULES`, where the first rule that answers wins.

A rule sees one output (`Step`), what was measured on it (`Evidence`), and what the earlier rulings
left the reference worth (`Standing`). docs/reference/diagnosis.md lists the rules in this order.

The words:

- A *replay* computes an operator again from the device's own inputs. Its *own error*
  (`evidence.own`) is its distance from that, and its *floor* is what rounding alone would give.
- A *gap* is the undumped operators between an output and the nearest compared tensors before it.
- `basis` is how it was measured. `model`, `operator` and `span` are replays: of the original nodes,
  of the compiled operator, and of a whole gap. With no replay, `growth` sets its error beside its
  inputs' error, `summary` does so from statistics, and `tolerance` uses a fixed limit.
- `excess` is its error over its *allowance*, the most that the basis lets a sound operator have.
  Above 1 is too much. The allowance is not the tolerance that a finding quotes: it may be far less.
- `standing` has `after_fault` if a culprit lies anywhere before it, and `inherits` if one of its
  own inputs diverges for a reason other than rounding. standing.py has the other flags.
- An *excused* output differs through no fault of its operator, which is sound or unchecked.

For each operator, `report.json` gives its `check` (sound, wrong or unchecked), the `rule` that
answered, and the `standing`. It gives `basis` and `excess` only if the ruling rests on them, so
they are null where it is unchecked. `rule` is null where nothing was put to the rules, as for an
operator with no dump. `state` is about the values, and `check` about the operator: one that
computes rightly on a culprit's wrong values has the state `inherits`, and is sound.
"""

from __future__ import annotations

from collections.abc import Callable

from opdiff.core.messages import Message
from opdiff.diagnosis.evidence import choices, growth
from opdiff.diagnosis.ruling import Evidence, Excuse, Ruling
from opdiff.diagnosis.standing import Standing
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import capped

Rule = Callable[[Step, Evidence, Standing], Ruling | None]
_WITHOUT_REPLAY = ("growth", "summary")


# Where there is nothing to weigh.


def shown_by_files(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Wrong: the files show a fault that needs no measuring.

    Its inputs agree and its shape does not, an input was overwritten, a call got other arguments,
    or NaN starts here in a run with no reference. The culprit's `cause` says which.
    """
    return Ruling(step, "wrong", evidence) if evidence.symptom else None


def no_evidence(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Unchecked: it has no reference, and no replay. `declined` says why there is no replay."""
    return None if evidence.basis else Ruling(step, "unchecked")


# Where the reference was never meant to hold the device's values.


def inherited_drift(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Sound: it is a weight, and earlier steps of training moved it. Two healthy runs drift."""
    if not evidence.has_drifted:
        return None
    said = Message("training.drifted", error=capped(step.levels.error))
    return Ruling(step, "sound", evidence, Excuse("drift", said))


def statistics_after_change(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Unchecked: only statistics follow a fault or a choice. They understate what it passes on."""
    if evidence.basis == "summary" and standing & (Standing.AFTER_FAULT | Standing.AFTER_CHOICE):
        return Ruling(step, "unchecked")
    return None


def ranked_in_gap(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Unchecked: an undumped operator before it ranks close values, so any order may be valid."""
    if evidence.own and choices.may_be_other_order(step, evidence.own):
        return Ruling(step, "unchecked", excuse=Excuse("tie", Message("excuse.ranked_in_gap")))
    return None


def random_numbers(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Excused: other random numbers explain it. Sound if it drew them itself, or was replayed."""
    if not (draw := evidence.draw):
        return None
    excuse = Excuse("random", Message("excuse.random", op=draw.op))
    if evidence.own:
        return Ruling(step, "sound", evidence, excuse)
    is_seen = draw.is_this_op and evidence.basis != "summary"
    return Ruling(step, "sound" if is_seen else "unchecked", excuse=excuse)


def wrong_reference(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Excused: its reference holds another tensor's values. Sound if it was replayed."""
    if not evidence.mix_up:
        return None
    excuse = Excuse("wrong_reference", evidence.mix_up)
    if evidence.own:
        return Ruling(step, "sound", evidence, excuse)
    return Ruling(step, "unchecked", excuse=excuse)


def saved_elsewhere(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Unchecked: its readers are right, so the device saved it before or after another step."""
    if not evidence.other_point:
        return None
    return Ruling(step, "unchecked", excuse=Excuse("saved_elsewhere", evidence.other_point))


def hidden_by_fault(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Unchecked: it has no replay, and a culprit's error could grow here by any amount.

    That is so in a PyTorch module's unseen code. It is also so if the error of its inputs is past
    `GROSS`, is larger than the value at some element, or lies in indices; or if the operator
    chooses, or gives a mask. The report does not say which: see its inputs' `stats`.
    """
    if evidence.basis == "growth" and standing & Standing.AFTER_FAULT:
        is_unbounded = standing & Standing.INHERITS and not growth.is_bounded(step)
        return Ruling(step, "unchecked") if step.is_module or is_unbounded else None
    return None


def hidden_by_choice(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Unchecked: it has no replay, and reads values that a tie or random numbers changed."""
    is_chosen = standing & Standing.INHERITS and not standing & Standing.AFTER_FAULT
    if is_chosen and evidence.basis in _WITHOUT_REPLAY and evidence.excess <= 1:
        return Ruling(step, "unchecked")
    return None


def tie(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Sound: rounding tipped a close choice. Unchecked if it ranks scores that cannot be read."""
    if not evidence.has_tie:
        return None
    excuse = Excuse("tie", Message("excuse.tie" if evidence.own else "excuse.likely_tie"))
    if not evidence.own and choices.needs_scores(step):
        return Ruling(step, "unchecked", excuse=excuse)
    return Ruling(step, "sound", evidence, excuse)


# Where its error is within its allowance.


def suspect_statistics(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Unchecked: its statistics moved more than in the layers before, but too little to blame."""
    return Ruling(step, "unchecked") if evidence.is_suspect and evidence.excess <= 1 else None


def zero_sum(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Sound: it is a sum that should be zero, so that all of it is rounding. Replay confirms it."""
    if evidence.own and evidence.excess <= 1 and growth.sums_to_zero(step):
        return Ruling(step, "sound", evidence, Excuse("zero_sum", Message("excuse.zero_sum")))
    return None


def amplified(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Sound: its result is past the tolerance, but it only enlarged the rounding in its inputs."""
    is_inherited = standing & (Standing.AFTER_FAULT | Standing.INHERITS)
    if evidence.excess > 1 or is_inherited or not step.diverges:
        return None
    said = Message("excuse.amplified", before=step.inherited.error, after=capped(step.levels.error))
    return Ruling(step, "sound", evidence, Excuse("amplified", said))


def within_allowance(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Sound: its error is no more than its `basis` allows."""
    return Ruling(step, "sound", evidence) if evidence.excess <= 1 else None


# Its error is too large. But the evidence may not show that this operator made it.


def unconfirmed_replay(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Unchecked: no reference, and no later error, confirms that the replay means what it does."""
    return None if evidence.may_accuse else Ruling(step, "unchecked")


def gradient_of_fault(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Unchecked: its forward code is a culprit, and wrong code has another gradient too."""
    return Ruling(step, "unchecked") if standing & Standing.WRONG_FORWARD else None


def gap_already_blamed(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Unchecked: it reads the same undumped operators as a culprit, and shows their fault again."""
    is_with_gap = evidence.basis not in ("model", "operator")
    return Ruling(step, "unchecked") if is_with_gap and standing & Standing.IN_WRONG_GAP else None


def unusual(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Sound: it is only a little past its floor, no cause explains that, and no result is harmed.

    Correct kernels do that, such as a Winograd convolution or a sum over many steps. It does not
    apply to the only one that does so, among many operators of its type.
    """
    if not (evidence.is_unsupported and (own := evidence.own)):
        return None
    said = Message("excuse.unusual", error=own.error, floors=own.weight.floors)
    return Ruling(step, "sound", evidence, Excuse("unusual", said))


# It is wrong. The name says by which evidence.


def own_error(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Wrong: it differs from a replay on its own inputs, by more than rounding can."""
    is_wrong = evidence.own and evidence.own.weight.is_wrong
    return Ruling(step, "wrong", evidence) if is_wrong else None


def other_computation(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Wrong: it does as it was compiled to, but its weights or settings are not the reference's."""
    return Ruling(step, "wrong", evidence) if evidence.own else None


def error_grew(step: Step, evidence: Evidence, standing: Standing) -> Ruling | None:
    """Wrong: it has no replay, and more error than a sound operator makes of its inputs' error.

    After a gap, it is only the first to show the fault, which may lie in the culprit's `span`.
    """
    return Ruling(step, "wrong", evidence) if step.inputs else None


def differs_at_start(step: Step, evidence: Evidence, standing: Standing) -> Ruling:
    """Wrong: it has no compared input. It is a model input, a weight, or where the dump begins."""
    return Ruling(step, "wrong", evidence)


RULES: tuple[Rule, ...] = (
    shown_by_files,
    no_evidence,
    inherited_drift,
    statistics_after_change,
    ranked_in_gap,
    random_numbers,
    wrong_reference,
    saved_elsewhere,
    hidden_by_fault,
    hidden_by_choice,
    tie,
    suspect_statistics,
    zero_sum,
    amplified,
    within_allowance,
    unconfirmed_replay,
    gradient_of_fault,
    gap_already_blamed,
    unusual,
    own_error,
    other_computation,
    error_grew,
    differs_at_start,
)


def ruling_on(step: Step, evidence: Evidence, standing: Standing = Standing.CLEAR) -> Ruling:
    """The answer of the first rule that has one."""
    for rule in RULES:
        if found := rule(step, evidence, standing):
            return Ruling(*found[:4], rule.__name__, standing, evidence.declined)
    raise AssertionError("the last rule always answers")
