"""The scale of each quantised tensor, and its rows as values.

A scale comes from the graph, the quantiser's rules or its record. Failing those it is fitted to a
float reference. Codes against codes need only their zero.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.codes import Coding, Scale, code_range, decoded
from opdiff.core.dtypes import Array
from opdiff.core.files import PathLike
from opdiff.core.graph import Graph, Op, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.core.run import Run
from opdiff.core.view import View
from opdiff.formats.amct import read_record
from opdiff.pairing import quantisation
from opdiff.pairing.plan import Plan, Row
from opdiff.pairing.upstream import loosened

_FITTED = 1 << 16  # elements
_ROUNDS = 3  # each leaves out what a fault has moved far from the last line
_DEQUANTISERS = ("AscendAntiQuant", "DequantizeLinear")
_CODES = Message("pairing.codes")


def with_values(plan: Plan, reference: Run, record_file: PathLike | None) -> Plan:
    """The plan, in which the rows that hold codes show their values."""
    record = read_record(record_file) if record_file else {}
    if not (plan := _with_bare_codes(plan)).quantised:
        return plan
    against_codes = quantisation.holds_codes(reference, plan.graph)
    sources = {port: _source(plan.graph, port) for port in plan.coded}
    stated = _stated(plan.graph, sources, record)
    codings: dict[Port, Coding | None] = {}
    for row in sorted(plan.rows, key=lambda row: (bool(row.skip), row.direction != "output")):
        if row.port in sources and row.actual and (source := sources[row.port]) not in codings:
            op = plan.graph.ops[source.op]
            codings[source] = _coding(row, op, stated.get(source), against_codes)
    rows = [
        _as_values(row, codings[sources[row.port]]) if row.port in sources and row.actual else row
        for row in plan.rows
    ]
    for number, row in enumerate(rows):  # dequantised codes lack what the codes lacked
        if row.port and row.port not in sources and row.reference and not row.skip:
            coding = codings.get(_source(plan.graph, row.port))
            if coding and not coding.against_codes:
                tensor = decoded(row.reference.tensor, coding, True)
                rows[number] = row._replace(reference=row.reference._replace(tensor=tensor))
    against_codes |= any(each and each.against_codes for each in codings.values())
    return replace(plan, rows=rows, against_codes=against_codes)


def _with_bare_codes(plan: Plan) -> Plan:
    """The plan with its codes marked, if most of a run with no graph answers floats with int8."""
    if plan.quantised or not plan.is_bare:
        return plan
    paired = [x for x in plan.rows if x.direction == "output" and not x.skip]
    paired = [x for x in paired if x.op not in plan.constants]
    coded = frozenset(
        x.port
        for x in paired
        if x.port and x.actual and x.actual.tensor.dtype.name in ("int8", "int16")
        if x.reference and x.reference.tensor.dtype.kind == "float"
    )
    quantised = frozenset(port.op for port in coded)
    if len(quantised) < thresholds.WITNESSES or len(coded) <= len(paired) - len(coded):
        return plan
    reached: set[str] = set()
    for op in plan.graph.order:
        follows = reached if plan.edges_guessed else any(x.op in reached for x in op.inputs)
        if follows or op.name in quantised:
            reached.add(op.name)
    return replace(loosened(plan, reached, "int8"), coded=coded, quantised=quantised)


def _source(graph: Graph, port: Port) -> Port:
    """The codes behind any changes of layout, and behind a lone dequantiser."""
    for _ in graph.ops:
        if not (op := graph.ops.get(port.op)) or not op.inputs or op.inputs[0].op not in graph.ops:
            break
        keeps_values = traits(op.type) & Trait.RESHAPES or op.type in _DEQUANTISERS
        if not keeps_values or quantisation.quantises(op) or op.original_names[1:]:
            break
        port = op.inputs[0]
    return port


def _stated(
    graph: Graph, sources: Mapping[Port, Port], record: Mapping[str, Scale]
) -> dict[Port, Scale]:
    found = {}
    for op in graph.order if record else ():
        layer = next(filter(record.__contains__, op.original_names), None)
        if layer and op.inputs and op.inputs[0] in sources:
            found[sources[op.inputs[0]]] = record[layer]
    return found | {
        port: scale
        for port in sources.values()
        if (scale := quantisation.stated_scale(graph.ops[port.op]))
    }


def _coding(row: Row, op: Op, stated: Scale | None, against_codes: bool) -> Coding | None:
    assert row.actual
    dtype, reference = row.actual.tensor.dtype, None if row.skip else row.reference
    against_codes = bool(reference and (against_codes or reference.tensor.dtype.kind == "int"))
    # A product's sums have a scale for each channel, which only the dequantiser knows.
    are_sums = dtype.bits > 16 if dtype.kind == "int" else not quantisation.quantises(op)
    if are_sums:
        return Coding(dtype, "none", True, partial(Scale, 1.0, 0.0)) if against_codes else None
    if reference and against_codes:
        find = partial(_shared_scale, row.actual, reference, stated)
        return Coding(dtype, "stated" if stated else "none", True, find)
    if stated:
        return Coding(dtype, "stated", False, partial(Scale, *stated))
    return reference and Coding(dtype, "fitted", False, partial(_fitted, row.actual, reference))


def _as_values(row: Row, coding: Coding | None) -> Row:
    assert row.actual
    if coding is None:
        is_plain = row.skip in (None, "no_reference", "internal")
        return row._replace(skip="quantised", reason=_CODES, reference=None) if is_plain else row
    actual = row.actual._replace(tensor=decoded(row.actual.tensor, coding))
    if row.skip or not row.reference:
        return row._replace(actual=actual)
    reference = row.reference._replace(tensor=decoded(row.reference.tensor, coding, True))
    return row._replace(actual=actual, reference=reference, precision="int8")


def _samples(*views: View) -> Sequence[Array]:
    """Finite values from all over the tensor, so that no fault can fill the sample."""
    parts: list[list[Array]] = [[] for _ in views]
    stride = int(np.prod(views[0].shape)) // _FITTED | 1
    for box in boxes.slabs(views[0].shape, boxes.BOX_ELEMENTS):
        for found, view in zip(parts, views, strict=True):
            found.append(boxes.read(view, box).ravel()[::stride].astype(np.float64))
    sides = [np.concatenate(found or [np.empty(0)]) for found in parts]
    is_finite = np.isfinite(sides).all(0)
    return [side[is_finite] for side in sides]


def _shared_scale(actual: View, reference: View, stated: Scale | None) -> Scale:
    """The scale of codes on both sides. Zero is the commonest, after ReLU as in a bell curve."""
    ours, theirs = _samples(actual, reference)
    if not ours.size:
        return stated or Scale(1.0, 0.0)
    low, high = code_range(actual.tensor.dtype)
    # Codes that do not fit the device's dtype are unsigned, or have had their offset taken off.
    is_shifted = theirs.min() < low or theirs.max() > high
    shift = float(np.rint(np.median(theirs - ours))) if is_shifted else 0.0
    levels, counts = np.unique(np.rint(theirs), return_counts=True)
    scale = stated or Scale(1.0, float(levels[counts.argmax()]) - shift)
    return scale._replace(shift=shift)


def _hides_relu(steps: Array, below_zero: float, count: int) -> bool:
    """Whether only the reference's positive values have codes, so that the least code is zero.

    Noise then bends the fitted line, and leaves its zero a little high. But many values lie far
    below the least code. After SiLU and the like, none do.
    """
    is_near = below_zero < thresholds.RELU_ZERO * count
    return bool(is_near and np.mean(steps + below_zero < -below_zero) > thresholds.RELU_CUT)


def _fitted(actual: View, reference: View) -> Scale:
    """The line through most of the codes. Those at either end may have been clipped."""
    codes, values = _samples(actual, reference)
    low, high = code_range(actual.tensor.dtype)
    # If the codes do not follow the reference at all: what a calibrator would have chosen.
    least, most = values.min(initial=0), values.max(initial=0)
    step = float(most - least) / (high - low) or 1.0
    found = Scale(step, float(low - np.rint(least / step)))
    inside = (codes > low) & (codes < high)
    for _ in range(_ROUNDS):
        ours, theirs = codes[inside], values[inside]
        if ours.size < 2 or not theirs.std() or (line := np.polyfit(theirs, ours, 1))[0] <= 0:
            break
        off = np.abs(codes - np.polyval(line, values))
        noise, zero = max(float(np.median(off[inside])), 1), np.rint(line[1])
        if np.count_nonzero(values == 0) >= thresholds.TELLING:
            zero = np.rint(np.median(codes[values == 0]))
        elif zero <= low + noise or _hides_relu(values * line[0], zero - low, high - low):
            zero = low
        if (moment := (ours - zero) @ theirs) > 0:
            found = Scale(float(theirs @ theirs / moment), float(zero))
        inside &= off <= thresholds.FIT_OUTLIER * noise
    return found
