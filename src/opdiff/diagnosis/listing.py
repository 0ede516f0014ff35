"""The inquiry's rulings, as the result lists them: by tensor and by operator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from operator import itemgetter, methodcaller

from opdiff.core.codes import as_stored
from opdiff.core.compact import make
from opdiff.core.graph import OUTPUT_TYPE, Op, Port
from opdiff.core.messages import Message, sentences
from opdiff.core.result import (
    Check,
    Coverage,
    OpResult,
    OpState,
    Skip,
    Status,
    TensorResult,
    TensorSource,
)
from opdiff.core.run import Run
from opdiff.core.stats import Stats
from opdiff.core.table import Column, Derived, Table, field_of, sparse
from opdiff.core.view import View
from opdiff.diagnosis.culprits import added_error
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.gaps import damaged_ports
from opdiff.diagnosis.inquiry import Inquiry
from opdiff.diagnosis.ruling import CHOICES, MISPLACED, Ruling
from opdiff.diagnosis.standing import Standing, names_in
from opdiff.diagnosis.tolerance.levels import bounded
from opdiff.diagnosis.tolerance.settings import Tolerance
from opdiff.pairing.plan import Row
from opdiff.replay.own_error import OwnError

_EXPECTED: tuple[Skip, ...] = ("constant", "internal", "not_dumped")
_SEVERITY = {"sound": 0, "unchecked": 1, "wrong": 2}


def tensor_results(inquiry: Inquiry) -> Table[TensorResult]:
    """A result for each row. The table refers to the rows, and to nothing else that is large."""
    flow, count = inquiry.flow, len(inquiry.flow.rows)
    choices = [each.op for each in inquiry.excused if each.cause in CHOICES]
    follows = Message("finding.follows_choice", names=choices)
    statuses: list[tuple[Status, Skip | None, str]] = []
    tolerances: list[Tolerance | None] = [None] * count
    stats: list[Stats | None] = [None] * count
    rules: list[str | None] = [None] * count
    replayed = {}
    for number, (row, reading) in enumerate(zip(flow.rows, flow.by_row, strict=True)):
        if reading:
            tolerances[number], stats[number] = reading.tolerance, _shown(flow, reading)
        statuses.append(_status(inquiry, number, row, reading, follows))
        ruling = inquiry.rulings.get(row.port) if row.direction == "output" else None
        rules[number] = ruling and ruling.rule
        if ruling and ruling.own:
            replayed[number] = _replayed(ruling, ruling.own)
    rows = list(map(_in_files, flow.rows))
    actual, figures = field_of(rows, "actual"), sparse(replayed, count)
    columns: dict[str, Column] = {
        **{name: field_of(rows, name) for name in ("op", "direction", "slot")},
        "status": Derived(itemgetter(0), statuses),
        "reason": Derived(itemgetter(2), statuses),
        "skip": Derived(itemgetter(1), statuses),
        "shape": Derived(lambda view: view and view.recipe.shape, actual),
        "actual": Derived(_source, actual),
        "reference": Derived(_source, field_of(rows, "reference")),
        "reference_name": Derived(lambda x: x and f"{x[0]}:{x[1]}", field_of(rows, "origin")),
        "precision": Derived(lambda x: x and x.precision, tolerances),
        "tolerance": Derived(lambda x: x and x.error, tolerances),
        "stats": stats,
        "own_error": Derived(lambda x: x and x[0], figures),
        "floor": Derived(lambda x: x and x[1], figures),
        "replayed_share": Derived(lambda x: x and x[2], figures),
        "custom": sparse({}, count),
        "rule": rules,
    }
    return Table(TensorResult, columns, {"stats": methodcaller("unpacked")})


def _status(
    inquiry: Inquiry, number: int, row: Row, reading: Reading | None, follows: str
) -> tuple[Status, Skip | None, str]:
    """The one place where a tensor gets its status."""
    if number in inquiry.accused:
        skip = row.skip if row.skip == "shape_mismatch" else None
        return "diverges", skip, (reading and reading.divergence) or inquiry.accused[number]
    if reading and not reading.divergence:
        remark = _remark(inquiry.flow, reading)
        if not (remark or row.reason or row.skip):
            return "agrees", None, ""  # one object for nearly all rows
        return "agrees", row.skip, sentences(row.reason, remark)
    if not reading and row.skip != "shape_mismatch":
        return "not_compared", row.skip, row.reason
    op, ruling = row.port.op if row.port else row.op, inquiry.rulings.get(row.port)
    excuse, is_blamed = ruling and ruling.excuse, inquiry.standings[op] & Standing.AFTER_FAULT
    if excuse and excuse.cause in ("random", *MISPLACED):
        return "not_compared", "internal", excuse.evidence
    if excuse and not is_blamed and ruling and ruling.check == "sound":
        return "agrees", None, excuse.evidence
    is_chosen = inquiry.standings[op] & Standing.AFTER_CHOICE
    if is_chosen and not is_blamed and (reading or (ruling and ruling.own)):
        return "not_compared", "internal", follows
    if reading and reading.divergence:
        return "diverges", None, reading.divergence
    return "not_compared", row.skip, row.reason


def _replayed(ruling: Ruling, own: OwnError) -> tuple[float | None, float | None, float]:
    """Own error, its floor, and the share of the tensor that those figures rest on."""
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


def _in_files(row: Row) -> Row:
    """The row without computed values, which a result must not keep alive."""
    actual, reference = row.actual, row.reference
    if not ((actual and actual.tensor.fetch) or (reference and reference.tensor.fetch)):
        return row
    return row._replace(
        actual=actual and _stored(actual), reference=reference and _stored(reference)
    )


def _stored(view: View) -> View:
    return View(as_stored(view).tensor._replace(fetch=None), view.recipe)


def _source(view: View | None) -> TensorSource | None:
    if view is None:
        return None
    tensor = view.tensor
    return make(TensorSource, (tensor.path, tensor.dtype.name, tensor.layout, tensor.address))


def coverage_of(flow: Flow, tensors: Table[TensorResult]) -> Coverage:
    compared: dict[Port | int, bool] = {}  # by the row that shows each tensor, if one does
    skipped: Counter[Skip] = Counter()
    constants, witness, is_damaged = flow.plan.constants, flow.witness, False
    rows = zip(field_of(flow.rows, "port"), tensors.values("op", "direction", "skip"), strict=True)
    for number, (port, (op, direction, skip)) in enumerate(rows):
        # A device never dumps the operator that hands results to the host.
        if skip and not (skip == "not_dumped" and flow.graph.ops[op].type == OUTPUT_TYPE):
            skipped[skip] += 1
        if skip == "damaged":
            is_damaged = True
            if not direction:
                continue  # a whole file, which is counted by the tensors that it should hold
        if skip not in _EXPECTED and not (port and port.op in constants):
            key = witness.get(port, port) if port else number
            compared[key] = skip is None or compared.get(key, False)
    ports = (row.port for row in flow.rows if row.port) if is_damaged else ()
    uncounted = {port for port in ports if witness.get(port, port) not in compared}
    for port in damaged_ports(flow) if is_damaged else ():
        if port not in uncounted and port.op not in flow.plan.constants:
            compared[witness.get(port, port)] = False
    more = flow.plan.unlisted
    return Coverage(len(compared) + more, sum(compared.values()) + more, dict(skipped))


def op_results(inquiry: Inquiry, tensors: Table[TensorResult], actual: Run) -> Table[OpResult]:
    flow, states = inquiry.flow, _states(inquiry, tensors)
    worst: dict[str, Ruling] = {}
    for ruling in inquiry.rulings.values():
        name = ruling.step.op.name
        if ruling.check == "unchecked" and name in flow.plan.constants:
            continue  # it computes nothing
        known = worst.setdefault(name, ruling)
        if known is not ruling and _SEVERITY[ruling.check] > _SEVERITY[known.check]:
            worst[name] = ruling
    # What lies in a gap was checked together with the operator that ends it.
    for ruling in list(worst.values()):
        if ruling.basis == "span" and ruling.check == "sound":
            worst |= {name: ruling for name in ruling.step.span if name not in worst}
    for each in inquiry.culprits:  # a test may have singled it out, in the gap before a wrong one
        if each.op not in worst and (shown := _ruling_shown_by(inquiry, each.op)):
            worst[each.op] = shown
    for lost in tensors.where("skip", "damaged"):  # a reader's copy is no check of what it wrote
        if lost.direction != "input" and lost.op in worst and worst[lost.op].check == "sound":
            del worst[lost.op]
    order, ops = flow.graph.order, flow.graph.ops
    names = field_of(order, "name")
    found = list(map(worst.get, names))
    has_calls = any(record.parent or record.source for record in actual.ops)
    records = [actual.find(name) for name in names] if has_calls else ()
    columns: dict[str, Column] = {
        **{name: field_of(order, name) for name in ("name", "type", "id")},
        "group": Derived(flow.plan.groups.__getitem__, names),
        "originals": field_of(order, "original_names"),
        "producers": Derived(partial(_producers, ops), order),
        "state": [states.get(name, "not_compared") for name in names],
        "check": list(map(partial(_check, flow), order, found)),
        "basis": [ruling and ruling.basis for ruling in found],
        "parent": sparse({n: x.parent for n, x in enumerate(records) if x}, len(order)),
        "source": sparse({n: x.source for n, x in enumerate(records) if x}, len(order)),
        "rule": [ruling and ruling.rule for ruling in found],
        "excess": [_excess(ruling) for ruling in found],
        "standing": [names_in(ruling.standing) if ruling else () for ruling in found],
        "declined": [ruling and ruling.declined for ruling in found],
    }
    return Table(OpResult, columns)


def _check(flow: Flow, op: Op, ruling: Ruling | None) -> Check | None:
    """The ruling's answer. What computes nothing cannot be unchecked."""
    if ruling and ruling.check != "unchecked":
        return ruling.check
    return "unchecked" if flow.computes(op) else None


