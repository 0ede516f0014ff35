"""For msprobe's dumps: where in the model a culprit is, and what to dump next."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from opdiff.core.calls import BETWEEN_CALLS, EARLIER
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Finding, Remedy, ToCheck
from opdiff.core.run import OpRecord, Run
from opdiff.diagnosis.flow import Flow

FILE = "msprobe_config.json"
_CULPRITS = 3
_PLACE = re.compile(r"step(\d{1,9})(?:[/\\]rank(\d{1,9}))?")


def with_next_dump(findings: Sequence[Finding], flow: Flow, runs: tuple[Run, Run]) -> list[Finding]:
    actual = runs[0]
    if not (findings and actual.ops and actual.ops[0].call):
        return list(findings)
    found = [_placed(finding, flow, actual) for finding in findings]
    if remedy := _next_dump([x.op for x in found[:_CULPRITS]], found[0].remedy, flow, runs):
        found[0] = replace(found[0], remedy=remedy)
    return found


def with_suspects_dump(
    groups: tuple[ToCheck, ...], suspects: Sequence[str], flow: Flow, runs: tuple[Run, Run]
) -> tuple[ToCheck, ...]:
    """For statistics that blame nobody: the suspects' group first, with what dumps them."""
    own = next((x for x in groups if not set(suspects).isdisjoint(x.ops)), ToCheck(Remedy(""), ()))
    if not (remedy := _next_dump(suspects, own.remedy, flow, runs)):
        return groups
    return replace(own, remedy=remedy), *(x for x in groups if x is not own)


def _next_dump(
    names: Sequence[str], earlier: Remedy, flow: Flow, runs: tuple[Run, Run]
) -> Remedy | None:
    """The remedy with msprobe's configuration, if only statistics of these calls were dumped."""
    actual, reference = runs
    if not any(x.stats.summarised for x in flow.readings.values()):
        return None
    suspects = [x for name in names for x in _suspects(name, flow, actual)]
    twins = (reference.find(flow.graph.ops[x.name].original_names[0]) for x in suspects)
    calls = [x for x in (*suspects, *twins) if x and x.call and x.name.partition(".")[0] != "model"]
    if not calls:
        return None
    advice = sentences(earlier.advice, Message("summaries.next", file=FILE))
    return Remedy(advice, None, FILE, _config(calls, actual.path))


def _placed(finding: Finding, flow: Flow, actual: Run) -> Finding:
    reader = flow.graph.ops[finding.op].attrs.get("reader")
    if finding.op_type != BETWEEN_CALLS or not reader:
        return finding
    record = actual.find(finding.op)
    parent = (record and record.parent) or Message("calls.the_model")
    where = Message("calls.between", parent=parent, reader=reader)
    return replace(finding, evidence=sentences(finding.evidence, where))


def _suspects(name: str, flow: Flow, actual: Run) -> list[OpRecord]:
    """The call, or the one that reads what the code computed, and those that ended just before."""
    ops = flow.graph.order
    earlier = (ops[n] for n in range(flow.position[name] - 1, -1, -1))
    calls = (actual.find(op.name) for op in earlier if "reader" not in op.attrs)
    own = actual.find(flow.graph.ops[name].attrs.get("reader", name))
    return [*islice(filter(None, calls), EARLIER), *filter(None, [own])]


def _config(calls: Sequence[OpRecord], path: str) -> str:
    """One file serves both sides, so it has the names of both."""
    names = [name for x in calls if x.call for name in x.call.members or (x.name,)]
    levels = {"L1" if x.call.module is None else "L0" for x in calls if x.call}
    step, rank = (_PLACE.findall(path) or [("", "")])[-1]
    config = {
        "task": "tensor",
        "dump_path": "./dump_tensors",
        "level": "mix" if len(levels) > 1 else min(levels),
        "step": [int(step)] if step else [],
        "rank": [int(rank)] if rank else [],
        "tensor": {"scope": [], "list": sorted(set(names)), "data_mode": ["all"]},
    }
    return json.dumps(config, indent=2) + "\n"
