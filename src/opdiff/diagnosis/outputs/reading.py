"""Harm that an output's whole error hides: in one column, about a large mean, or in a decision."""

from __future__ import annotations

import math

import numpy as np

from opdiff.core import boxes, layouts, thresholds
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.core.stats import Stats
from opdiff.core.view import View
from opdiff.diagnosis.tolerance.settings import Tolerance

_SLAB = 1 << 17  # elements that are held at a time
_Axes = tuple[int, ...]


def hidden_harm(actual: View, reference: View, stats: Stats, tolerance: Tolerance) -> str | None:
    """Why an output that is within its tolerance as a whole is still spoiled, or None."""
    is_complex = any(side.tensor.dtype.kind == "complex" for side in (actual, reference))
    if not stats.differing or stats.summarised or is_complex:
        return None
    size = stats.reference.rms
    tests = [_Slab.weak_columns] if _may_have_weak_column(stats, tolerance) else []
    about_mean = None
    # If no element is further off than rounding, the other tests need not read the values.
    if stats.peak_error * size > thresholds.FLOORS * tolerance.step * min(size, 1):
        about_mean = _about_mean(stats, tolerance)
        tests[:0] = _Slab.beside_fill, _Slab.columns, _Slab.fields, _Slab.labels, _Slab.decisions
    parts = boxes.slabs(actual.shape, _SLAB) if tests else ()
    with np.errstate(all="ignore"):
        slabs = (_Slab(actual, reference, box, tolerance, stats) for box in parts)
        return about_mean or next(filter(None, (test(x) for x in slabs for test in tests)), None)


def _may_have_weak_column(stats: Stats, tolerance: Tolerance) -> bool:
    """Whether the values are worth reading for `weak_columns`."""
    if tolerance.code_step or tolerance.precision in ("int8", "float8"):
        return False  # one scale serves the whole tensor, so it cannot hold a weak column
    allowed, worst = _column_limit(tolerance), stats.worst_dense_slice
    if stats.count <= _SLAB:
        return stats.max_relative_error > allowed
    return bool(worst and worst.error_rms > allowed * worst.reference_rms)


def _column_limit(tolerance: Tolerance) -> float:
    return thresholds.COLUMN_TOLERANCES * tolerance.error


def _about_mean(stats: Stats, tolerance: Tolerance) -> str | None:
    """Set the error beside the values' spread, which a large mean can dwarf."""
    values, error = stats.reference, stats.rms_error
    # No dtype can keep a spread that is smaller than its rounding of the mean.
    rounding = thresholds.FLOORS * tolerance.step * values.rms
    is_spoiled = error > max(_column_limit(tolerance) * values.std, rounding)
    if not (is_spoiled and values.std and stats.count >= thresholds.COLUMN_LENGTH):
        return None
    return Message("judge.about_mean", error=error / values.std, mean=values.mean)


