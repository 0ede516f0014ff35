"""How far two watched runs are from each other, step by step. It decides nothing."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.formats.calls import ROOT
from opdiff.formats.run_log import (
    KINDS,
    SAMPLED,
    SAMPLES,
    LoggedStep,
    Quantity,
    read_header,
    read_steps,
)

OF_WEIGHTS = ("weight", "gradient", "state", "update", "floors")


class Distance(NamedTuple):
    """One step. Each array has an entry for each quantity, and NaN where it says nothing."""

    ours: LoggedStep
    theirs: LoggedStep
    figures: Array  # a row for each side
    shift: Array  # the difference of the sizes, over their mean
    own: Array  # the shift, less that of what it was made from. Most noise cancels in it
    error: Array  # relative, in the sampled elements
    is_reordered: Array  # it holds other values, of which the last result shows no trace
    is_broken: Array  # a row for each side: it holds NaN, or an inf that the other lacks
    gaps: Array  # a row for each weight: the differences of its sampled elements
    sizes: Array  # of those weights
    drift: float  # the median error of the weights, as the step found them
    typical: float  # the median error of the activations

    @property
    def step(self) -> int:
        return self.ours.number

    @property
    def is_skipped(self) -> bool:
        return self.ours.is_skipped or self.theirs.is_skipped

    def parted_since(self, earlier: Distance) -> float:
        """Like `drift`, but only what the weights did since that step."""
        return _median(_rms(self.gaps - earlier.gaps) / self.sizes)


class LogPair:
    def __init__(self, actual: Path, reference: Path, steps: Container[int] | None) -> None:
        self.paths, self._steps = (actual, reference), steps
        self.headers = read_header(actual), read_header(reference)
        self.numbers: tuple[list[int], list[int]] = [], []
        ours, theirs = (self._survey(side) for side in (0, 1))
        self.shared_steps = set(self.numbers[0]) & set(self.numbers[1])
        shared = (each for each in ours if each in theirs)
        # In the order in which a step makes them, so that a cause comes before its effects.
        self.quantities = sorted(shared, key=lambda each: KINDS.index(each.kind))
        self.unpaired = [x for x in {**ours, **theirs} if not (x in ours and x in theirs)]
        self._kinds = np.array([each.kind for each in self.quantities], str)
        self.places = {each: place for place, each in enumerate(self.quantities)}
        self._masks: dict[tuple[str, ...], Array] = {}
        self._layouts: dict[int, tuple[object, Array, Array]] = {}
        gradients = (Quantity("gradient", x.name) for x in self.quantities)
        owners = np.array([self.places.get(each, -1) for each in gradients], int)
        self._gradient_of = np.where(self.are(*OF_WEIGHTS), owners, -1)

    def are(self, *kinds: str) -> Array:
        if kinds not in self._masks:
            self._masks[kinds] = np.isin(self._kinds, kinds)
        return self._masks[kinds]

    def first_of(self, shows: Array, sizes: Array) -> tuple[int, Quantity]:
        """The earliest that shows it. Weights have no order, so the largest stand for them."""
        place, quantities = int(shows.argmax()), self.quantities
        if (kind := quantities[place].kind) not in OF_WEIGHTS:
            return place, quantities[place]
        sizes = np.where(shows & self.are(kind), sizes, 0)
        names = [quantities[x].name for x in np.flatnonzero(sizes >= sizes.max() / 2)]
        levels = zip(*(name.split(".") for name in names), strict=False)
        shared = ".".join(x[0] for x in takewhile(lambda parts: len(set(parts)) == 1, levels))
        return int(sizes.argmax()), quantities[int(sizes.argmax())]._replace(name=shared or ROOT)

    def __iter__(self) -> Iterator[Distance]:
        """The steps that both have. The logs are read anew, as a long run's would fill memory."""
        shared = self.shared_steps
        sides = ((x for x in read_steps(path) if x.number in shared) for path in self.paths)
        for ours, theirs in zip(*sides, strict=True):
            with np.errstate(all="ignore"):
                found = self._distance(ours, theirs)
            yield found

    def _survey(self, side: int) -> dict[Quantity, None]:
        found: dict[Quantity, None] = {}
        latest: Sequence[Quantity] = ()
        for step in read_steps(self.paths[side]):
            if self._steps is None or step.number in self._steps:
                self.numbers[side].append(step.number)
                if step.quantities is not latest:
                    found |= dict.fromkeys(latest := step.quantities)
        return found

    def _distance(self, ours: LoggedStep, theirs: LoggedStep) -> Distance:
        count = len(self.quantities)
        # The last entry takes the quantities that only one side has.
        figures, has = np.full((2, count + 1), np.nan), np.zeros((2, count + 1), bool)
        samples = np.full((2, count + 1, SAMPLES), np.nan)
        for side, step in enumerate((ours, theirs)):
            places, rows = self._layout(side, step)
            figures[side, places], has[side, places] = step.figures, True
            samples[side, rows] = step.samples
        figures, has, samples = figures[:, :-1], has[:, :-1], samples[:, :-1]
        if ours.is_skipped or theirs.is_skipped:  # its gradients overflowed, as a scaler expects
            has &= self.are("weight", "input", "forward")
            figures = np.where(has, figures, np.nan)
        is_broken = has & (np.isnan(figures) | (np.isinf(figures) & np.isfinite(figures[::-1])))
        mean = np.abs(figures).mean(0)
        shift = np.where(mean == 0, 0, (figures[0] - figures[1]) / mean)
        gaps = samples[0] - samples[1]
        error = np.where(mean == 0, 0, _rms(gaps) / mean)
        # A gradient that should be zero is all rounding, and so is what an optimiser makes of it.
        is_gradient, is_weight = self.are("gradient"), self.are("weight")
        usual = _median(figures[1, is_gradient])
        is_noise = figures[1, self._gradient_of] < thresholds.CANCELLED * usual
        is_silent = (is_noise & (self._gradient_of >= 0)) | self.are("floors", "lost", "product")
        # A result that is one number is a loss, which drift moves by any share once it is small.
        is_one_number = np.isclose(samples[1].T ** 2, figures[1] ** 2, atol=0).all(0)
        is_silent |= self.are("forward") & is_one_number
        shift[is_silent] = error[is_silent] = np.nan
        own, is_reordered = np.full(count, np.nan), np.zeros(count, bool)
        for is_kind in (self.are("forward"), self.are("backward")):
            own[is_kind] = np.diff(shift[is_kind], prepend=np.nan)
            last = error[is_kind & np.isfinite(error)][-1:].sum()
            is_reordered |= is_kind & (error > max(thresholds.GROSS, thresholds.FADING * last))
        own[is_gradient] = shift[is_gradient] - _median(shift[is_gradient])
        drift, typical = (_median(error[self.are(kind)]) for kind in ("weight", "forward"))
        of_each = figures, shift, own, error, is_reordered, is_broken
        return Distance(ours, theirs, *of_each, gaps[is_weight], mean[is_weight], drift, typical)

    def _layout(self, side: int, step: LoggedStep) -> tuple[Array, Array]:
        if side not in self._layouts or self._layouts[side][0] is not step.quantities:
            places = np.array([self.places.get(each, -1) for each in step.quantities], int)
            rows = places[[each.kind in SAMPLED for each in step.quantities]]
            self._layouts[side] = step.quantities, places, rows
        return self._layouts[side][1:]


def _rms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.square(rows).mean(1)))


def _median(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if finite.size else 0.0
