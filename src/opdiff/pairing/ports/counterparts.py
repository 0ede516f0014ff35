"""The one pairing of two ports' calls, for recordings and for msprobe's tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opdiff.core.calls import unnumbered, unwrapped
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Slots
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.pairing.calls.alignment import proposed_modules
from opdiff.pairing.calls.records import call_of, split_inputs, tensors
from opdiff.pairing.ports.matching import Counterpart, StreamMatcher
from opdiff.pairing.ports.mosaics import Mosaic, computed, patches_of
from opdiff.pairing.ports.proposals import Proposals, Strip, Strips
from opdiff.pairing.ports.streams import Spot, Stream, rows_of, streams_of
from opdiff.pairing.ports.tokens import Tokens


class Answer(NamedTuple):
    """A tensor of ours without its padding, and the reference's values for it."""

    ours: Tensor
    mosaic: Mosaic
    theirs: Tensor
    is_share: bool = False  # the reference has only the sum over our ranks


class Counterparts(NamedTuple):
    answers: dict[Spot, Answer]
    streams: Mapping[Stream, Counterpart]
    unreduced: Sequence[Stream]  # partial sums that the ranks never added up
    lone_inputs: Mapping[str, str]  # by our call: a sentence on inputs that only one side received
    doubts: list[str]  # why the two cannot be said to agree
    notes: list[str]


def are_ports(ours: Sequence[OpRecord], theirs: Sequence[OpRecord]) -> bool:
    """Whether these calls of modules came from other code, or were fed their tokens otherwise."""
    sides = [{x.name: x for x in side if call_of(x).phase == "forward"} for side in (ours, theirs)]
    if not all(sides):
        return False
    own, other = ({_form(x) for x in side.values()} for side in sides)
    outermost = [[_shapes(x)[:1] for x in side.values() if not x.parent] for side in sides]
    if own != other or any(x != y for x, y in zip(*outermost, strict=False)):
        return True
    for name, record in sides[0].items():
        if twin := sides[1].get(name):
            shapes, expected = _shapes(record), _shapes(twin)
            keywords = call_of(record).keywords, call_of(twin).keywords
            has_other_mask = keywords[0] and shapes[:1] == expected[:1] and shapes != expected
            if has_other_mask or (all(keywords) and keywords[0] != keywords[1]):
                return True
    return False


def counterparts(
    ours: Sequence[OpRecord], theirs: Sequence[OpRecord], by_weights: Mapping[str, list[str]]
) -> Counterparts:
    """`by_weights` has the reference's module for those of ours that hold the same weights."""
    modules = proposed_modules(ours, theirs)
    for path, holders in by_weights.items():  # but a namesake may have loaded the wrong weights
        if not any(x.split(".")[-1] == path.split(".")[-1] for x in modules.get(path, ())):
            modules[path] = holders
    own, other = streams_of(ours), streams_of(theirs)
    expected, given = _results(other, theirs), _results(own, ours)
    matcher = StreamMatcher(own, other, Proposals(other, modules))
    found = matcher.matched(_paired_results(given, expected))
    lone = dict(_lone_inputs(ours, theirs, modules))
    doubts = [*_damage(theirs), *matcher.tokens.unmatched()]
    doubts += _unanswered(given, expected, found, matcher.tokens)
    unreduced, answers = list(matcher.unreduced(found)), dict[Spot, Answer]()
    for stream, counterpart in found.items():
        # The reference computes values where they first appear, and only hands them on later.
        strips = tuple(Strip(matcher.originals[x.content], k) for x, k in counterpart.strips)
        found[stream] = counterpart._replace(strips=strips)
        answers.update(_answers(stream, strips, counterpart))
    notes = [_summary(own, found), *list(dict.fromkeys(lone.values()))[:1]]
    return Counterparts(answers, found, unreduced, lone, doubts, notes)


def answered(record: OpRecord, answers: Mapping[Spot, Answer]) -> tuple[OpRecord, OpRecord]:
    """The record without padding, and its twin, which lacks the slots that have no counterpart."""
    sides: tuple[dict[str, Slots], dict[str, Slots]] = {}, {}
    for way in ("inputs", "outputs"):
        slots: Slots = getattr(record, way)
        known = {k: x for k in slots if (x := answers.get(Spot(record.name, way, k)))}
        known = {k: x for k, x in known.items() if not x.is_share}
        sides[0][way] = {**slots, **{slot: x.ours for slot, x in known.items()}}
        sides[1][way] = {slot: x.theirs for slot, x in known.items()}
    ours, theirs = (record._replace(inputs=x["inputs"], outputs=x["outputs"]) for x in sides)
    return ours, theirs


def _form(record: OpRecord) -> object:
    module = unwrapped(call_of(record).module or "")
    return unnumbered(module), record.type, len(split_inputs(record)[0]), len(record.outputs)


def _shapes(record: OpRecord) -> list[tuple[int, ...]]:
    return [x.shape for _, x in tensors(record.inputs)]