class _Slab:
    """A part of an output in memory, with NaN, inf and fill values set to zero."""

    def __init__(self, ours: View, theirs: View, box: Box, tolerance: Tolerance, whole: Stats):
        actual, reference = (np.atleast_1d(boxes.read(side, box)) for side in (ours, theirs))
        wide = np.result_type(actual, reference, np.float32)
        actual, reference = (side.astype(wide, copy=False) for side in (actual, reference))
        self.actual, self.reference, self.box = actual, reference, box or (slice(0, 1),)
        self.tolerance, self.whole, self.whole_shape = tolerance, whole.reference, ours.shape
        self.faint, self.allowed = tolerance.faint(self.whole.rms), _column_limit(tolerance)
        is_left_out = _fill(actual, reference, tolerance)
        self.kept = None if is_left_out is None else ~is_left_out
        self.values, self.error = reference, actual - reference
        if self.kept is not None:
            self.values, self.error = (np.where(self.kept, x, 0) for x in (reference, self.error))

    def beside_fill(self) -> str | None:
        """Judge the values that are not padding, as a whole."""
        if self.kept is None or np.count_nonzero(self.kept) < thresholds.COLUMN_LENGTH:
            return None
        size, error = (float(np.linalg.norm(x)) for x in (self.values, self.error))
        is_spoiled = error > self.tolerance.error * size > 0
        return Message("judge.beside_sentinels", error=error / size) if is_spoiled else None

    def columns(self) -> str | None:
        """Judge each column, row or channel at its own size."""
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

    def weak_columns(self) -> str | None:
        """Judge the columns whose error is below the rounding of the others.

        A float keeps its digits however small it is. But a small value may also be the tail of a
        Sigmoid, or what is left of a zero, so only error that those cannot have counts.
        """
        for axis, others in _slicings(self.values.shape):
            size, error = (_rms(x, others) for x in (self.values, self.error))
            is_off = (error <= self.faint) & (error > self.allowed * size)
            if not (places := np.flatnonzero(is_off & self.values.all(others))).size:
                continue
            values, errors = (_as_rows(x, axis, places) for x in (self.values, self.error))
            is_wrong = self._is_rescaled(values, errors) | self._is_lost(values, errors, len(size))
            if is_wrong.any():
                worst = int(places[is_wrong.argmax()])
                index, ratio = self.box[axis].start + worst, error[worst] / size[worst]
                return Message("judge.slice", index=index, axis=axis, error=ratio)
        return None

    @property
    def _are_probabilities(self) -> bool:
        return 0 <= self.whole.min <= self.whole.max <= 1

    def _is_rescaled(self, values: Array, errors: Array) -> Array:
        """For each row, whether a wrong gain is all of its error."""
        gain = 1 + (values * errors).sum(1) / np.square(values).sum(1)
        left = _rms(errors - (gain[:, None] - 1) * values, 1)
        is_gain: Array = left < self.tolerance.error * np.abs(gain) * values.std(1)
        if self._are_probabilities:  # a logit that is within the tolerance gives them a gain
            explained = self.tolerance.error * np.abs(np.log(_rms(values, 1)))
            is_gain &= (gain < 0) | (np.abs(np.log(gain)) > explained)
        return is_gain

    def _is_lost(self, values: Array, errors: Array, columns: int) -> Array:
        """For each row, whether it is one of a few quantities and far off, or is all zeros."""
        size, error, whole = _rms(values, 1), _rms(errors, 1), self.whole.rms
        is_zeroed = ~(values + errors).any(1)
        is_held = size > max(thresholds.FLOAT32_STEP * min(whole, 1), self.tolerance.flushed(whole))
        # A function's tail has one sign, and may be off by one rounding of 1.
        is_tail = np.abs(np.sign(values).sum(1)) == values.shape[1]
        is_tail &= self._are_probabilities | (np.abs(errors).max(1) <= self.tolerance.step)
        is_far = (columns <= thresholds.QUANTITIES) & (error > thresholds.WEAK_COLUMN_ERROR * size)
        is_lost: Array = (is_far | is_zeroed) & is_held & ~is_tail
        return is_lost & (error > self.tolerance.flushed(whole))

    def fields(self) -> str | None:
        """Judge each of a few quantities, such as pressure and temperature, about its own mean."""
        shape, step = self.values.shape, self.tolerance.step
        for axis, others in _slicings(shape):
            count = shape[axis]
            is_few = self.whole_shape[axis] <= thresholds.QUANTITIES  # a slab may hold fewer
            if not is_few or self.values.size < thresholds.COLUMN_LENGTH * count:
                continue
            mean, spread = self.values.mean(others), self.values.std(others)
            error, rounding = _rms(self.error, others), step * np.abs(mean)
            least = thresholds.ROUNDINGS_OF_A_MEAN * np.maximum(rounding, self.faint)
            is_lost = (spread > rounding) & (error > np.maximum(self.allowed * spread, least))
            if (is_lost := is_lost & (np.abs(mean) > thresholds.DWARFS * spread)).any():
                worst = int(is_lost.argmax())
                return Message(
                    "judge.field_about_mean", index=self.box[axis].start + worst, axis=axis,
                    mean=mean[worst], error=error[worst] / spread[worst],
                )  # fmt: skip
        return None

    def labels(self) -> str | None:
        """Require whole numbers to be equal. They are classes or indices, so near is not enough."""
        is_whole = (self.reference == np.rint(self.reference)) & (
            self.actual == np.rint(self.actual)
        )
        if not is_whole.any():
            return None
        # Large values are whole by rounding alone, which moves each side by up to one step.
        reach = self.tolerance.step * (np.abs(self.reference) + np.abs(self.actual))
        is_wrong = np.abs(self.error) > reach
        for axis, others in [(-1, None), *_slicings(is_whole.shape)]:
            wrong = np.atleast_1d(is_whole.all(others) & is_wrong.any(others))
            if wrong.any() and axis < 0:
                return Message("judge.unequal", wrong=is_wrong.sum(), count=is_wrong.size)
            if wrong.any():
                index = self.box[axis].start + int(wrong.argmax())
                return Message("judge.labels", index=index, axis=axis)
        return None

    def decisions(self) -> str | None:
        """Require the same best class of each sample, where the reference's margin was clear."""
        shape = self.reference.shape
        if len(shape) == 4 and min(shape[1:3]) > 1 and shape[3] == 1:
            return None  # the rows of a picture with one channel
        width = (layouts.squeezed(shape) or (1,))[-1]
        ours, theirs = (x.reshape(-1, width) for x in (self.values + self.error, self.values))
        chosen = np.take_along_axis(theirs, ours.argmax(1)[:, None], 1)[:, 0]
        margins = theirs.max(1) - chosen
        rounding = thresholds.FLOORS * np.maximum(self.tolerance.step * np.abs(chosen), self.faint)
        # Error is about even, but a value that stands far out has more. So has its rival.
        each = self.tolerance.error * (theirs.max(1) - theirs.mean(1))
        clear = np.maximum(self.allowed * theirs.std(1), each + each)
        changed = margins > np.maximum(clear, rounding)
        if not changed.any():
            return None
        return Message("judge.top_class", wrong=changed.sum(), count=changed.size)


