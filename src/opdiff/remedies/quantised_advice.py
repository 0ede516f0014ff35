"""What only a quantised run can add to its findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opdiff.core import thresholds
from opdiff.core.codes import coding_of
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait, traits
from opdiff.core.result import Finding, Remedy
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.inserted import past_inserted
from opdiff.diagnosis.outputs.losses import CAUSES
from opdiff.formats import amct
from opdiff.pairing.quantisation import is_added


def amended(culprits: Sequence[Finding], flow: Flow) -> list[Finding]:
    """With the layers to skip, a Concat's shared scale, and the doubt that fitted scales leave."""
    lossy = [each for each in culprits if each.cause in CAUSES]
    skipped = dict.fromkeys(name for each in lossy for name in _layers(flow, each.op))
    done = []
    for finding in culprits:
        if finding.cause in CAUSES:
            evidence = sentences(finding.evidence, _shared_scale(flow, finding.op))
            finding = replace(finding, evidence=evidence)
            if skipped:
                advice = sentences(
                    finding.remedy.advice, Message("quantisation.skip", file=amct.CONFIG)
                )
                remedy = Remedy(advice, None, amct.CONFIG, amct.encode_config(skipped))
                finding = replace(finding, remedy=remedy)
        elif fitted := _fitted_before(flow, finding.op):
            evidence = sentences(finding.evidence, Message("quantisation.or_fitted", names=fitted))
            finding = replace(finding, evidence=evidence, span=(*fitted, *finding.span))
        done.append(finding)
    return done


def _layers(flow: Flow, name: str) -> list[str]:
    """The layers whose weights it holds, or whose input it quantises."""
    graph = flow.graph

    def code_readers(each: str) -> list[str]:
        codes = flow.plan.coded.intersection(flow.ports.get(each, ()))
        return [x for x in graph.consumers[each] if not codes.isdisjoint(graph.ops[x].inputs)]

    names = past_inserted(graph, name, code_readers) if name in flow.plan.quantised else []
    products = (op for op in map(graph.ops.__getitem__, names) if traits(op.type) & Trait.MATRIX)
    own = (next((x for x in op.original_names if not is_added(x)), "") for op in products)
    return list(filter(None, own))


def _shared_scale(flow: Flow, name: str) -> str:
    """Of a Concat at or just before the operator, whose inputs have unlike ranges."""
    ops = [flow.graph.ops[name]]
    for op in ops:
        if traits(op.type) & Trait.JOINS:
            sides = (x.stats.reference for x in flow.upstream(op).readings)
            peaks = sorted(side.peak for side in sides) or [0.0]
            if 0 < thresholds.CLEARLY * peaks[0] < peaks[-1]:
                return Message("quantisation.concat", op=op.name, small=peaks[0], large=peaks[-1])
        elif op.name == name or op.originals == () or is_added(op.type):
            ops += [
                flow.graph.ops[x.op]
                for x in op.inputs[:1]
                if x.op in flow.graph.ops and flow.graph.ops[x.op] not in ops
            ]
    return ""


def _fitted_before(flow: Flow, name: str) -> list[str]:
    """A fitted scale takes up a wrong gain, which then shows in the next float tensor."""
    ports = flow.ports.get(name, ())
    if any(coding_of(flow.rows[flow.witness[port]].actual) for port in ports):
        return []
    found = [name]
    for each in found:
        for reading in flow.upstream(flow.graph.ops[each]).readings:
            coding = coding_of(reading.row.actual)
            if coding and coding.provenance == "fitted" and reading.op not in found:
                found += [reading.op] * (len(flow.ports[reading.op]) == 1)
    return found[:0:-1]
