"""The inquiry's rulings, as the result lists them: by tensor and by operator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from opdiff.core.codes import as_stored
from opdiff.core.graph import OUTPUT_TYPE, Port
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Coverage, OpResult, OpState, Skip, Source, Status, TensorResult
from opdiff.core.run import Run
from opdiff.core.stats import Stats
from opdiff.core.view import View
from opdiff.diagnosis.attribution import CHOICES, Ruling
from opdiff.diagnosis.findings import added_error
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.gaps import damaged_ports
from opdiff.diagnosis.inquiry import Inquiry
from opdiff.diagnosis.levels import bounded

_EXPECTED: tuple[Skip, ...] = ("constant", "internal", "not_dumped")
_NEAR = 1024  # rows
_SEVERITY = {"sound": 0, "unchecked": 1, "wrong": 2}


def tensor_results(inquiry: Inquiry) -> tuple[TensorResult, ...]:
    flow, results = inquiry.flow, []
    choices = [each.op for each in inquiry.excused if each.cause in CHOICES]
    follows = Message("finding.follows_choice", names=choices)
    # A producer's row and its consumers' lie near each other, and share these.
    source, spelled = lru_cache(_NEAR)(Source), lru_cache(_NEAR)(str)
    for number, row in enumerate(flow.rows):
        reading = flow.readings.get(number)
        status, skip, reason = _status(inquiry, number, follows)
        ruling = inquiry.rulings.get(row.port) if row.direction == "output" else None
        results.append(
            TensorResult(
                row.op,
                row.direction,
                row.slot,
                status,
                reason,
                skip,
                row.actual.recipe.shape if row.actual else None,
                row.actual and source(*_place(row.actual)),
                row.reference and source(*_place(row.reference)),
                spelled(row.origin) if row.origin else None,
                reading.tolerance.precision if reading else None,
                reading.tolerance.error if reading else None,
                _shown(flow, reading) if reading else None,
                *_replayed(ruling),
            )
        )
    return tuple(results)


def _status(inquiry: Inquiry, number: int, follows: str) -> tuple[Status, Skip | None, str]:
    """The one place where a tensor gets its status."""
    flow = inquiry.flow
    row, reading = flow.rows[number], flow.readings.get(number)
    if number in inquiry.accused:
        return "diverges", None, (reading and reading.divergence) or inquiry.accused[number]
    if reading and not reading.divergence:
        remark = _remark(flow, reading)
        return "agrees", row.skip, sentences(row.reason, remark) if remark else row.reason
    if not reading and row.skip != "shape_mismatch":
        return "not_compared", row.skip, row.reason
    op, ruling = row.port.op if row.port else row.op, inquiry.rulings.get(row.port)
    excuse, is_blamed = ruling and ruling.excuse, op in inquiry.after_culprit
    if excuse and excuse.cause in ("random", "wrong_reference"):
        return "not_compared", "internal", excuse.evidence
    if excuse and not is_blamed and ruling and ruling.check == "sound":
        return "agrees", None, excuse.evidence
    if op in inquiry.after_choice and not is_blamed and (reading or (ruling and ruling.own)):
        return "not_compared", "internal", follows
    if reading and reading.divergence:
        return "diverges", None, reading.divergence
    return "not_compared", row.skip, row.reason


def _replayed(ruling: Ruling | None) -> tuple[float | None, float | None, float | None]:
    """Own error, its floor, and the share of the tensor that those figures rest on."""
    if not (ruling and (own := ruling.own)):
        return None, None, None
    error = added_error(ruling) if own.weight.is_wrong else own.error
    return bounded(error), bounded(own.floor), own.share if error == own.error else 1.0


def _shown(flow: Flow, reading: Reading) -> Stats:
    """The whole tensor's statistics, with the unmasked ones unless the mask is the worse."""
    if (rest := reading.stats.unmasked) and (rest.relative_error or 0) < reading.levels.error:
        return replace(reading.stats, unmasked=None)
    return flow.outcomes[reading.number].stats or reading.stats


