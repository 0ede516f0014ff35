"""What each cause is called, and what to do about it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from opdiff.core.graph import Graph
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait, traits
from opdiff.core.result import Finding, Remedy
from opdiff.formats import acl_config, keep_dtype

Fix = Literal["precision", "producers", "kernel", "dump", "memory", "advice"]
# Each cause has its title in catalogue/cause.json, and its advice in catalogue/advice.json.
CAUSES: dict[str, Fix] = {
    **dict.fromkeys(
        (
            "input",
            "input_dtype",
            "channel_order",
            "normalisation",
            "layout",
            "row_stride",
            "clipping",
            "quantisation_step",
            "resize_mode",
            "epsilon",
            "gelu_form",
            "unchecked",
            "inputs_swapped",
            "variant",
            "accumulator",
            "biased_rounding",
            "amplified",
            "tie",
            "zero_sum",
            "random",
            "wrong_reference",
        ),
        "advice",
    ),
    **dict.fromkeys(
        (
            "scale",
            "offset",
            "dirty_padding",
            "tail",
            "range",
            "channel",
            "spikes",
            "invalid_result",
            "unknown",
            "nan",
            "leak",
            "not_written",
        ),
        "kernel",
    ),
    **dict.fromkeys(("overflow", "hidden_overflow", "constant"), "precision"),
    **dict.fromkeys(("underflow", "cancellation"), "producers"),
    **dict.fromkeys(("overwritten",), "memory"),
}
_WITHOUT_ADVICE = ("invalid_result", "unknown")

FILES = ("mixlist.json", keep_dtype.NAME, "acl.json", "fusion_switch.cfg")
_MIXLIST, _KEEP_DTYPE, _DUMP, _FUSION = FILES
_FUSION_OFF = {"Switch": {"GraphFusion": {"ALL": "off"}, "UBFusion": {"ALL": "off"}}}


def with_remedies(findings: Sequence[Finding], graph: Graph) -> list[Finding]:
    """Findings that share a kind of remedy share its file, which covers them all."""
    fixes = [_fix(finding, graph) for finding in findings]

    def sharing(*kinds: Fix) -> list[Finding]:
        return [finding for finding, fix in zip(findings, fixes, strict=True) if fix in kinds]

    precision = _precision(sharing("precision", "producers"), graph)
    dump = _dump(sharing("dump"), graph)
    done = []
    for finding, fix in zip(findings, fixes, strict=True):
        remedy = {
            "precision": precision,
            "producers": precision,
            "dump": dump,
            "kernel": _kernel(finding),
            "memory": Remedy("", "--disable_reuse_memory=1"),
        }.get(fix, Remedy(""))
        own = "" if finding.cause in _WITHOUT_ADVICE else Message(f"advice.{finding.cause}")
        advice = sentences(own, remedy.advice)
        done.append(replace(finding, remedy=replace(remedy, advice=advice)))
    return done


def _fix(finding: Finding, graph: Graph) -> Fix:
    fix = CAUSES[finding.cause]
    if not graph.name:  # nothing says that ATC compiled it
        return "advice" if fix != "memory" else fix
    return "dump" if finding.span and fix == "kernel" else fix


def _precision(findings: Sequence[Finding], graph: Graph) -> Remedy:
    ops = [graph.ops[name] for finding in findings for name in _to_keep(finding, graph)]
    # Training is compiled in mixed mode, from a graph with no model file to name nodes in.
    if ops and any(traits(op.type) & Trait.UPDATES for op in graph.ops.values()):
        listing = {"black-list": {"to-add": sorted({op.type for op in ops})}}
        return Remedy("", f"--modify_mixlist={_MIXLIST}", _MIXLIST, _json(listing))
    names = dict.fromkeys(name for op in ops for name in op.original_names)
    content = keep_dtype.encode(names)
    return Remedy("", f"--keep_dtype={_KEEP_DTYPE}", _KEEP_DTYPE, content) if names else Remedy("")


def _to_keep(finding: Finding, graph: Graph) -> list[str]:
    """A narrow tensor is only avoided if its producer and its consumers are both wide."""
    names = [*finding.span, finding.op]
    if finding.cause in ("overflow", "underflow"):
        names += _computing(graph, finding.op, graph.consumers.__getitem__)
    if CAUSES[finding.cause] == "producers" or graph.ops[finding.op].originals == ():
        names += _computing(graph, finding.op, lambda x: [port.op for port in graph.ops[x].inputs])
    return [name for name in names if acl_config.runs_on_device(graph.ops[name])]


def _computing(graph: Graph, name: str, neighbours: Callable[[str], list[str]]) -> list[str]:
    """The next operators in one direction, past those that the compiler inserted."""
    found = [name]
    for each in found:
        if each == name or graph.ops[each].originals == ():
            found += [x for x in neighbours(each) if x in graph.ops and x not in found]
    return found


def _dump(findings: Sequence[Finding], graph: Graph) -> Remedy:
    names = [name for finding in findings for name in (*finding.span, finding.op)]
    if not names:
        return Remedy("")
    content = acl_config.acl_json(graph.name, acl_config.layers_for(graph, names), "./dump")
    return Remedy(Message("remedy.dump"), None, _DUMP, content)


def _kernel(finding: Finding) -> Remedy:
    if len(finding.originals) < 2:
        return Remedy(Message("remedy.report"))
    advice = sentences(Message("remedy.no_fusion"), Message("remedy.report"))
    return Remedy(advice, f"--fusion_switch_file={_FUSION}", _FUSION, _json(_FUSION_OFF))


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"
