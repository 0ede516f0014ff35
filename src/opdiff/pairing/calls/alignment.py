"""Which call of the reference answers each call of the actual run."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from opdiff.core import limits
from opdiff.core.calls import Phase, mirrored
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord
from opdiff.pairing.calls import paths
from opdiff.pairing.calls.fusion import with_parts_joined
from opdiff.pairing.calls.records import call_of, sizes, split_inputs
from opdiff.pairing.calls.sequences import aligned

Groups = dict[object, list[OpRecord]]


class Alignment(NamedTuple):
    ours: Sequence[OpRecord]
    theirs: Sequence[OpRecord]
    twins: Mapping[str, OpRecord]  # by the names of ours
    notes: Sequence[str]  # each guess
    doubts: Sequence[str] | None = None  # if values paired the modules: why they cannot agree


def align(
    actual: Sequence[OpRecord],
    reference: Sequence[OpRecord],
    told: Mapping[str, str],
) -> Alignment:
    """`told` has the calls that the user paired by name."""
    ours, theirs, notes = _on_shared_paths(actual, reference)
    twins = dict(_modules(ours, theirs))
    classes = dict.fromkeys(
        f"{x.type} = {twin.type}"
        for x in ours
        if (twin := twins.get(x.name)) and x.type != twin.type and call_of(x).phase == "forward"
    )
    if classes:
        notes.append(Message("calls.classes", pairs=list(classes)))
    _add_functions(ours, theirs, twins)
    if told:
        by_name, taken = {x.name: x for x in theirs}, set(told.values())
        twins = {name: twin for name, twin in twins.items() if twin.name not in taken}
        twins |= {name: by_name[other] for name, other in told.items() if other in by_name}
    taken = {twin.name for twin in twins.values()}
    repeats = _recomputed(ours, twins.keys()), _recomputed(theirs, taken)
    if count := sum(map(len, repeats)):
        notes.append(Message("calls.recomputed", count=count))
        ours, theirs = (
            [x for x in side if x.name not in left_out]
            for side, left_out in zip((ours, theirs), repeats, strict=True)
        )
    return Alignment(ours, theirs, twins, notes)


def proposed_modules(
    actual: Sequence[OpRecord], reference: Sequence[OpRecord]
) -> dict[str, list[str]]:
    """For each of our modules, the reference's that names suggest: one, or those that it fuses."""
    sides = [list(paths.modules(side).values()) for side in (actual, reference)]
    own, other = ({x.name: paths.path_of(x) for x in side} for side in sides)
    ours, theirs, _ = _on_shared_paths(*sides)
    by_path = {paths.path_of(x): call_of(x).members or (x.name,) for x in theirs}
    return {
        own[x.name]: [other[name] for name in by_path[path]]
        for x in ours
        if x.name in own and (path := paths.path_of(x)) in by_path
    }


def _recomputed(records: Sequence[OpRecord], paired: Container[str]) -> set[str]:
    """Forward calls in the midst of the backward pass, as activation checkpointing makes them."""
    found: set[str] = set()
    pending, was_backward = list[str](), False
    for record in records:
        is_backward = call_of(record).phase != "forward"
        if record.name in paired:
            found.update(pending if was_backward and is_backward else ())
            pending, was_backward = [], is_backward
        elif not is_backward:
            pending.append(record.name)
    return found


def _on_shared_paths(
    actual: Sequence[OpRecord],
    reference: Sequence[OpRecord],
) -> tuple[list[OpRecord], list[OpRecord], list[str]]:
    notes: list[str] = []
    before = paths.modules(actual).keys() & paths.modules(reference).keys()
    ours, theirs = paths.without_wrappers(actual), paths.without_wrappers(reference)
    own, other = paths.modules(ours), paths.modules(theirs)
    if len(own.keys() & other.keys()) > len(before):
        notes.append(Message("calls.wrappers"))
    if prefixes := paths.other_prefix(own, other):
        old, new = prefixes
        notes.append(Message("calls.prefix", ours=old, theirs=new))

        def moved(record: OpRecord) -> str:
            path = paths.path_of(record)
            found = (new + f"{path}."[len(old) :])[:-1] if f"{path}.".startswith(old) else path
            return path if not path or (path in other and found not in other) else found

        ours = paths.with_paths(ours, moved)
    # Twice: projections are joined under paths that match, and may then match by their sizes.
    for _ in range(2):
        own = paths.modules(ours)
        if own.keys() == other.keys():
            break
        ours, joined = with_parts_joined(ours, own, other)
        theirs, split = with_parts_joined(theirs, other, own)
        own, other = paths.modules(ours), paths.modules(theirs)
        found, guesses = paths.guessed_paths(own, other)
        ours = paths.with_paths(ours, partial(_under, found))
        notes += [*joined, *split, *guesses]
    return ours, theirs, notes


