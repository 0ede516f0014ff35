"""What a comparison of two ports adds to its findings."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from opdiff.core import limits
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Comparison, Finding, Remedy, error_of
from opdiff.pairing.planning import Planned

if TYPE_CHECKING:
    from opdiff.pairing.ports.recast import Recast


def with_port_findings(result: Comparison, planned: Planned) -> Comparison:
    if not (ported := planned.ported):
        return result
    culprits = tuple(
        _with_lone_input(_with_counterpart(x, ported), ported) for x in result.culprits
    )
    loss = [_quantising_loss(result, planned, ported)] if ported.quantised and not culprits else []
    # Other code is not expected to give the same bits.
    notes = tuple(x for x in result.notes if getattr(x, "code", "") != "training.other_bits")
    return result.changed(culprits=culprits, notes=notes, excused=(*result.excused, *loss))


def _with_counterpart(finding: Finding, ported: Recast) -> Finding:
    """The report has only the port's names, and the user must find the reference's code too."""
    from opdiff.pairing.ports.streams import Spot

    record = ported.actual.find(finding.op)
    spots = (Spot(finding.op, "outputs", slot) for slot in (record.outputs if record else ()))
    answers = filter(None, map(ported.found.answers.get, spots))
    names = dict.fromkeys(patch.spot.op for answer in answers for patch in answer.mosaic.patches)
    said = Message("ports.counterpart", names=list(names)) if names else ""
    return replace(finding, evidence=sentences(finding.evidence, said))


def _with_lone_input(finding: Finding, ported: Recast) -> Finding:
    """An input that only one side received may explain any culprit within that call."""
    name, said = finding.op, None
    for _ in range(limits.NESTING):
        said = ported.found.lone_inputs.get(name, said)
        if not ((record := ported.actual.find(name)) and (name := record.parent or "")):
            break
    return replace(finding, evidence=sentences(finding.evidence, said)) if said else finding


def _quantising_loss(result: Comparison, planned: Planned, ported: Recast) -> Finding:
    """One finding for all the quantised weights, with what they cost the results."""
    results = {(*port, "output") for port in planned.plan.outputs}
    rows = result.tensor_table.values("op", "slot", "direction", "stats")
    error = max((error_of(x[3]) for x in rows if x[:3] in results and x[3]), default=0.0)
    op, cause = ported.quantised[0], "narrow_constants"
    evidence = Message("ports.quantised", count=len(ported.quantised), error=error)
    facts = f"{op}:output:0", cause, Message(f"cause.{cause}"), evidence
    return Finding(op, "Variable", (op,), *facts, Remedy(Message("ports.keep_wide")), None, error)