def _results(streams: Sequence[Stream], calls: Sequence[OpRecord]) -> list[Stream]:
    """The outputs of the last module to end, on each rank that has it."""
    last = [call_of(x) for x in calls if call_of(x).phase == "forward"][-1]
    ends = [x for x in streams if x.outlet[1:4] == (last.module, "forward", "outputs")]
    stages = {x.outlet.rank: x.call.timestamp for x in ends}
    return [x for x in ends if stages[x.outlet.rank] == max(stages.values())]


def _paired_results(ours: Sequence[Stream], theirs: Sequence[Stream]) -> dict[object, Stream]:
    """By our content. Results of one width pair in their order, if each side has as many."""
    sides: list[dict[object, dict[int, list[Stream]]]] = [{}, {}]
    for side, streams in zip(sides, (ours, theirs), strict=True):
        for x in streams:
            side.setdefault((x.width, x.is_float), {}).setdefault(x.outlet.rank, []).append(x)
    found: dict[object, Stream] = {}
    for form in sides[0].keys() & sides[1].keys():
        expected = next(iter(sides[1][form].values()))
        for given in (x for x in sides[0][form].values() if len(x) == len(expected)):
            found |= {x.content: y for x, y in zip(given, expected, strict=True)}
    return found


def _unanswered(
    ours: Sequence[Stream],
    theirs: Sequence[Stream],
    found: Mapping[Stream, Counterpart],
    tokens: Tokens,
) -> Iterator[str]:
    """Each result of the reference must be compared, whole, with a result of ours."""
    on_any_rank = {x.outlet[1:] for x in ours if x in found}
    for result in (x for x in ours if x not in found and x.outlet[1:] in on_any_rank):
        yield Message("ports.lone_result", name=result.call.name)  # unlike the other ranks'
    for result in theirs:
        is_compared, orders = np.zeros(result.width, bool), []
        for counterpart in (found[x] for x in ours if x in found and not found[x].is_share):
            for stream, columns in counterpart.strips:
                if stream.content == result.content or stream.outlet[1:] == result.outlet[1:]:
                    is_compared[columns] = True
                    orders.append(counterpart.order)
        name = f"{result.call.name}:{result.outlet.label}"
        if not is_compared.all():
            yield Message("ports.lacking_result", name=name)
        elif not tokens.holds_last_tokens(orders, result):
            yield Message("ports.other_tokens", name=name)


def _damage(calls: Iterable[OpRecord]) -> Iterator[str]:
    for record in calls:
        for tensor in (*record.inputs.values(), *record.outputs.values()):
            if isinstance(tensor, Unreadable) and tensor.damaged:
                yield Message("verdict.unreadable", tensor=record.name, reason=tensor.reason)


def _answers(
    stream: Stream, strips: Strips, counterpart: Counterpart
) -> Iterator[tuple[Spot, Answer]]:
    for number, (spot, tensor) in enumerate(zip(stream.spots, stream.parts, strict=True)):
        rows = counterpart.order.rows[stream.starts[number] : stream.starts[number + 1]]
        if not (kept := np.flatnonzero(rows >= 0)).size:
            continue
        if len(kept) < len(rows):
            shape = (len(kept), *tensor.shape[len(stream.leading[number]) :])
            tensor = computed(tensor, shape, partial(rows_of, tensor, stream.width, kept))
        mosaic = Mosaic(tensor.shape, stream.width, tuple(patches_of(strips, rows[kept])))
        yield spot, Answer(tensor, mosaic, mosaic.tensor(), counterpart.is_share)


def _lone_inputs(
    ours: Sequence[OpRecord], theirs: Sequence[OpRecord], modules: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, str]]:
    """The keywords that only one side gave to a module of one class, the outermost call first."""
    firsts = {call_of(x).module: x for x in reversed(theirs) if call_of(x).phase == "forward"}
    seen = set[object]()
    for record in sorted(ours, key=lambda x: len(call_of(x).module or "")):
        call = call_of(record)
        twin = firsts.get((*modules.get(call.module or "", ()), None)[0])
        if call.phase != "forward" or call.module in seen or not twin or twin.type != record.type:
            continue
        seen.add(call.module)
        own, other = (set(call_of(x).keywords.values()) for x in (record, twin))
        if len(record.inputs) - len(own) != len(twin.inputs) - len(other):
            continue  # one side may give it by position
        if other - own:
            yield (
                record.name,
                Message("ports.lacking_input", op=record.name, names=sorted(other - own)),
            )
        elif own - other:
            yield (
                record.name,
                Message("ports.extra_input", op=record.name, names=sorted(own - other)),
            )


def _summary(ours: Sequence[Stream], found: Mapping[Stream, Counterpart]) -> str:
    contents = {x.content: x in found for x in ours if x.is_float}
    return Message("ports.by_values", count=sum(contents.values()), total=len(contents))