def _remark(flow: Flow, reading: Reading) -> str:
    stats = flow.outcomes[reading.number].stats
    assert stats
    if stats is not reading.stats:
        return Message("finding.mask_left_out")
    if stats.finite < stats.count:
        return Message("finding.same_nonfinite", count=stats.count - stats.finite)
    return ""


def _place(view: View) -> tuple[str, str, str, int]:
    tensor = (as_stored(view) if view.tensor.fetch else view).tensor
    return tensor.path, tensor.dtype.name, tensor.layout, tensor.address


def coverage_of(flow: Flow, tensors: Sequence[TensorResult]) -> Coverage:
    compared: dict[Port | int, bool] = {}
    is_damaged = False
    for number, (row, tensor) in enumerate(zip(flow.rows, tensors, strict=True)):
        is_damaged |= tensor.skip == "damaged"
        if tensor.skip == "damaged" and not row.direction:
            continue  # a whole file, which is counted by the tensors that it should hold
        if tensor.skip not in _EXPECTED and not (row.port and row.port.op in flow.plan.constants):
            key = row.port or number
            compared[key] = compared.get(key, False) or tensor.skip is None
    uncounted = {row.port for row in flow.rows} - compared.keys() if is_damaged else set()
    for port in damaged_ports(flow) if is_damaged else ():
        if port not in uncounted and port.op not in flow.plan.constants:
            compared[port] = False
    # A device never dumps the operator that hands results to the host.
    hosts = {op.name for op in flow.graph.ops.values() if op.type == OUTPUT_TYPE}
    left_out = (x for x in tensors if x.skip and not (x.skip == "not_dumped" and x.op in hosts))
    skipped = Counter(tensor.skip for tensor in left_out if tensor.skip)
    more = flow.plan.unlisted
    return Coverage(len(compared) + more, sum(compared.values()) + more, dict(skipped))


def op_results(
    inquiry: Inquiry, tensors: Sequence[TensorResult], actual: Run
) -> tuple[OpResult, ...]:
    flow, states = inquiry.flow, _states(inquiry, tensors)
    worst: dict[str, Ruling] = {}
    for ruling in inquiry.rulings.values():
        if ruling.check == "unchecked" and ruling.step.op.name in flow.plan.constants:
            continue  # it computes nothing
        known = worst.setdefault(ruling.step.op.name, ruling)
        if _SEVERITY[ruling.check] > _SEVERITY[known.check]:
            worst[ruling.step.op.name] = ruling
    # What lies in a gap was checked together with the operator that ends it.
    for ruling in list(worst.values()):
        if ruling.basis == "span" and ruling.check == "sound":
            worst |= {name: ruling for name in ruling.step.span if name not in worst}
    ops, groups = flow.graph.ops, flow.plan.groups
    return tuple(
        OpResult(
            op.name,
            op.type,
            op.id,
            groups[op.name],
            op.original_names,
            tuple(dict.fromkeys([port.op for port in op.inputs if port.op in ops])),
            states.get(op.name, "not_compared"),
            found.check if found else "unchecked" if flow.computes(op) else None,
            found.basis if found else None,
            record.parent if record else None,
            record.source if record else None,
        )
        for op in flow.graph.order
        for found, record in [(worst.get(op.name), actual.find(op.name))]
    )


def _states(inquiry: Inquiry, tensors: Sequence[TensorResult]) -> dict[str, OpState]:
    states: dict[str, OpState] = {}
    for port, number in inquiry.flow.witness.items():
        status = tensors[number].status
        if status != "not_compared" and states.get(port.op) != "inherits":
            states[port.op] = "agrees" if status == "agrees" else "inherits"
    # A consumer's copy may agree, but green would hide that the operator's own file is lacking.
    flow, dumped = inquiry.flow, {x.op for x in tensors if x.skip != "not_dumped"}
    lacking = {x.op for x in tensors if x.skip == "damaged" and x.direction != "input"}
    lacking |= {x for x in states.keys() - dumped if flow.computes(flow.graph.ops[x])}
    states |= {name: "not_compared" for name in lacking if states.get(name) == "agrees"}
    states |= {finding.op: "excused" for finding in inquiry.excused}
    return states | {finding.op: "culprit" for finding in inquiry.culprits}