def _under(found: Mapping[str, str], record: OpRecord) -> str:
    """A module that has no match of its own still moves with its parent."""
    known = path = paths.path_of(record)
    while known and known not in found:
        known = known.rpartition(".")[0]
    return found.get(known, "") + path[len(known) :]


def _modules(
    ours: Sequence[OpRecord], theirs: Sequence[OpRecord]
) -> Iterator[tuple[str, OpRecord]]:
    sides: list[Groups] = [{}, {}]
    for groups, records in zip(sides, (ours, theirs), strict=True):
        for record in records:
            if (call := call_of(record)).module is not None:
                groups.setdefault(call[:2], []).append(record)
    for key, own in sides[0].items():
        other = sides[1].get(key, [])
        if other and _is_same_function(own[0], other[0]):
            pairs = [(n, n) for n in range(len(own))] if len(own) == len(other) else None
            yield from ((own[i].name, other[j]) for i, j in pairs or aligned(own, other))


def _is_same_function(one: OpRecord, other: OpRecord) -> bool:
    """Not so an activation, and one that also takes the value that it gates."""
    if one.type == other.type or call_of(one).phase == "parameters_grad":
        return True
    (ours, results), (theirs, expected) = (
        (set(sizes(split_inputs(x)[0])), set(sizes(x.outputs))) for x in (one, other)
    )
    return not (ours and theirs and results and expected) or bool(ours & theirs) == bool(
        results & expected
    )


def _add_functions(
    ours: Sequence[OpRecord], theirs: Sequence[OpRecord], twins: dict[str, OpRecord]
) -> None:
    """Functions align within the nearest module that both sides have.

    A backward call follows its forward call, unless that has no twin, as after recomputation.
    """
    is_nested = all(any(x.parent for x in side) for side in (ours, theirs))
    scopes = {name: twin.name for name, twin in twins.items() if is_nested}
    their_scopes = {name: name for name in scopes.values()}
    parents = [{record.name: record.parent for record in side} for side in (ours, theirs)]

    def pair(own: Iterable[OpRecord], other: Iterable[OpRecord]) -> None:
        answers = _by_scope(other, parents[1], their_scopes)
        for key, calls in _by_scope(own, parents[0], scopes).items():
            if key in answers:
                twins.update(
                    (calls[i].name, answers[key][j]) for i, j in aligned(calls, answers[key])
                )

    pair(_functions(ours, "forward"), _functions(theirs, "forward"))
    free, lone = {record.name: record for record in _functions(theirs, "backward")}, []
    for record in _functions(ours, "backward"):
        twin = twins.get(mirrored(record.name, "backward", "forward"))
        if twin and (twin := free.pop(mirrored(twin.name, "forward", "backward"), None)):
            twins[record.name] = twin
        else:
            lone.append(record)
    pair(lone, free.values())


def _functions(records: Sequence[OpRecord], phase: Phase) -> list[OpRecord]:
    return [x for x in records if x.call and x.call.module is None and x.call.phase == phase]


def _by_scope(
    records: Iterable[OpRecord], parents: Mapping[str, str | None], scopes: Mapping[str, str]
) -> Groups:
    groups: Groups = {}
    for record in records:
        scope = record.parent
        for _ in range(limits.NESTING):
            if scope is None or scope in scopes:
                break
            scope = parents.get(scope)
        groups.setdefault(scopes.get(scope or ""), []).append(record)
    return groups