def _rms(values: Array, axes: int | _Axes) -> Array:
    found: Array = np.sqrt(np.square(values).mean(axes))
    return found


def _as_rows(values: Array, axis: int, places: Array) -> Array:
    """One row for each of these slices, in float64 so that tiny squares fit."""
    return np.moveaxis(values, axis, 0)[places].reshape(len(places), -1).astype(np.float64)


def _fill(actual: Array, reference: Array, tolerance: Tolerance) -> Array | None:
    """Where NaN and inf lie, and a fill value that dwarfs the rest and is right on the device."""
    is_odd = ~(np.isfinite(reference) & np.isfinite(actual))
    finite = np.where(is_odd, 0, reference) if is_odd.any() else reference
    for extreme in (finite.min(), finite.max()):
        is_fill = finite == extreme
        if extreme and np.count_nonzero(is_fill) > 1:
            rest = np.abs(finite[~is_fill & (np.abs(finite) < abs(extreme))]).max(initial=0)
            if 0 < thresholds.DWARFS * rest < abs(extreme):
                is_odd |= is_fill & (np.abs(actual - extreme) <= tolerance.error * abs(extreme))
    return is_odd if is_odd.any() else None


def _slicings(shape: tuple[int, ...]) -> list[tuple[int, _Axes]]:
    """Each axis whose slices can be judged, with the other axes.

    Among many short slices, some are small by chance. A few, such as a box's fields, are not.
    """
    axes, size, length = range(len(shape)), math.prod(shape), thresholds.COLUMN_LENGTH
    long = (axis for axis in axes if 1 < shape[axis] < size)
    judged = (axis for axis in long if shape[axis] <= max(size // length, length))
    return [(axis, tuple(other for other in axes if other != axis)) for axis in judged]
