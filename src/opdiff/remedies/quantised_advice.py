"""What only a quantised run can add to its findings."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.codes import coding_of
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait, traits
from opdiff.core.quality import LayerLoss
from opdiff.core.result import Finding, Remedy
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.inserted import past_inserted
from opdiff.diagnosis.outputs.kinds import checked_kinds
from opdiff.diagnosis.outputs.losses import CAUSES
from opdiff.formats import amct
from opdiff.pairing.quantisation import is_added
from opdiff.remedies.mending import Mending, SkipTrial


class Skipping(NamedTuple):
    """The layers to leave unquantised."""

    layers: Sequence[str]
    remedy: Remedy


def skipping(
    culprits: Sequence[Finding],
    losses: Sequence[LayerLoss],
    mending: Mending,
    kinds: Mapping[str, str] | None,
) -> Skipping | None:
    """The list that emulation confirms; or else, untested, the layers of the culprits."""
    flow, test = mending.flow, mending.build.skip
    blamed = [name for x in culprits if x.cause in CAUSES for name in _layers(flow, x.op)]
    if not blamed:
        return None
    floats: Sequence[str] = ()
    trial = SkipTrial(_costs(flow, losses), _ranges(flow), checked_kinds(kinds, None))
    if test and (found := test(trial)):
        layers, floats, before, after = found
        proof = Message("quantisation.skip_confirmed", layers=layers, before=before, after=after)
    else:
        layers = tuple(dict.fromkeys(blamed))
        proof = Message("remedy.not_reproduced") if test else Message("remedy.unconfirmed")
    advice = sentences(Message("quantisation.skip", file=amct.CONFIG), proof)
    # A new list takes the place of the user's, so it must hold those layers too.
    return Skipping(
        layers, Remedy(advice, None, amct.CONFIG, amct.encode_config((*layers, *floats)))
    )


def not_skipped(excused: Sequence[Finding], flow: Flow, skip: Skipping | None) -> list[Finding]:
    """There is something to do about a layer that is to be skipped, so it has no excuse."""
    layers = set(skip.layers if skip else ())
    return [each for each in excused if not layers or layers.isdisjoint(_layers(flow, each.op))]


def amended(culprits: Sequence[Finding], flow: Flow, skip: Skipping | None) -> list[Finding]:
    """With the layers to skip, a Concat's shared scale, and the doubt that fitted scales leave."""
    done = []
    for finding in culprits:
        if finding.cause in CAUSES:
            evidence = sentences(finding.evidence, _shared_scale(flow, finding.op))
            finding = replace(finding, evidence=evidence)
            if skip:
                advice = sentences(finding.remedy.advice, skip.remedy.advice)
                finding = replace(finding, remedy=replace(skip.remedy, advice=advice))
        elif fitted := _fitted_before(flow, finding.op):
            evidence = sentences(finding.evidence, Message("quantisation.or_fitted", names=fitted))
            finding = replace(finding, evidence=evidence, span=(*fitted, *finding.span))
        done.append(finding)
    return done


def _costs(flow: Flow, losses: Sequence[LayerLoss]) -> dict[str, float]:
    """Of each quantised layer: the losses of its input, its weights and its result together."""
    costs = {layer: 0.0 for name in sorted(flow.plan.quantised) for layer in _layers(flow, name)}
    for loss in losses:
        for layer in _layers(flow, loss.op):
            costs[layer] = math.hypot(costs[layer], loss.cost)
    return costs


def _ranges(flow: Flow) -> dict[str, tuple[float, float]]:
    """The least and the greatest value that the codes of each layer's input can hold."""
    ranges: dict[str, tuple[float, float]] = {}
    for op in map(flow.graph.ops.__getitem__, flow.plan.quantised):
        if traits(op.type) & Trait.MATRIX and op.inputs and op.inputs[0] in flow.witness:
            coding = coding_of(flow.rows[flow.witness[op.inputs[0]]].actual)
            ranges |= {layer: coding.ends for layer in _layers(flow, op.name)[:1] if coding}
    return ranges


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
