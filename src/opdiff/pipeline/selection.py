"""Which pairs of runs in two trees the user asked for."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.messages import Message
from opdiff.formats.runs import find_runs
from opdiff.pairing.trees import Match, RunPlace, match_trees
from opdiff.pipeline.ranks import with_ranks_joined


class Selection(NamedTuple):
    matches: list[Match]
    notes: list[str]
    start: int  # the first step of either tree, selected or not


def matching_runs(
    actual: PathLike,
    reference: PathLike,
    steps: Container[int] | None,
    ranks: Container[int] | None,
) -> Selection:
    ours, theirs = (
        (root, find_runs(root)) for root in map(Path.absolute, map(Path, (actual, reference)))
    )
    every = match_trees(ours, theirs)
    is_one_step = len({(match.place.step, match.place.rank) for match in every}) == 1
    if (
        is_one_step and len(every) > 1 and ours[0].resolve() == theirs[0].resolve()
    ):  # it holds both sides
        raise OpdiffError(Message("trees.both_sides", actual=actual))
    at_steps = [match for match in every if steps is None or match.place.step in steps]
    of_ranks = [match for match in every if ranks is None or match.place.rank in ranks]
    matches = [match for match in at_steps if ranks is None or match.place.rank in ranks]
    if not any(match.actual and match.reference for match in matches):
        sides = [_extent([x.place for x in every if x[side]]) for side in (1, 2)]
        raise OpdiffError(
            Message(
                "trees.none_shared",
                actual=actual,
                ours=sides[0],
                reference=reference,
                theirs=sides[1],
            )
        )
    _check_ranks(ranks, {match.place.rank for match in at_steps})
    notes = list(_checked_steps(steps, {match.place.step for match in of_ranks}))
    matches = list(with_ranks_joined(matches)) if ranks is None else matches
    return Selection(matches, notes, every[0].place.step)


def _check_ranks(ranks: Container[int] | None, held: set[int]) -> None:
    for span in _spans(ranks):
        for rank in span[:1] if span.stop > sys.maxsize else span:
            if rank not in held:
                raise OpdiffError(Message("trees.no_such_rank", asked=rank, held=sorted(held)))


def _checked_steps(steps: Container[int] | None, held: set[int]) -> Iterator[str]:
    """Few people dump every step, so a range needs only one of its steps to exist."""
    for span in _spans(steps):
        end = "" if span.stop > sys.maxsize else span[-1]
        asked = f"{span[0]}-{end}" if span[1:] else str(span[0])
        last = span[0] if span[0] in held and not span[1:] else _last_within(span, held)
        if last is None:
            raise OpdiffError(Message("trees.no_such_step", asked=asked, held=sorted(held)))
        if end and last != end:
            yield Message("trees.ends_early", asked=asked, last=last)


def _last_within(span: range, held: set[int]) -> int | None:
    return max((step for step in held if step in span), default=None)


def _spans(chosen: Container[int] | None) -> Iterable[range]:
    """What a selection names, where it can tell. The command line's has `ranges`."""
    if isinstance(chosen, range):
        return filter(None, [chosen])
    if isinstance(chosen, Iterable):
        return (range(int(number), int(number) + 1) for number in chosen)
    return filter(None, getattr(chosen, "ranges", ()))


def _extent(places: list[RunPlace]) -> str:
    if not places:
        return Message("trees.no_runs")
    steps, graphs, ranks = (sorted(set(values)) for values in zip(*places, strict=True))
    return Message(
        "trees.extent",
        first_step=steps[0],
        last_step=steps[-1],
        first_rank=ranks[0],
        last_rank=ranks[-1],
        graphs=repr(graphs[:5]),
    )
