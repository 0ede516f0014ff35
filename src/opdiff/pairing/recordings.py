"""Where two recordings of one PyTorch step may differ in form, and still say the same."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from opdiff.core import thresholds
from opdiff.core.calls import unwrapped
from opdiff.core.dtypes import Array
from opdiff.core.graph import Graph, Port
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run, Slots
from opdiff.core.tensor import Tensor
from opdiff.formats import calls

_COLUMNS = 64  # by which a row is recognised
_AT_ONCE = 1 << 22  # distances


def are_recordings(actual: Run, reference: Run) -> bool:
    """msprobe's dumps are PyTorch's too, but their records describe their calls."""
    return all(
        run.framework == calls.FRAMEWORK and run.graph and not any(x.call for x in run.ops)
        for run in (actual, reference)
    )


def made_alike(actual: Run, reference: Run) -> tuple[Run, Run]:
    """Two recordings, less the wrappers and the records that only one of them can have."""
    if _wrapped(actual) != _wrapped(reference):
        actual, reference = _unwrapped(actual), _unwrapped(reference)
    ours, theirs = _ranks(actual), _ranks(reference)
    if ours != theirs and None not in (ours, theirs):
        note = Message("recordings.ranks", ours=ours, theirs=theirs)
        note = note if ours and theirs else Message("recordings.no_totals")
        actual = _without(actual, _after_backward(actual) - _with_nan(actual))
        reference = replace(
            _without(reference, _after_backward(reference)), notes=(*reference.notes, note)
        )
    return actual, reference


def row_order(pairs: Sequence[tuple[Array, Array]]) -> Array | None:
    """The order in which the second arrays have the first ones' rows, unless they are in place.

    A sort that is not stable, as of tokens by their expert, has more than one right result.
    Tokens can be equal, and then only their gradients tell them apart.
    """
    leading = pairs[0][0].shape[:1] if pairs else ()
    features = [
        _features(x, y)
        for x, y in pairs
        if x.shape == y.shape and x.shape[:1] == leading and x.ndim > 1 and x.size
    ]
    if not features:
        return None
    ours, theirs = np.concatenate(features, 2)
    before = np.square(ours - theirs).sum(1)
    order, lengths = np.arange(len(ours)), np.square(theirs).sum(1)
    chunks = np.array_split(ours, len(ours) ** 2 // _AT_ONCE + 1)
    nearest = np.concatenate([(lengths - 2 * chunk @ theirs.T).argmin(1) for chunk in chunks])
    free = np.ones(len(ours), bool)
    # The surest rows choose first. Equal rows, and those that one side lacks, share what is left.
    for row in np.argsort(np.square(ours - theirs[nearest]).sum(1)):
        found = nearest[row]
        if not free[found]:
            found = np.where(free, lengths - 2 * theirs @ ours[row], np.inf).argmin()
        order[row], free[found] = found, False
    after = np.square(ours - theirs[order]).sum(1)
    are_found = after * thresholds.CLEARLY**2 < before
    are_moved = (order != np.arange(len(order))) & (before > 0)
    return order if 2 * are_found.sum() > are_moved.sum() else None


def _features(ours: Array, theirs: Array) -> Array:
    stride = math.prod(ours.shape[1:]) // _COLUMNS + 1
    both = np.array([x.reshape(len(x), -1)[:, ::stride] for x in (ours, theirs)], np.float64)
    both[~np.isfinite(both)] = 0
    return both / (np.linalg.norm(both[1]) or 1)


def with_inner_gradients(run: Run) -> Run:
    """An output that nothing outside reads, such as attention's weights, has its gradient from
    within the call: from all that the call's backward pass had seen by then. So in part has one
    that the call both uses and returns, such as a residual."""
    assert run.graph
    ops = dict(run.graph.ops)
    for name, op in run.graph.ops.items():
        place = calls.place_of(name)
        is_inner = place and place.side == "grad" and (len(op.inputs) == 1 or place.slot)
        if place and is_inner and (backward := ops.get(calls.backward_of(place.call))):
            seen = (x for x in backward.inputs if x.op in ops and ops[x.op].id < op.id)
            ops[name] = op._replace(inputs=tuple(dict.fromkeys((*op.inputs, *seen))))
    return replace(run, graph=replace(run.graph, ops=ops))


def _wrapped(run: Run) -> set[str]:
    return {x.name for x in run.ops if x.type == "Variable" and unwrapped(x.name) != x.name}


def _unwrapped(run: Run) -> Run:
    """A wrapper's call and its module's get one name. The module computes; the wrapper is fed."""
    assert run.graph
    chosen: dict[str, str] = {}
    for name in sorted(run.graph.ops, key=len):
        place = calls.place_of(name)
        if unwrapped(name) not in chosen or (place and place.side in ("forward", "backward")):
            chosen[unwrapped(name)] = name
    ops, records = {}, []
    for old, op in run.graph.ops.items():
        if chosen[name := unwrapped(old)] != old:
            continue
        inputs = tuple(Port(unwrapped(port.op), port.slot) for port in op.inputs)
        ops[name] = op._replace(name=name, inputs=inputs)
        if record := run.find(old):
            parent = record.parent
            while parent and unwrapped(parent) == name:
                parent = outer.parent if (outer := run.find(parent)) else None
            records.append(record._replace(name=name, parent=parent and unwrapped(parent)))
    return replace(run, ops=records, graph=replace(run.graph, ops=ops))


def _ranks(run: Run) -> int | None:
    """How many ranks made the total gradients. 0 if those were not recorded; None in inference."""
    assert run.graph
    kinds = {op.type: op for op in run.graph.ops.values()}
    if calls.TOTAL_GRADIENT in kinds:
        return kinds[calls.TOTAL_GRADIENT].attrs.get("ranks", 1)
    is_early = not any(record.source for record in run.ops)  # from before they were recorded
    return 0 if calls.GRADIENT in kinds and is_early else None


def _after_backward(run: Run) -> set[str]:
    return {record.name for record in run.ops if record.type in calls.AFTER_BACKWARD}


def _with_nan(run: Run) -> set[str]:
    """These need no reference."""
    return {
        record.name
        for record in run.ops
        if record.type in calls.AFTER_BACKWARD
        if any(isinstance(x, Tensor) and np.isnan(x.read()).any() for x in record.outputs.values())
    }


def _without(run: Run, names: Collection[str]) -> Run:
    assert run.graph
    ops = {
        name: op._replace(inputs=tuple(port for port in op.inputs if port.op not in names))
        for name, op in run.graph.ops.items()
        if name not in names
    }
    records = [record for record in run.ops if record.name not in names]
    return replace(run, ops=records, graph=replace(run.graph, ops=ops))


def in_order_of(actual: Run, reference: Run) -> Run:
    """The reference, with each call's rows in the device's order where indices gathered them."""
    assert actual.graph
    orders: dict[str, Array] = {}
    for record in actual.ops:
        place = calls.place_of(record.name)
        # Its caller must put the rows back, and shows if it does not.
        is_within = place and place.side == "input" and record.parent
        if place and is_within and _reads_indices(actual, actual.graph, record.name):
            names = place.call, calls.backward_of(place.call)
            given = ([_first_input(run, name) for run in (actual, reference)] for name in names)
            order = row_order([(x.read(), y.read()) for x, y in given if x and y])
            orders |= {} if order is None else {place.call: order}

    def reordered(record: OpRecord) -> OpRecord:
        place = calls.place_of(record.name)
        if not place or (order := orders.get(place.call)) is None:
            return record
        return record._replace(
            inputs=_taken(record.inputs, order), outputs=_taken(record.outputs, order)
        )

    return replace(reference, ops=list(map(reordered, reference.ops))) if orders else reference


def _first_input(run: Run, name: str) -> Tensor | None:
    found = record.inputs.get(0) if (record := run.find(name)) else None
    return found if isinstance(found, Tensor) and found.dtype.kind == "float" else None


def _reads_indices(run: Run, graph: Graph, name: str) -> bool:
    tensors = (
        x.outputs.get(port.slot) for port in graph.ops[name].inputs if (x := run.find(port.op))
    )
    return any(isinstance(x, Tensor) and x.dtype.kind == "int" for x in tensors)


def _taken(slots: Slots, order: Array) -> Slots:
    return {
        slot: Tensor(x.path, 0, x.dtype, x.shape, fetch=partial(_rows, x, order))
        if isinstance(x, Tensor) and x.shape[:1] == order.shape
        else x
        for slot, x in slots.items()
    }


def _rows(tensor: Tensor, order: Array) -> bytes:
    return tensor.dtype.encode(tensor.read()[order]).tobytes()
