"""Where the values give no reason, the next step depends on whether the device repeats itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opdiff.core.messages import Message, sentences
from opdiff.core.result import Finding, Remedy

_WITHOUT_REASON = ("unknown", "nan", "tail", "range", "channel", "spikes")
_ASK_FOR_A_SECOND_RUN = ("advice.unknown", "advice.spikes")


def after_second_run(findings: Sequence[Finding], repeats: bool) -> list[Finding]:
    """The findings, with the advice that follows from two runs on the same inputs."""
    return [_advised(x, repeats) if x.cause in _WITHOUT_REASON else x for x in findings]


def _advised(finding: Finding, repeats: bool) -> Finding:
    if not (remedy := finding.remedy):
        return finding
    if not repeats:  # then neither the operator's parameters nor its fusion is the suspect
        return replace(finding, remedy=Remedy(Message("second_run.differs")))
    advice = sentences(Message("second_run.repeats"), _without_asking(remedy.advice))
    return replace(finding, remedy=replace(remedy, advice=advice))


def _without_asking(advice: str) -> str:
    if not isinstance(advice, Message):
        return advice
    if advice.code in _ASK_FOR_A_SECOND_RUN:
        return ""
    parts = advice.values.get("parts")
    return sentences(*map(_without_asking, parts)) if parts else advice
