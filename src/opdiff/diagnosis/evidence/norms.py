"""A change of a tensor's norm, against a floor that the run itself shows.

Noise moves the extremes by far more than the norm, so the worst error so far hides a wrong gain or
a lost part. The same call in the earlier layers shows what rounding does to this norm.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.calls import EARLIER, NEARBY, SCREENED, is_gradient, unnumbered
from opdiff.core.graph import CONSTANT_TYPES, Port
from opdiff.core.layouts import Shape
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.steps import Step
from opdiff.metrics.summarised import even_change


class Shift(NamedTuple):
    """A change of one result's norm. All are relative to that norm."""

    port: Port
    change: float
    own: float  # the part that neither storing it nor a few large values explain
    floor: float  # what rounding has done to the same call so far
    most: float  # the own change from which it is certainly wrong
    has_jumped: bool  # by any of its statistics

    @property
    def is_unusual(self) -> bool:
        return is_unusual(self.own, self.floor)

    @property
    def is_suspect(self) -> bool:
        return self.is_unusual or self.has_jumped


class Peers:
    """The largest own change of each call's norm, over the layers so far."""

    def __init__(self) -> None:
        self._worst: dict[object, float] = {}

    def add(
        self, port: Port, shape: Shape, change: float, apart: float, step: float
    ) -> tuple[float, float]:
        """This result's own change and, if it has one, the largest of its peers before it."""
        if not (own := even_change(change, apart, step)):
            return 0.0, 0.0
        key = unnumbered(port.op), port.slot, shape
        usual = self._worst.get(key, 0.0)
        self._worst[key] = max(usual, own)
        return own, usual


def is_unusual(own: float, floor: float) -> bool:
    return own > thresholds.FLOORS * floor


def rise(step: Step) -> float:
    """Its estimate of error over the worst so far, or over one rounding on each side."""
    assert step.reading
    rounding = 2 * step.reading.tolerance.matrix_step  # there are two sides
    return step.levels.error / max(step.inherited.error, rounding)


def suspects(steps: Iterable[Step]) -> list[Shift]:
    return [shift for shift in _shifts(steps) if shift.is_suspect]


def first_wrong(steps: Iterable[Step]) -> Shift | None:
    """Where the first certain change began. What follows inherits it."""
    recent: deque[Shift] = deque(maxlen=thresholds.ONSET_CALLS)
    for shift in _shifts(steps):
        recent.append(shift)
        if shift.is_unusual and shift.own > shift.most:
            last = list(recent)[-1 - EARLIER :]
            least = thresholds.MAJORITY * shift.change
            passed_on = [x for x in last if x.own > x.floor and x.change > least]
            return next(x for x in recent if x.is_suspect or x in passed_on)
    return None


def _shifts(steps: Iterable[Step]) -> Iterator[Shift]:
    peers = Peers()
    changes = deque([0.0], maxlen=EARLIER)
    extremes = deque([0.0] * (EARLIER + 1), maxlen=NEARBY + EARLIER)  # the latest first
    for result, reading in _results(steps):
        port = result.port
        stats, step = reading.stats, reading.tolerance.matrix_step
        change = abs((stats.gain or 0.0) - 1)
        apart = stats.max_abs_error / stats.reference.rms / math.sqrt(math.prod(reading.shape) or 1)
        own, usual = peers.add(port, reading.shape, change, apart, step)
        floor, most = step + usual, math.inf
        if own:
            if is_gradient(port.op):
                # Its terms cancel, so that rounding alone can rescale it, and all that follows.
                own = min(own, change - max(changes))
                floor = max(floor, thresholds.GRADIENT_GAIN / thresholds.NORM_FLOORS)
                most = thresholds.NORM_FLOORS * floor
            else:
                # Where a few huge values move, so does all that is normalised by them. The last
                # calls do not count, as their extremes may show this very fault.
                pulled = thresholds.EXTREME_PULL * max(islice(extremes, EARLIER, None))
                noise = max(step, usual, pulled)
                most = noise * _limit(reading.shape)
        changes.append(change)
        extremes.appendleft(apart)
        has_jumped = rise(result) > thresholds.FLOORS and not is_gradient(port.op)
        yield Shift(port, change, own, floor, most, has_jumped)


def _limit(shape: Shape) -> float:
    """The floors from which a norm of this shape is wrong.

    Noise gives each token a gain of its own, so a norm rests on the rows, not the elements.
    """
    rows = math.prod(shape[-2:-1])
    return max(thresholds.NORM_FLOORS, thresholds.FLOORS * thresholds.by_chance(rows))


def _results(steps: Iterable[Step]) -> Iterator[tuple[Step, Reading]]:
    for step in steps:
        if not ((reading := step.reading) and reading.stats.summarised and reading.is_float):
            continue
        # The screen has set these beside their true peers. Under this name they have none.
        is_screened = step.port.slot in step.op.attrs.get(SCREENED, ())
        if not (is_screened or step.op.type in CONSTANT_TYPES) and reading.stats.reference.rms:
            yield step, reading
