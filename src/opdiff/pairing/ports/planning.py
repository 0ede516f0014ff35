"""The plan for two recordings: name for name, or by values if they come from different code."""

from __future__ import annotations

from dataclasses import replace

from opdiff.core.calls import is_on_rank
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.run import Run
from opdiff.pairing.pair import pair
from opdiff.pairing.plan import Difference, Row
from opdiff.pairing.planning import Planned, narrowed, plan_comparison
from opdiff.pairing.ports.counterparts import are_ports
from opdiff.pairing.ports.loss_scale import without_loss_scale
from opdiff.pairing.ports.recast import module_calls, recast
from opdiff.pairing.recordings import in_order_of, made_alike, with_inner_gradients
from opdiff.pairing.upstream import loosened


def plan_recordings(actual: Run, reference: Run, options: Options) -> Planned:
    actual, reference = without_loss_scale(*made_alike(actual, reference))
    is_joined = any(is_on_rank(x.name) for run in (actual, reference) for x in run.ops[:1])
    if is_joined or (not options.rename and are_ports(*map(module_calls, (actual, reference)))):
        return _plan_ports(actual, reference, options)
    return plan_comparison(with_inner_gradients(actual), in_order_of(actual, reference), options)


def _plan_ports(actual: Run, reference: Run, options: Options) -> Planned:
    ported = recast(actual, reference)
    ours = with_inner_gradients(ported.actual)
    theirs = in_order_of(ours, ported.reference)
    plan = pair(ours, theirs)
    rows = list(map(_cleared_later, plan.rows))
    shown = {row.op: number for number, row in enumerate(rows) if row.direction == "output"}
    compared = {row.port for row in rows if not row.skip}
    plan = replace(
        plan,
        rows=rows,
        outputs=[port for port in plan.outputs if port in compared],
        notes=(*ported.found.notes, *plan.notes),
        differences=tuple(Difference(shown[op], *fault) for op, fault in ported.faults.items()),
        is_ported=True,
        doubts=tuple(ported.found.doubts),
    )
    reached = set(ported.quantised)
    for op in plan.graph.order if reached else ():
        if any(port.op in reached for port in op.inputs):
            reached.add(op.name)
    plan = loosened(plan, reached, "int8") if reached else plan
    return Planned(ours, theirs, narrowed(plan, options), ported)


def _cleared_later(row: Row) -> Row:
    """A tensor with no counterpart lowers no coverage: the next one that has one vouches for it."""
    if row.skip != "no_reference":
        return row
    return row._replace(skip="internal", reason=Message("ports.no_counterpart"))
