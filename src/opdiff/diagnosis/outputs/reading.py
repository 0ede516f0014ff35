"""A model's output, judged as a user reads it: each column at its own scale, and its decisions."""

from __future__ import annotations

import math

import numpy as np

from opdiff.core import boxes, layouts, thresholds
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array, DType
from opdiff.core.messages import Message
from opdiff.core.quality import OutputQuality
from opdiff.core.stats import Stats
from opdiff.core.view import View
from opdiff.diagnosis.outputs import kinds
from opdiff.diagnosis.tolerance.bits import shown_precision
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.diagnosis.tolerance.settings import Settings, Tolerance
from opdiff.metrics.measure import measure

_PART = 1 << 17  # elements that are held at a time


def judge_result(actual: View, reference: View, stats: Stats, tolerance: Tolerance) -> str | None:
    """Why the result is spoiled, or None if it is good."""
    kinds = {actual.tensor.dtype.kind, reference.tensor.dtype.kind}
    if reason := judge(stats, tolerance, exact=kinds <= {"int", "bool"}):
        return reason
    if not stats.differing or stats.summarised or "complex" in kinds:
        return None
    size = stats.reference.rms
    if stats.peak_error * size <= thresholds.FLOORS * tolerance.step * min(size, 1):
        return None  # no element is further off than rounding, so the values need not be read
    parts = boxes.slabs(actual.shape, _PART)
    with np.errstate(all="ignore"):
        found = (_Part(actual, reference, box, tolerance, size).spoiled() for box in parts)
        return _about_mean(stats, tolerance) or next(filter(None, found), None)


def judge_use(
    reference: Array,
    stats: Stats,
    quality: OutputQuality | None,
    tolerance: Tolerance,
    is_stated: bool = False,
) -> str | None:
    """Why a model's output is of no use, although int8's wide tolerance for any tensor passes it.

    Decisions also count in another precision, if the user has stated the output's kind.
    """
    is_quantised = tolerance.precision == "int8"
    if (is_quantised or is_stated) and (reason := kinds.spoiled(quality)):
        return reason
    if not is_quantised or tolerance.error != thresholds.INT8_TOLERANCE:  # the user set another
        return None
    # Softmax turns a small absolute error into a large relative one, and its decisions were judged.
    if quality and quality.kind != "embedding" and 0 <= reference.min() <= reference.max() <= 1:
        return None
    error, allowed = (stats.unmasked or stats).relative_error, thresholds.INT8_RESULT_TOLERANCE
    return Message("judge.error", error=error, allowed=allowed) if (error or 0) > allowed else None


def relative_error(actual: Array, reference: Array, most: float = 1.0) -> float:
    """1 for another shape, and `most` for NaN or inf."""
    if np.shape(actual) != np.shape(reference):
        return 1.0
    stats = measure(View.of(np.asarray(actual)), View.of(np.asarray(reference)))
    return min(Levels.of(stats).error, most)


def judge_alone(actual: View, reference: View, settings: Settings) -> tuple[Stats, str | None]:
    """A result with no run around it."""
    stats = measure(actual, reference)
    shown = shown_precision(actual, reference, stats, infer=settings.precision is None)
    return stats, judge_result(actual, reference, stats, settings.tolerances()[shown])


def judge_arrays(actual: Array, reference: Array, precision: DType) -> str | None:
    """Two results in memory, of which `actual` was computed in `precision`."""
    return judge_alone(View.of(actual), View.of(reference), Settings(precision.name))[1]


def _about_mean(stats: Stats, tolerance: Tolerance) -> str | None:
    values, error = stats.reference, stats.rms_error
    # No dtype can keep a spread that is smaller than its rounding of the mean.
    rounding = thresholds.FLOORS * tolerance.step * values.rms
    is_spoiled = error > max(thresholds.PART * tolerance.error * values.std, rounding)
    if not (is_spoiled and values.std and stats.count >= thresholds.TELLING):
        return None
    return Message("judge.about_mean", error=error / values.std, mean=values.mean)


