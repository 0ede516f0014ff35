"""The plan for two runs of which one, or both, is msprobe's."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from opdiff.core import thresholds
from opdiff.core.calls import mirrored
from opdiff.core.graph import Graph, Port
from opdiff.core.messages import Message, sentences
from opdiff.core.options import Options
from opdiff.core.run import OpRecord, Run
from opdiff.pairing.calls import arguments
from opdiff.pairing.calls.alignment import Alignment, align
from opdiff.pairing.calls.dataflow import Dataflow
from opdiff.pairing.calls.mapping import as_told
from opdiff.pairing.calls.records import call_of, calls_in, tensors
from opdiff.pairing.calls.tied import without_repeats
from opdiff.pairing.calls.zero_sums import zero_sums
from opdiff.pairing.plan import Difference, Plan
from opdiff.pairing.planning import Planned, narrowed

# From the calls, those that must stay, and whether the run is alone: those that are plainly sound.
Screen = Callable[[Alignment, Collection[str], bool], set[str]]
# From both sides' calls and their alignment by names: a better one, where there are values.
Realign = Callable[[Sequence[OpRecord], Sequence[OpRecord], Alignment], Alignment]

LISTED = 10_000  # calls up to which every one is in the reports
_ASKED = 1000  # calls that say which dtype is the usual one


def plan_calls(
    actual: Run, reference: Run, options: Options, screen: Screen, by_values: Realign
) -> Planned | None:
    """None if one side is no record of calls, such as a folder of arrays."""
    ours, theirs = calls_in(actual), calls_in(reference)
    if not (ours and theirs):
        return None
    ours, told, notes = as_told(ours, options)
    found = align(ours, theirs, told)
    found = found if told else by_values(ours, theirs, found)
    if not (actual.ops[0].call and reference.ops[0].call):  # one is a recording
        found = without_repeats(found)
    cancelled = set(zero_sums(found))
    flow = Dataflow(found, cancelled)
    after, others = _absent_calls(found), _other_arguments(found)
    named = {*others, *(port.op for port in cancelled)}
    is_alone = os.path.samefile(actual.path, reference.path)
    quiet = screen(found, named, is_alone) if len(found.ours) > LISTED else set()
    absent = {flow.add_absent(x): x for x in after.get(None, ())}
    for record in found.ours:
        if record.name in quiet:
            flow.leave_out(record)
        else:
            flow.add(record)
        for lone in after.get(record.name, ()):
            absent[flow.add_absent(lone)] = lone
    extra = {x.name: x for x in found.ours if x.name not in found.twins}
    has_both = all(any(map(_is_backward, side)) for side in (found.ours, found.theirs))
    gradients = _lone_gradient(found, flow, extra, absent) if has_both else ()
    # Where one side has no backward pass, the other's results are left unchecked.
    unanswered, lacking = (
        [name for name, x in side.items() if not has_both and _is_backward(x)]
        for side in (extra, absent)
    )
    notes += [*found.notes, *islice(flow.guesses, 2), *_lone_calls(extra, absent)]
    notes += [Message("calls.unlisted", count=len(quiet), most=LISTED)] if quiet else []
    stated = (Difference(flow.first_rows[x], "argument", said) for x, said in others.items())
    plan = Plan(
        graph=Graph("", flow.ops),
        rows=flow.rows,
        groups={name: op.id for name, op in flow.ops.items()},
        outputs=[Port(name, slot) for name in unanswered for slot in extra[name].outputs],
        constants=frozenset(flow.weights),
        coded=frozenset(),
        quantised=frozenset(),
        edges_guessed=True,
        absent=tuple(lacking) or _never_reached(found, absent),
        notes=(*notes, *actual.notes, *reference.notes),
        differences=(*stated, *gradients),
        doubts=tuple(found.doubts or ()),
        unlisted=sum(len(flow.records[name].outputs) for name in quiet),
    )
    actual = replace(actual, ops=[x for name, x in flow.records.items() if name not in quiet])
    twins = {name for op in flow.ops.values() for name in op.originals or ()}
    reference = replace(reference, ops=[x for x in found.theirs if x.outputs and x.name in twins])
    return Planned(actual, reference, narrowed(plan, options))


def _absent_calls(found: Alignment) -> dict[str | None, list[OpRecord]]:
    """The reference's calls that have no twin, by the call of ours that they would follow."""
    ours = {twin.name: name for name, twin in found.twins.items()}
    after: dict[str | None, list[OpRecord]] = {}
    last = None
    for record in found.theirs:
        if record.name in ours:
            last = ours[record.name]
        else:
            after.setdefault(last, []).append(record)
    return after


