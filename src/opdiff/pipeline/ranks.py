"""Folders of ranks that split one model otherwise than the other side does."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from opdiff.core.files import PathLike
from opdiff.core.run import Run
from opdiff.formats import manifest
from opdiff.formats.runs import find_runs, read_run
from opdiff.pairing.recordings import are_recordings
from opdiff.pairing.trees import Match, places_of


def joined_sides(actual: PathLike, reference: PathLike) -> tuple[Run, Run] | None:
    """Each side as one run, if both are recordings of one step, and they split the model."""
    from opdiff.pairing.ports.ranks import as_one_run, stages_of, weight_shapes

    sides, parts = [], []
    for root in (Path(actual).absolute(), Path(reference).absolute()):
        places = places_of(root, find_runs(root)) if root.is_dir() else {}
        is_one_step = len({place[:2] for place in places}) == 1
        if not (is_one_step and all((x / manifest.NAME).is_file() for x in places.values())):
            return None
        ranks = {place.rank: read_run(folder) for place, folder in sorted(places.items())}
        if not (all(are_recordings(x, x) for x in ranks.values()) and (stages := stages_of(ranks))):
            return None
        sides.append(as_one_run(stages, os.fspath(root)))
        parts.append(list(map(weight_shapes, ranks.values())))
    are_copies = all(x == parts[0][0] for side in parts for x in side)
    return None if are_copies else (sides[0], sides[1])


def with_ranks_joined(matches: Sequence[Match]) -> Iterator[Match]:
    """One match for each step whose two sides have other ranks, if those can be joined."""
    can_join = None  # the first such step answers for all
    for _, group in groupby(matches, lambda match: match.place[:2]):
        step = list(group)
        sides = [x.actual for x in step if x.actual], [x.reference for x in step if x.reference]
        if all(sides) and len(sides[0]) != len(sides[1]):
            actual, reference = (Path(os.path.commonpath(side)) for side in sides)
            if can_join := bool(joined_sides(actual, reference)) if can_join is None else can_join:
                step = [Match(step[0].place, actual, reference, is_joined=True)]
        yield from step