def _ruling_shown_by(inquiry: Inquiry, op: str) -> Ruling | None:
    return next((x for x in inquiry.rulings.values() if x.check == "wrong" and op in x.gap), None)


def _excess(ruling: Ruling | None) -> float | None:
    return bounded(ruling.evidence.excess) if ruling and ruling.basis else None


def _producers(ops: Mapping[str, Op], op: Op) -> tuple[str, ...]:
    return tuple({name: None for name, _ in op.inputs if name in ops})


def _states(inquiry: Inquiry, tensors: Table[TensorResult]) -> dict[str, OpState]:
    flow, statuses = inquiry.flow, list(tensors.columns["status"])
    states: dict[str, OpState] = {}
    for (name, _), number in flow.witness.items():
        if statuses[number] == "diverges":
            states[name] = "inherits"
        elif statuses[number] == "agrees":
            states.setdefault(name, "agrees")
    # A consumer's copy may agree, but green would hide that the operator's own file is lacking.
    lacking = set(states)
    lacking.difference_update(op for op, x in tensors.values("op", "skip") if x != "not_dumped")
    lacking = {name for name in lacking if flow.computes(flow.graph.ops[name])}
    lacking |= {x.op for x in tensors.where("skip", "damaged") if x.direction != "input"}
    states |= {name: "not_compared" for name in lacking if states.get(name) == "agrees"}
    states |= {finding.op: "excused" for finding in inquiry.excused}
    states |= {finding.op: "culprit" for finding in inquiry.culprits}
    return states
