"""What to do about a finding, in PyTorch's words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opdiff.core.calls import BETWEEN_CALLS
from opdiff.core.graph import CONSTANT_TYPES
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Finding, Remedy
from opdiff.core.run import Run
from opdiff.formats import calls
from opdiff.remedies.advice import CAUSES, advice_for
from opdiff.remedies.mending import Mending

_BY_TYPE = {
    "Data": "batch",
    **dict.fromkeys((*CONSTANT_TYPES, calls.GATHERED), "weights"),
    calls.TOTAL_GRADIENT: "total",
    calls.OPTIMISER_STATE: "optimiser",
    calls.UPDATE: "optimiser",
}
_OF_PYTORCH = ("setting", "update", "lost_update", "compiled", "nondeterministic", "drift")
_OF_PORTS = ("weight_scale", "no_reduction")
_BY_CAUSE = {
    **dict.fromkeys(("amplified", "zero_sum", "tie", "unusual", "saved_elsewhere"), "nothing"),
    "random": "random",
    "epsilon": "settings",
    "gelu_form": "settings",
    "resize_mode": "settings",
    "constant": "weights",
    "underflow": "underflow",
    "wrong_reference": "again",
}


def advised(findings: Sequence[Finding], actual: Run, mending: Mending) -> list[Finding]:
    return [replace(each, remedy=Remedy(_advice(each, actual, mending))) for each in findings]


def _advice(finding: Finding, actual: Run, mending: Mending) -> str:
    if finding.cause in (*_OF_PYTORCH, *_OF_PORTS):
        return Message(f"advice.{finding.cause}")
    kind = _BY_CAUSE.get(finding.cause)
    if kind != "nothing":
        kind = _BY_TYPE.get(finding.op_type, kind)
    if kind is None and CAUSES[finding.cause] in ("precision", "arithmetic"):
        kind = "precision"
    if kind is None and "." in finding.op_type:  # one operator, such as aten.mm
        kind = "kernel"
    if kind is None:
        kind = "between" if finding.op_type == BETWEEN_CALLS else "module"
    record = actual.find(finding.op)
    where = Message("recordings.source", line=record.source) if record and record.source else ""
    if kind in ("precision", "underflow") and mending.is_wide(finding):
        return sentences(advice_for(finding, mending), where)
    return sentences(Message(f"torch_advice.{kind}"), where if kind != "nothing" else "")
