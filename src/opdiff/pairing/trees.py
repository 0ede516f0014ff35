"""Pairing the runs of two trees by rank, graph and step, from their folders' names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message

# CANN: device/model/model id/step. MindSpore: rank_N/net/graph id/iteration.
_DEVICE_TREE = re.compile(r"(?:^|/)(?:rank_)?(\d{1,6})/([^/]*[^/\d][^/]*)/(\d+)/(\d+)$")
_STEP = re.compile(r"(?:step|iter(?:ation)?|run_\d+)[_-]?(\d+)", re.IGNORECASE)
_RANK = re.compile(r"(?:rank|device|npu|gpu)[_-]?(\d+)", re.IGNORECASE)
_PROCESS = re.compile(r"proc\d+")
_OF_ONE_RUN = re.compile(r"_?\d{14}|^proc\d+$")  # start times and process ids


class RunPlace(NamedTuple):
    step: int
    graph: str
    rank: int


class Match(NamedTuple):
    place: RunPlace
    actual: Path | None
    reference: Path | None
    is_joined: bool = False  # each side is a folder of ranks, which are compared as one run


def match_trees(
    actual: tuple[Path, Sequence[Path]], reference: tuple[Path, Sequence[Path]]
) -> list[Match]:
    """Each side is a root with its run folders. The matches are in numeric order."""
    ours, theirs = places_of(*actual), places_of(*reference)
    names = [{place.graph for place in side} for side in (ours, theirs)]
    if len(names[0]) == len(names[1]) == 1:  # a lone graph is the same, whatever it is called
        theirs = {place._replace(graph=min(names[0])): path for place, path in theirs.items()}
    return [Match(x, ours.get(x), theirs.get(x)) for x in sorted({*ours, *theirs})]


def places_of(root: Path, runs: Sequence[Path]) -> dict[RunPlace, Path]:
    # Beside a step's ranks, msprobe gives each helper process on the CPU a folder too.
    ranked = {run.parent for run in runs if _RANK.fullmatch(run.name)}
    runs = [run for run in runs if not (run.parent in ranked and _PROCESS.fullmatch(run.name))]
    parsed = [(*_parse(root, run), run) for run in runs]
    ids: dict[tuple[str, int], set[int]] = {}
    for place, model_id, _ in parsed:
        ids.setdefault(place[1:], set()).add(model_id)
    found: dict[RunPlace, Path] = {}
    for place, model_id, run in parsed:
        # Ids differ from run to run, so only their order tells graphs of one name apart.
        if nth := sorted(ids[place[1:]]).index(model_id):
            place = place._replace(graph=f"{place.graph}#{nth + 1}")
        if found.setdefault(place, run) != run:
            raise OpdiffError(
                Message(
                    "pairing.same_step",
                    first=found[place],
                    second=run,
                    step=place.step,
                    rank=place.rank,
                )
            )
    return found


def _parse(root: Path, run: Path) -> tuple[RunPlace, int]:
    if tree := _DEVICE_TREE.search(run.absolute().as_posix()):
        return RunPlace(int(tree[4]), _OF_ONE_RUN.sub("", tree[2]), int(tree[1])), int(tree[3])
    parts = [part for part in run.relative_to(root).parts if not _OF_ONE_RUN.fullmatch(part)]
    step, rank = _take(_STEP, parts), _take(_RANK, parts)
    bare = re.compile(r"(\d+)")
    step = _take(bare, parts) if step is None else step
    rank = _take(bare, parts) if rank is None else rank
    return RunPlace(step or 0, _OF_ONE_RUN.sub("", "/".join(parts)), rank or 0), 0


def _take(pattern: re.Pattern[str], parts: list[str]) -> int | None:
    """Remove the last part that matches, and return its number."""
    for index in reversed(range(len(parts))):
        if found := pattern.fullmatch(parts[index]):
            del parts[index]
            return int(found[1])
    return None
