"""Whether a result may differ only because rounding made an operator choose otherwise."""

from __future__ import annotations

from opdiff.core import thresholds
from opdiff.core.optypes import Trait, traits
from opdiff.diagnosis.evidence import growth, ties
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.steps import Step
from opdiff.replay.own_error import OwnError


def is_likely_tie(flow: Flow, step: Step, reading: Reading) -> bool:
    """Whether a tie would explain the result of an operator that has no replay."""
    if not step.is_module and _has_one_result(flow, step):
        return False
    if _selects_boxes(step):
        return ties.is_valid_selection(flow, step, reading)
    return is_within_choice(step, reading)


def needs_scores(step: Step) -> bool:
    """Whether it ranks, so that one wrong index cannot be told from a tie without a replay."""
    return bool(step.traits & Trait.RANKS) and not _selects_boxes(step)


def _selects_boxes(step: Step) -> bool:
    has_values = step.reading and not step.reading.stats.summarised
    return bool(step.traits & Trait.SUPPRESSES and has_values)


def _has_one_result(flow: Flow, step: Step) -> bool:
    """Whether it is one node that reads only integers, and so has nothing to round."""
    is_more = step.span or len(step.op.original_names) > 1
    if is_more or flow.has_unknown_inputs(step.op):
        return False
    can_tie = step.traits & Trait.CHOOSES & ~Trait.THRESHOLD  # equal integers still can
    return not (can_tie or any(each.is_float for each in step.inputs))


def is_within_choice(step: Step, result: Reading) -> bool:
    """Whether its inputs' noise could flip this many choices. It flips about its own share."""
    stats, limit = result.stats, thresholds.GROWTH * step.inherited.error
    if growth.is_unlike_choice(result):
        return False
    if not result.is_float:
        return stats.differing <= max(limit * stats.count, 1)
    ours, theirs = stats.actual.peak, stats.reference.peak
    is_in_range = ours <= thresholds.CHOICE_PEAK * theirs
    # A flip changes a value wholly, so the squared error is about the share that flipped.
    return is_in_range and result.levels.error**2 <= max(limit, 1 / stats.count)


def may_have_chosen(step: Step, reading: Reading) -> bool:
    """Whether it is an operator that chooses, and only a few of its results changed."""
    truncates = step.traits & Trait.CONVERTS and not reading.is_float
    if not (step.traits & Trait.CHOOSES or truncates) or not reading.stats.differing:
        return False
    stats, is_ranking = reading.stats, step.traits & (Trait.RANKS | Trait.SUPPRESSES)
    flipped = min(reading.levels.error**2, 1) * stats.count if reading.is_float else stats.differing
    if not is_ranking and flipped > max(thresholds.FLIPPED * stats.count, 1):
        return False
    # A few rerouted gradients can pass a coarse tolerance here, and fail it further on.
    return step.diverges or reading.levels.peak > thresholds.GRADUAL_GROWTH * step.inherited.peak


def has_chosen(step: Step, own: OwnError) -> bool:
    """Whether a replayed, sound operator differs from the reference by a choice."""
    reading = step.reading
    if reading is None:  # another number of boxes is another shape
        return own.weight.has_tie
    if not may_have_chosen(step._replace(traits=step.traits | own.replay.traits), reading):
        return False
    # In a fusion, other nodes may have amplified noise. A choice changes few values, and wholly.
    is_sparse = reading.stats.peak_error > thresholds.JUMP * reading.stats.typical_error
    is_alone = traits(step.op.type) & Trait.CHOOSES and len(step.op.original_names) <= 1
    return bool(own.weight.has_tie or is_alone or is_sparse or not reading.is_float)


def may_be_other_order(step: Step, own: OwnError) -> bool:
    """Whether a ranking in a gap leaves the replay unable to acquit, or to accuse."""
    ranks = own.replay.basis == "span" and own.replay.traits & (Trait.RANKS | Trait.SUPPRESSES)
    weight, reading = own.weight, step.reading
    if not (ranks and weight.has_tie and reading and reading.divergence) or own.broken_rule:
        return False
    stats = reading.stats
    if not weight.is_wrong:  # a fault could hide among so many values that may be anything
        return weight.loose > thresholds.FLIPPED * weight.judged
    # It has more valid results than the draws gave, though they explain most of the error.
    is_mostly_tied = weight.error < thresholds.UNTIED_SHARE * stats.rms_error**2 * stats.count
    return is_mostly_tied and not growth.is_unlike_choice(reading)
