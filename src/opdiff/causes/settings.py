"""Settings that both sides state for a culprit, such as a module's epsilon, and that differ."""

from __future__ import annotations

from opdiff.core.messages import Message, sentences
from opdiff.core.run import Run
from opdiff.diagnosis.culprits import Culprit
from opdiff.formats import calls

_HARMLESS = ("inplace", calls.DRAWS)


def with_settings(culprit: Culprit, actual: Run, reference: Run) -> Culprit:
    """The difference is always named. It is the cause only where the values show no other."""
    from opdiff.replay.variants.vocabulary import cause_of

    finding = culprit.finding
    place = calls.place_of(finding.op)
    name = place.call if place else finding.op  # a backward call has its forward call's settings
    ours, theirs = (run.graph and run.graph.ops.get(name) for run in (actual, reference))
    if not (ours and theirs and actual.framework == reference.framework == calls.FRAMEWORK):
        return culprit
    stated = (key for key in ours.attrs if key in theirs.attrs and key not in _HARMLESS)
    if not (keys := [key for key in stated if ours.attrs[key] != theirs.attrs[key]]):
        return culprit
    each = [
        Message("readings.setting", name=x, ours=str(ours.attrs[x]), theirs=str(theirs.attrs[x]))
        for x in keys
    ]
    cause = next((x for x in map(cause_of, keys) if x != "variant"), "argument")
    # To a norm whose rows are alike, another epsilon is nearly a scale.
    is_better = finding.cause == "unknown" or (finding.cause, cause) == ("scale", "epsilon")
    said = sentences(finding.evidence, *each)
    return culprit.with_cause(cause if is_better else finding.cause, said)