class _Part:
    def __init__(self, ours: View, theirs: View, box: Box, tolerance: Tolerance, size: float):
        actual, reference = (np.atleast_1d(boxes.read(side, box)) for side in (ours, theirs))
        wide = np.result_type(actual, reference, np.float32)
        actual, reference = (side.astype(wide, copy=False) for side in (actual, reference))
        self.actual, self.reference, self.box = actual, reference, box or (slice(0, 1),)
        self.tolerance, self.faint = tolerance, tolerance.faint(size)
        self.allowed = thresholds.PART * tolerance.error
        is_left_out = _sentinels(actual, reference, tolerance)
        self.kept = None if is_left_out is None else ~is_left_out
        self.values, self.error = reference, actual - reference
        if self.kept is not None:
            self.values, self.error = (np.where(self.kept, x, 0) for x in (reference, self.error))

    def spoiled(self) -> str | None:
        tests = (self._beside_sentinels, self._columns, self._fields, self._labels, self._decisions)
        return next(filter(None, (test() for test in tests)), None)

    def _beside_sentinels(self) -> str | None:
        if self.kept is None or np.count_nonzero(self.kept) < thresholds.TELLING:
            return None
        size, error = (float(np.linalg.norm(x)) for x in (self.values, self.error))
        is_spoiled = error > self.tolerance.error * size > 0
        return Message("judge.beside_sentinels", error=error / size) if is_spoiled else None

    def _columns(self) -> str | None:
        values, errors = np.square(self.values), np.square(self.error)
        for axis, others in _slicings(values.shape):
            size, error = values.mean(others), errors.mean(others)
            ratios = np.sqrt(np.where((error > self.faint**2) & (size > 0), error / size, 0))
            # A column of sparse values rests on few of them.
            counts = np.square(values.sum(others)) / np.square(values).sum(others)
            limits = self.allowed * (1 + thresholds.CHANCE / np.fmax(counts, 1))
            if (ratios > limits).any():
                worst = int((ratios / limits).argmax())
                index = self.box[axis].start + worst
                return Message("judge.slice", index=index, axis=axis, error=ratios[worst])
        return None

    def _fields(self) -> str | None:
        """A few quantities, such as pressure and temperature, each about its own mean."""
        shape, step = self.values.shape, self.tolerance.step
        for axis, others in _slicings(shape):
            count = shape[axis]
            if count > thresholds.DETECTION_FIELDS or self.values.size < thresholds.TELLING * count:
                continue
            mean, spread = self.values.mean(others), self.values.std(others)
            error, rounding = np.sqrt(np.square(self.error).mean(others)), step * np.abs(mean)
            # Samples may be nearly alike, and a network adds up many roundings.
            least = thresholds.CLEARLY * thresholds.FLOORS * np.maximum(rounding, self.faint)
            is_lost = (spread > rounding) & (error > np.maximum(self.allowed * spread, least))
            if (is_lost := is_lost & (np.abs(mean) > thresholds.CLEARLY * spread)).any():
                worst = int(is_lost.argmax())
                return Message(
                    "judge.field_about_mean", index=self.box[axis].start + worst, axis=axis,
                    mean=mean[worst], error=error[worst] / spread[worst],
                )  # fmt: skip
        return None

    def _labels(self) -> str | None:
        """Whole numbers are classes or indices, where being near counts for nothing."""
        is_whole = (self.reference == np.rint(self.reference)) & (
            self.actual == np.rint(self.actual)
        )
        if not is_whole.any():
            return None
        # Large values are whole by rounding alone.
        is_wrong = np.abs(self.error) > 2 * self.tolerance.step * np.abs(self.reference)
        for axis, others in [(-1, None), *_slicings(is_whole.shape)]:
            wrong = np.atleast_1d(is_whole.all(others) & is_wrong.any(others))
            if wrong.any() and axis < 0:
                return Message("judge.unequal", wrong=is_wrong.sum(), count=is_wrong.size)
            if wrong.any():
                index = self.box[axis].start + int(wrong.argmax())
                return Message("judge.labels", index=index, axis=axis)
        return None

    def _decisions(self) -> str | None:
        """The best class of each sample, where the reference's margin was clear."""
        shape = self.reference.shape
        if len(shape) == 4 and min(shape[1:3]) > 1 and shape[3] == 1:
            return None  # the rows of a picture with one channel
        width = (layouts.squeezed(shape) or (1,))[-1]
        ours, theirs = (x.reshape(-1, width) for x in (self.values + self.error, self.values))
        chosen = np.take_along_axis(theirs, ours.argmax(1)[:, None], 1)[:, 0]
        margins = theirs.max(1) - chosen
        rounding = thresholds.FLOORS * self.tolerance.step * np.abs(chosen)
        # Error is about even, but a value that stands far out has more.
        height = theirs.max(1) - theirs.mean(1)
        clear = np.maximum(self.allowed * theirs.std(1), 2 * self.tolerance.error * height)
        changed = margins > np.maximum(clear, np.maximum(rounding, thresholds.FLOORS * self.faint))
        if not changed.any():
            return None
        return Message("judge.top_class", wrong=changed.sum(), count=changed.size)


def _sentinels(actual: Array, reference: Array, tolerance: Tolerance) -> Array | None:
    """NaN and inf, and a fill value that is far outside the rest and right on the device."""
    is_odd = ~(np.isfinite(reference) & np.isfinite(actual))
    finite = np.where(is_odd, 0, reference) if is_odd.any() else reference
    for extreme in (finite.min(), finite.max()):
        is_fill = finite == extreme
        if extreme and np.count_nonzero(is_fill) > 1:
            rest = np.abs(finite[~is_fill & (np.abs(finite) < abs(extreme))]).max(initial=0)
            if 0 < thresholds.CLEARLY * rest < abs(extreme):
                is_odd |= is_fill & (np.abs(actual - extreme) <= tolerance.error * abs(extreme))
    return is_odd if is_odd.any() else None


def _slicings(shape: tuple[int, ...]) -> list[tuple[int, tuple[int, ...]]]:
    """Each axis whose slices can be judged, with the other axes.

    Among many short slices, some are small by chance. A few, such as a box's fields, are not.
    """
    axes, size = range(len(shape)), math.prod(shape)
    most = max(size // thresholds.TELLING, min(thresholds.TELLING, size // 2))
    long = (axis for axis in axes if 1 < shape[axis] <= most)
    return [(axis, tuple(other for other in axes if other != axis)) for axis in long]
