"""Each rank's two logs, as the cells and the finding of a series."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Finding, Remedy
from opdiff.core.series import NOT_FINITE, Cell
from opdiff.diagnosis.drift.distances import OF_WEIGHTS, Distance, LogPair
from opdiff.diagnosis.drift.faults import OWN_ERROR, earliness, first_fault, nan_in
from opdiff.diagnosis.drift.lookout import Lookout, StepFault
from opdiff.diagnosis.drift.replicas import UNREDUCED, unlike_replicas
from opdiff.diagnosis.recorded import settings
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.formats.run_log import Quantity

_TITLES = {
    "statistics": Message("drift.departs"),
    OWN_ERROR: Message("drift.own_error"),
    UNREDUCED: Message("drift.unreduced"),
}


class RankStory(NamedTuple):
    cells: list[Cell]
    fault: StepFault | None
    earliness: tuple[int, ...]  # of that fault, beside those of other ranks
    finding: Finding | None  # of that fault, with no remedy yet
    leaders: dict[int, str]  # by step: the module that is furthest off
    notes: list[str]


def stories_of(
    pairs: Mapping[int, LogPair], chosen: Settings, is_alone: bool
) -> dict[int, RankStory]:
    unlike = {} if is_alone else unlike_replicas(pairs)
    return {x: _story(pair, x, chosen, is_alone, unlike.get(x)) for x, pair in pairs.items()}


def _story(
    pair: LogPair, rank: int, chosen: Settings, is_alone: bool, unlike: StepFault | None
) -> RankStory:
    lookout, cells, leaders = Lookout(pair, chosen), [], {}
    broken: list[StepFault] = []  # where the reference first holds NaN
    unseen: list[tuple[int, str]] = []  # where too little was first watched

    def listed() -> Iterator[Distance]:
        for each in pair:
            cells.append(_cell(each, rank, pair))
            if np.isfinite(errors := np.where(pair.are("forward"), each.error, np.nan)).any():
                leaders[each.step] = pair.quantities[np.nanargmax(errors)].name
            if not broken and (nan := nan_in(each, 1, pair)):
                broken.append(nan)
            if not unseen and (lack := _lack(each, pair, chosen.min_coverage)):
                unseen.append((each.step, lack))
            yield each

    distances = listed()
    fault = first_fault(lookout, distances)
    for _ in distances:  # the curve goes on after it
        pass
    faults = filter(None, broken if is_alone else (unlike, fault))
    fault = min(faults, key=lambda x: (x.step, earliness(x, pair)), default=None)
    doubts = [(0, Message("drift.alone"))] if is_alone else [*_doubts(pair, cells, broken), *unseen]
    for step, doubt in doubts:
        cells = _from(step, cells, verdict="inconclusive", summary=doubt)
    finding = fault and _finding(fault, pair)
    if fault and finding:
        said = Message("drift.after_fault", step=fault.step)
        cells = _from(
            fault.step, cells, verdict="diverge", summary=said, op=finding.op, cause=fault.cause
        )
    cells = sorted([*cells, *_one_sided(pair, rank)], key=lambda cell: cell.step)
    place = (fault.step, *earliness(fault, pair)) if fault else ()
    return RankStory(cells, fault, place, finding, leaders, list(_notes(pair, lookout)))


def _cell(distance: Distance, rank: int, pair: LogPair) -> Cell:
    errors = distance.error[pair.are("forward")]
    error, typical = float(errors[np.isfinite(errors)].max(initial=0)), distance.typical
    if distance.is_broken.any():
        error = typical = NOT_FINITE
    losses = [
        float(x[0]) if x.size and math.isfinite(x[0]) else None
        for x in distance.figures[:, pair.are("loss")]
    ]
    said, step = Message("drift.step_agrees"), distance.step
    cell = Cell(rank, "", step, "agree", said, None, None, error, "", has_page=False)
    return replace(cell, typical_error=typical, loss=losses[0], reference_loss=losses[1])


def _lack(distance: Distance, pair: LogPair, coverage: float) -> str:
    """Step by step, as a compiled model shows its modules only in a step that is saved in full."""
    has = (distance.is_broken | ~np.isnan(distance.figures))[:, pair.are("forward")]
    shared, total = has.all(0).sum(), has.any(0).sum()
    total += sum(x.kind == "forward" for x in pair.unpaired)
    is_enough = shared and shared >= coverage * total
    return "" if is_enough else Message("drift.no_activations", shared=shared, total=total)


def _doubts(pair: LogPair, cells: list[Cell], broken: list[StepFault]) -> Iterator[tuple[int, str]]:
    """From which step on the runs cannot be said to agree, although no fault shows; and why."""
    known = [x for x in ((x.step, x.loss, x.reference_loss) for x in cells) if None not in x]
    if known:
        steps, ours, theirs = np.array(known, float).T
        window = np.ones(min(thresholds.STEPS_BEFORE, len(known)))
        gaps, sizes = (np.convolve(x, window, "valid") for x in (ours - theirs, np.abs(theirs)))
        sizes += thresholds.LOSSES_APART * sizes[0]  # or a loss near zero would differ by any share
        if (apart := np.flatnonzero(np.abs(gaps) > thresholds.LOSSES_APART * sizes)).size:
            step = int(steps[apart[0] + len(window) - 1])
            yield step, Message("drift.losses_apart", share=thresholds.LOSSES_APART, step=step)
    for fault in broken:
        yield fault.step, sentences(Message("drift.reference_nan", step=fault.step), fault.evidence)
    if lacking := [x for x in pair.unpaired if x.kind in ("gradient", "update")]:
        yield 0, Message("drift.one_trains", names=list(dict.fromkeys(x.name for x in lacking)))


def _from(step: int, cells: list[Cell], **changes: object) -> list[Cell]:
    return [replace(x, **changes) if x.step >= step else x for x in cells]  # type: ignore[arg-type]


def _one_sided(pair: LogPair, rank: int) -> Iterator[Cell]:
    ours, theirs = map(set, pair.numbers)
    for step in ours ^ theirs:
        said = Message("trees.only_actual") if step in ours else Message("trees.only_reference")
        yield Cell(rank, "", step, "inconclusive", said, None, None, None, "", has_page=False)


def _finding(fault: StepFault, pair: LogPair) -> Finding:
    name, evidence = fault.quantity.name, fault.evidence
    ours, theirs = (x.modules.get(_module_of(fault.quantity, pair), {}) for x in pair.headers)
    cause = fault.cause
    if cause == "statistics" and (phrases := settings.differing(ours, theirs)):
        said = Message("training.module_settings", settings=phrases)
        cause, evidence = "setting", sentences(said, evidence)
    kind = str(ours.get("type", ""))
    title = _TITLES.get(cause) or Message(f"cause.{cause}")
    return Finding(name, kind, (), name, cause, title, evidence, Remedy(""), fault.error, None)


def _module_of(quantity: Quantity, pair: LogPair) -> str:
    is_weight = quantity.kind in OF_WEIGHTS and quantity.name not in pair.headers[0].modules
    return quantity.name.rpartition(".")[0] if is_weight else quantity.name


def _notes(pair: LogPair, lookout: Lookout) -> Iterator[str]:
    ours, theirs = pair.headers
    yield from filter(None, [settings.of_runs(ours.settings, theirs.settings)])
    modules = (
        (x, settings.differing(own, theirs.modules.get(x, {}))) for x, own in ours.modules.items()
    )
    if other := [(name, phrases) for name, phrases in modules if phrases]:
        yield Message(
            "drift.module_settings", name=other[0][0], settings=other[0][1], count=len(other)
        )
    if lookout.is_random:
        yield Message("drift.random")
    if names := list(dict.fromkeys(x.name for x in pair.unpaired if x.kind == "forward")):
        yield Message("drift.unpaired", names=names)