def _never_reached(found: Alignment, absent: dict[str, OpRecord]) -> tuple[str, ...]:
    """The reference's last calls, if the actual dump ends before them."""
    names = {record.name: name for name, record in absent.items()}
    tail = []
    for record in reversed(found.theirs):
        if record.name not in names:
            break
        tail.append(record)
    # A dump of one level lacks all the calls of the other.
    levels = {call_of(record).module is None for record in found.ours}
    tail = [x for x in reversed(tail) if (call_of(x).module is None) in levels]
    is_telling = len(tail) >= thresholds.TELLING or any(call_of(x).module for x in tail)
    return tuple(names[record.name] for record in tail) if is_telling else ()


def _is_backward(record: OpRecord) -> bool:
    return call_of(record).phase != "forward"


def _lone_gradient(
    found: Alignment, flow: Dataflow, extra: dict[str, OpRecord], absent: dict[str, OpRecord]
) -> Iterator[Difference]:
    """The first gradient that only one side has."""
    lone = [*_gradients(extra, found.theirs), *_gradients(absent, found.ours)]
    for record in found.ours:
        if call_of(record).phase == "parameters_grad" and (twin := found.twins.get(record.name)):
            lone += [record.name] * (len(record.outputs) != len(twin.outputs))
    if not lone:
        return
    first = min(lone, key=flow.first_rows.__getitem__)
    twin = found.twins.get(first)
    is_ours = len(flow.records[first].outputs) > len(twin.outputs) if twin else first in extra
    if is_ours:
        evidence = Message("calls.extra_gradient", count=len(lone), names=lone)
    else:
        evidence = Message("calls.no_gradient", count=len(lone), names=lone)
    yield Difference(flow.first_rows[first], "no_gradient", evidence)


def _gradients(lone: dict[str, OpRecord], others: Sequence[OpRecord]) -> Iterator[str]:
    """Those of parameters that the other side used too, and of functions that it called too."""
    lone = {name: x for name, x in lone.items() if x.outputs or x.inputs}
    if not any(map(_is_backward, lone.values())):
        return
    forward = {call_of(x).module for x in others if call_of(x).phase == "forward"}
    has_parameters = any(
        call_of(x).first_weight is not None or x.type == "Gradient" for x in others
    )
    names = {record.name for record in lone.values()}
    for name, record in lone.items():
        module, phase = call_of(record)[:2]
        if phase == "parameters_grad" and module in forward and has_parameters:
            yield name
        elif phase == "backward" and module is None and forward == {None}:
            yield from [name] * (mirrored(record.name, "backward", "forward") not in names)


def _other_arguments(found: Alignment) -> dict[str, str]:
    """By call. Once for each function and argument, as every layer repeats it."""
    usual = _usual_dtype(found.ours), _usual_dtype(found.theirs)
    calls: dict[tuple[str, str], list[tuple[str, object, object]]] = {}
    for record in found.ours:
        if twin := found.twins.get(record.name):
            for key, one, other in arguments.differing(record, twin, usual):
                calls.setdefault((record.type, key), []).append((record.name, one, other))
    said: dict[str, str] = {}
    for (_, key), each in calls.items():
        name, ours, theirs = each[0]
        evidence = Message("calls.argument", key=key, ours=ours, theirs=theirs, count=len(each))
        said[name] = sentences(said.get(name), evidence)
    return said


def _usual_dtype(records: Sequence[OpRecord]) -> str:
    """That of the weights, or else the most common."""
    asked = records[:_ASKED]
    weighted = [x for x in asked if call_of(x).first_weight is not None or x.type == "linear"]
    dtypes = (x.dtype for record in weighted or asked for _, x in tensors(record.outputs))
    counts = Counter(dtype.name for dtype in dtypes if dtype.kind == "float")
    return max(counts, key=counts.__getitem__, default="float32")


def _lone_calls(extra: dict[str, OpRecord], absent: dict[str, OpRecord]) -> Iterator[str]:
    if extra:
        yield Message("calls.extra", count=len(extra), names=list(islice(extra, 3)))
    if absent:
        names = [record.name for record in islice(absent.values(), 3)]
        yield Message("calls.absent", count=len(absent), names=names)
