"""How much a tie changed: how many decisions, and which rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from opdiff.core import layouts, thresholds
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.optypes import Trait
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.ruling import Ruling
from opdiff.replay.contracts import Ranking
from opdiff.replay.protocol import Declined


class Changes(NamedTuple):
    """The picks of an ArgMax or a TopK. Another order of the same picks is no change."""

    changed: int  # that the reference's scores rank below all of its own picks
    total: int
    level: int  # of the changed ones, those that the device's scores cannot tell from the right one


def changed_decisions(choice: Ruling) -> Changes | None:
    """Count what a ranking's ties changed. None if the scores of both sides are not known."""
    result = choice.step.reading
    if not (result and choice.step.traits & Trait.RANKS) or result.stats.summarised:
        return None
    with suppress(Declined, OpdiffError):
        found = (_counted(result, *ranked) for ranked in _scores(choice))
        return min(filter(None, found), default=None)
    return None


def _scores(choice: Ruling) -> Iterator[tuple[Array, Array, int]]:
    """The device's scores, the reference's, and the axis. Without a replay, each possible axis."""
    step, own = choice.step, choice.own
    sound = own and own.replay.on_reference()
    ours, theirs = (x.contract() if x else None for x in (own and own.replay, sound))
    if isinstance(ours, Ranking) and isinstance(theirs, Ranking):
        if not ours.holds_values:
            yield ours.scores, theirs.scores, ours.axis
    elif step.inputs and not (step.span or step.is_module or step.op.original_names[1:]):
        sides = step.inputs[0].sides()
        yield from ((*sides, axis) for axis in range(sides[0].ndim))


def _counted(result: Reading, ours: Array, theirs: Array, axis: int) -> Changes | None:
    """Count the changed picks along one axis. None if they cannot be indices along it."""
    picks, shape = result.sides(), list(theirs.shape)
    extent, shape[axis] = shape[axis], picks[0].size * shape[axis] // max(theirs.size, 1)
    are_indices = all(((x >= 0) & (x < extent) & (x % 1 == 0)).all() for x in picks)
    is_shaped = layouts.squeezed(tuple(shape)) == layouts.squeezed(result.shape)
    if not (are_indices and is_shaped and shape[axis] and ours.shape == theirs.shape):
        return None
    chosen, right = (x.reshape(shape).astype(np.intp) for x in picks)

    def distance(scores: Array) -> Array:
        """Of each pick's score from the range of the right picks' scores, over its size."""
        got, best = (np.take_along_axis(scores, x, axis).astype(float) for x in (chosen, right))
        nearest = got.clip(best.min(axis, keepdims=True), best.max(axis, keepdims=True))
        gaps: Array = np.where(got == nearest, 0, np.abs(got - nearest) / np.abs(nearest))
        return gaps

    is_changed = distance(theirs) > thresholds.FLOAT32_STEP
    is_level = is_changed & (distance(ours) <= result.tolerance.step)
    return Changes(int(is_changed.sum()), is_changed.size, int(is_level.sum()))


def touched_rows(choice: Ruling, rows: int) -> Array | None:
    """Which of `rows` items of the batch a tie changed. None if it has no such axis."""
    result = choice.step.reading
    if not result or result.shape[:1] != (rows,) or result.stats.summarised:
        return None
    ours, theirs = (x.reshape(rows, -1) for x in result.sides())
    if not result.is_float:
        touched: Array = (ours != theirs).any(1)
    elif choice.step.traits & (Trait.RANKS | Trait.SUPPRESSES):
        return None  # two close values can change places, and leave no mark
    else:
        touched = np.asarray(jumped(np.abs(ours.astype(float) - theirs)).any(1))
    return touched


def jumped(errors: Array) -> Array:
    """Which errors stand so far above the noise that a choice made them."""
    found: Array = errors > thresholds.JUMP * np.median(errors)
    return found
