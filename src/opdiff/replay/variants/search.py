"""Trying each variant of a replay. One is accepted if, by the rule for blame, it is not wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.core.view import View
from opdiff.replay import reading
from opdiff.replay.floor import Arithmetic, Weight
from opdiff.replay.own_error import weight_of
from opdiff.replay.program import Program
from opdiff.replay.protocol import Declined, Replay
from opdiff.replay.variants.changes import Dial, Variant, Variants

_MOST_WORK = 1 << 29  # for one operator: a count, so that every machine gives the same answer
_SHARED_BYTES = 1 << 26  # of inputs and inner results, which most variants leave as they are
_FITTING_STEPS = 24
_LEAST_SQUARES = 1e-20  # a smaller sum may have lost terms in float32


class Fit(NamedTuple):
    cause: str
    change: str
    left: float  # the relative error that remains
    node: str | None  # the one that was changed, if it was only one


def matches(
    replay: Replay, view: View, known: Arithmetic, centre: Sequence[int], only_sums: bool = False
) -> Iterator[Fit]:
    """The variants that give the values in `view`, each nearer than the one before."""
    found: list[Fit] = []
    with suppress(Declined), reading.keeping_reads(_SHARED_BYTES):
        program = replay.found()
        if program.nodes and 0 not in program.shape and view.shape == program.shape:
            found += _Search(program, view, known, program.sample(centre)).matches(only_sums)
    return iter(found)


def left_by(
    variant: Program, program: Program, view: View, known: Arithmetic, box: boxes.Box
) -> float | None:
    """The relative error that one variant leaves, if it explains `view` and `program` does not."""
    search = _Search(program, view, known, box)
    with suppress(Declined):  # `program` may give another shape
        search.least = search.distance(program)
    with suppress(Declined):
        return _left(weight) if (weight := search.tried(variant)) else None
    return None


def _left(weight: Weight) -> float:
    return math.sqrt(weight.error / (weight.size or 1))


class _Search:
    def __init__(self, program: Program, view: View, known: Arithmetic, box: boxes.Box) -> None:
        self.program, self.view, self.known, self.box = program, view, known, box
        self.actual = boxes.read(view, box)
        self.runs, self.least = 0, math.inf

    def matches(self, only_sums: bool) -> Iterator[Fit]:
        source = Variants(self.program, self.box, self.known.step)
        self.least = self.distance(self.program)
        for each in source.of_sums() if only_sums else self._variants(source):
            if self.runs * source.work > _MOST_WORK:
                return
            with suppress(Declined):  # a variant need not fit its operator's shapes or dtypes
                cause, change, program, node = (
                    self._fitted(each) if isinstance(each, Dial) else each
                )
                if weight := self.tried(program):
                    yield Fit(cause, change, _left(weight), node)
                    if weight.error <= weight.floor:
                        return

    def tried(self, variant: Program) -> Weight | None:
        """Its weight, if it is sound and nearer than any before. Raises Declined."""
        if (distance := self.distance(variant)) >= thresholds.BETTER * self.least:
            return None
        weight = weight_of(variant, self.view, self.box, self.known)
        if weight.is_wrong or not weight.judged:
            return None
        self.least = distance
        return weight

    def _variants(self, source: Variants) -> Iterator[Variant | Dial]:
        yield from source.of_range()
        # Many changes make a result constant, so such a result is evidence for none of them.
        if self.actual.size == 1 or np.any(self.actual != self.actual.flat[0]):
            yield from source.of_meaning()

    def _result(self, program: Program) -> Array:
        self.runs += 1
        result = program.run(self.box)
        if result.shape != self.actual.shape:
            raise Declined(Message("declined.shapes"))
        return result

    def _errors(self, result: Array) -> Array:
        is_alike = (result == self.actual) | (np.isnan(result) & np.isnan(self.actual))
        return np.where(is_alike, 0, result - self.actual.astype(np.float64))

    def distance(self, program: Program) -> float:
        result = self._result(program)
        if result.dtype == self.actual.dtype == np.float32:  # far quicker, where the squares fit
            errors = result - self.actual
            if _LEAST_SQUARES < (squares := float(np.vdot(errors, errors))) < math.inf:
                return math.sqrt(squares)
        return float(np.nan_to_num(np.linalg.norm(self._errors(result)), nan=math.inf))

    def _fitted(self, dial: Dial) -> Variant:
        value = best_fit(lambda x: self._errors(self._result(dial.turned_to(x))), dial.stated)
        ours, stated = told_apart(value, dial.stated)
        said = Message("variant.value", name=dial.name, value=ours, stated=stated)
        return Variant(dial.cause, said, dial.turned_to(value), dial.node)


def told_apart(one: float, other: float) -> tuple[str, str]:
    """Two numbers in three digits, or in as many as it takes to show that they differ."""
    digits = next((n for n in range(3, 17) if f"{one:.{n}g}" != f"{other:.{n}g}"), 17)
    return f"{one:.{digits}g}", f"{other:.{digits}g}"


def best_fit(errors: Callable[[float], Array], stated: float) -> float:
    """The number, of any sign that `stated` has, that leaves the least error. By secants."""
    last, last_errors = stated, errors(stated).ravel()
    value = 1.1 * stated or 1e-3
    for _ in range(_FITTING_STEPS):
        now = errors(value).ravel()
        moved = now - last_errors
        if not np.isfinite(moved).all():
            break
        if last == stated and moved @ moved < 1e-6 * (now @ now):
            value *= (
                100  # such as an epsilon of 1e-12, which changes nothing until it is far larger
            )
            continue
        steps = -float(now @ moved / (moved @ moved or 1))
        following = value + steps * (value - last)
        if steps**2 * (moved @ moved) < 1e-3 * (now @ now):
            return following
        last, last_errors = value, now
        value = following if following * stated >= 0 else value / 100
    return last
