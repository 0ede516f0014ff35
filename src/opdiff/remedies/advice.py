"""What each cause is called, and what to do about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from opdiff.core.graph import Graph
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Finding, Remedy
from opdiff.diagnosis.culprits import PRECISION_CAUSES
from opdiff.formats import acl_config, amct, keep_dtype
from opdiff.remedies import next_dump, to_check, toolchains
from opdiff.remedies.mending import Mending, nodes_of

Cure = Literal["precision", "arithmetic", "kernel", "fusion", "dump", "memory", "advice"]
_ROWS: dict[Cure, str] = {
    "advice": """input input_dtype inputs_swapped channel_order normalisation layout row_stride
        clipping quantisation_step resize_mode epsilon gelu_form unchecked amplified tie zero_sum
        random wrong_reference saved_elsewhere unusual statistics argument no_gradient
        weight_scale no_reduction
        narrow_constants two_readings setting update lost_update compiled nondeterministic drift""",
    "kernel": """scale offset variant nan leak dirty_padding not_written tail range channel spikes
        invalid_result shape unknown""",
    "arithmetic": "accumulator biased_rounding",
    "precision": " ".join(PRECISION_CAUSES),
    "memory": "overwritten",
}
# Each cause has its title in catalogue/cause.json, and its advice in catalogue/advice.json.
CAUSES: dict[str, Cure] = {cause: fix for fix, causes in _ROWS.items() for cause in causes.split()}
_WITHOUT_ADVICE = ("invalid_result",)
# The advice that takes a cause's place where float32 is in use, and where nothing is quantised.
_IN_FLOAT32 = {
    **dict.fromkeys(("cancellation", "level_scores"), "ill_conditioned"),
    **dict.fromkeys(("overflow", "underflow"), "out_of_range"),
    "hidden_overflow": "narrow_inside",
    "constant": "wide_constant",
}
_WITHOUT_CODES = {"clipping": "float_clipping", "quantisation_step": "float_step"}

_DUMP = "acl.json"
FILES = (
    keep_dtype.NAME,
    toolchains.MIXLIST,
    toolchains.FUSION,
    toolchains.OP_PRECISION,
    _DUMP,
    amct.CONFIG,
    next_dump.FILE,
    to_check.DUMP_FILE,
)
_WITH_CONTENT = 20  # of the findings that share a file; more would make a report quadratic


def with_remedies(
    findings: Sequence[Finding], graph: Graph, mending: Mending | None = None
) -> list[Finding]:
    """Findings that share a kind of remedy share its file, which covers them all."""
    fixes = [_fix(finding, graph, mending) for finding in findings]
    shared = {
        fix: _remedy(
            fix, [x for x, y in zip(findings, fixes, strict=True) if y == fix], graph, mending
        )
        for fix in set(fixes)
    }
    done, uses = [], Counter[Cure]()
    for finding, fix in zip(findings, fixes, strict=True):
        remedy = shared[fix]
        uses[fix] += 1
        own = advice_for(finding, mending)
        content = remedy.content if uses[fix] <= _WITH_CONTENT else None
        remedy = replace(remedy, advice=sentences(own, remedy.advice), content=content)
        done.append(replace(finding, remedy=remedy))
    return done


def advice_for(finding: Finding, mending: Mending | None) -> str:
    """The advice for its cause, unless that asks for what this run has, or cannot have."""
    cause = finding.cause
    if cause in _IN_FLOAT32 and mending and mending.is_wide(finding):
        cause = _IN_FLOAT32[cause]
    elif cause in _WITHOUT_CODES and mending and not mending.is_quantised:
        cause = _WITHOUT_CODES[cause]
    elif cause == "input" and mending and mending.has_statistics:  # which hold no inputs to capture
        cause = "input_of_statistics"
    return "" if cause in _WITHOUT_ADVICE else Message(f"advice.{cause}")


def _fix(finding: Finding, graph: Graph, mending: Mending | None) -> Cure:
    fix = CAUSES[finding.cause]
    if fix == "precision":
        return fix if mending and mending.can_help(finding) else "advice"
    if not graph.name:  # nothing says that it was compiled
        return "advice" if fix != "memory" else fix
    if fix != "kernel":
        return fix
    return (
        "dump" if finding.span else "fusion" if toolchains.is_fused(graph.ops[finding.op]) else fix
    )


def _remedy(
    fix: Cure, findings: Sequence[Finding], graph: Graph, mending: Mending | None
) -> Remedy:
    toolchain = (mending and mending.build.toolchain) or toolchains.toolchain_of(graph)
    ops = [graph.ops[finding.op] for finding in findings]
    # A reproducer needs the values.
    report = Message(
        "summaries.no_values" if mending and mending.has_statistics else "remedy.report"
    )
    if fix == "precision" and mending:
        return _precision(toolchain, findings, mending)
    if fix == "arithmetic":
        return toolchains.high_precision(toolchain, ops)
    if fix == "memory":
        return toolchains.no_reuse(toolchain)
    if fix == "dump":
        return _dump(toolchain, findings, graph)
    if fix == "fusion":
        remedy = toolchains.no_fusion(toolchain, ops)
        return replace(remedy, advice=sentences(remedy.advice, report))
    return Remedy(report if fix == "kernel" else "")


def _precision(toolchain: str, findings: Sequence[Finding], mending: Mending) -> Remedy:
    graph, needed = mending.flow.graph, mending.confirmed
    if needed:
        proof = Message("remedy.confirmed", count=len(needed), nodes=needed)
    else:
        needed = nodes_of(mending.suggested(findings))
        is_tried = mending.build.confirm is not None
        proof = Message("remedy.not_reproduced") if is_tried else Message("remedy.unconfirmed")
    if not (graph.name and needed):
        return Remedy(proof if mending.confirmed else "")
    nodes = list(dict.fromkeys((*needed, *nodes_of(mending.wide))))
    listed = set(needed)
    ops = (op for op in graph.order if not listed.isdisjoint(op.original_names))
    remedy = toolchains.keep_wide(toolchain, nodes, ops)
    return replace(remedy, advice=sentences(remedy.advice, proof))


def _dump(toolchain: str, findings: Sequence[Finding], graph: Graph) -> Remedy:
    if toolchain != "atc":
        return Remedy(Message("remedy.dump_plain"))
    names = [name for finding in findings for name in (*finding.span, finding.op)]
    content = acl_config.acl_json(graph.name, acl_config.layers_for(graph, names), "./dump")
    return Remedy(Message("remedy.dump"), None, _DUMP, content)
