"""Is each row right but for a number or two that it shares, as a norm's mean or a Softmax's sum?"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opdiff.causes.probe import Guess, Probe, sampled, some
from opdiff.causes.questions.functions import fit_line
from opdiff.causes.questions.sums import weighing
from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait


class _NormedRows(NamedTuple):
    """A norm's input in rows, with the mean and the variance that each side took for each row."""

    x: Array
    mean: Array
    variance: Array
    our_mean: Array
    our_variance: Array
    predicted: Array


def _solved_norm(probe: Probe, by_plane: bool) -> _NormedRows | None:
    """Its rows are the planes of a picture, or the last axis with a weight for each column."""
    shape, first = probe.actual.shape, 2 if by_plane else -1
    is_norm = probe.traits & Trait.NORMALISES and probe.inputs
    if not is_norm or shape[first:] != probe.view.shape[first:]:
        return None
    x, length = probe.aligned(probe.inputs[0].actual), math.prod(shape[first:])
    if x is None or min(length, x.size // length) <= thresholds.FIT_BY_CHANCE:
        return None  # too few rows to fit its weights, or columns to fit a gain
    x, actual, expected = (y.reshape(-1, length) for y in (x, probe.actual, probe.expected))
    mean = np.zeros(len(x), x.dtype) if probe.traits & Trait.UNCENTRED else x.mean(1)
    variance = np.square(x - mean[:, None]).mean(1) + np.finfo(np.float32).tiny
    standard = (x - mean[:, None]) / np.sqrt(variance[:, None])
    if by_plane:
        weight, bias = (y[:, None] for y in fit_line(expected, standard))
    else:
        weight, bias = fit_line(expected.T, standard.T)
    gain, offset = fit_line((actual - bias) / weight, standard)
    predicted = (gain[:, None] * standard + offset[:, None]) * weight + bias
    # NaN is the root of a variance that came out negative.
    predicted = np.where(np.isnan(gain[:, None]), actual, predicted).reshape(shape)
    ours = mean - offset / gain * np.sqrt(variance), np.nan_to_num(variance / gain**2)
    return _NormedRows(x, mean, variance, *ours, predicted)


def one_pass_variance(probe: Probe) -> Iterator[Guess]:
    """A norm's variance is off by no more than the rounding of its squares."""
    if not (norm := _solved_norm(probe, bool(probe.traits & Trait.BY_PLANE))):
        return
    step = max(probe.view.tensor.dtype.roundoff, thresholds.FLOAT32_STEP)
    lost = thresholds.SLIGHT_STEPS * step * np.square(norm.x).mean(1)
    is_within = np.abs(norm.our_variance - norm.variance) <= lost
    # Only beside a large mean is this more than the operator's usual rounding.
    if is_within.all() and np.median(lost / norm.variance) > probe.noise.error:
        ratio = np.median(np.abs(norm.mean) / np.sqrt(norm.variance))
        yield Guess("cancellation", Message("evidence.one_pass", ratio=ratio), norm.predicted)


def other_statistics(probe: Probe) -> Iterator[Guess]:
    """A norm takes another mean or variance, and does all else rightly."""
    if not (np.isfinite(probe.actual).all() and probe.actual[probe.wrong].any()):
        return
    for by_plane in (True,) if probe.traits & Trait.BY_PLANE else (False, True):
        norm = _solved_norm(probe, by_plane)
        if not (norm and np.isfinite(norm.our_mean).all()):
            continue
        if probe.is_near(probe.actual, norm.predicted):
            # A group's statistics are not those of one of its planes.
            is_grouped = by_plane and not probe.traits & Trait.BY_PLANE
            said = Message("evidence.plane_statistics") if is_grouped else _in_words(probe, norm)
            yield Guess("variant", said, norm.predicted)
            return


def _in_words(probe: Probe, norm: _NormedRows) -> str:
    """The worst row's figures, after the terms that the device's statistics see, if those show."""
    x, mean, variance, our_mean, our_variance, _ = norm
    squares, spread, length = np.square(x - our_mean[:, None]), np.sqrt(variance), x.shape[1]
    of_mean = x / length, our_mean - mean, probe.allowed(spread)
    of_variance = squares / length, our_variance - squares.mean(1), probe.allowed(our_variance)
    reason = ""
    if mean.any() and (found := weighing(*of_mean)):
        reason = Message("evidence.of_mean", weights=found.said)
    elif found := weighing(*of_variance):
        reason = Message("evidence.of_variance", weights=found.said)
    row = ((np.abs(our_mean - mean) + np.abs(np.sqrt(our_variance) - spread)) / spread).argmax()
    figures = Message(
        "evidence.statistics", our_mean=our_mean[row], mean=mean[row],
        our_variance=our_variance[row], variance=variance[row],
    )  # fmt: skip
    return sentences(reason, figures)


def softmax_axes(probe: Probe) -> Iterator[Guess]:
    """A Softmax, or its logarithm, takes its sum over other axes."""
    is_softmax = probe.traits & Trait.IGNORES_MASK and probe.inputs and probe.is_whole
    if not is_softmax or (x := probe.aligned(probe.inputs[0].actual)) is None:
        return
    for axes in [
        *((a,) for a in range(x.ndim)),
        *(tuple(range(a, x.ndim)) for a in range(x.ndim - 1)),
    ]:
        shifted = x - x.max(axes, keepdims=True)
        logarithm = shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))
        predicted = logarithm if probe.expected.min() < 0 else np.exp(logarithm)
        if np.ptp(predicted) and probe.is_near(sampled(probe.actual), sampled(predicted)):
            yield Guess("variant", Message("evidence.softmax_axes", axes=axes), predicted)


def shared_number(probe: Probe) -> Iterator[Guess]:
    """Each row, or each block of it, has one gain or offset: a wrong divisor, or a lost carry."""
    if not np.isfinite(probe.actual - probe.expected).all():
        return
    for axis, is_gain in itertools.product(reversed(range(probe.actual.ndim)), (True, False)):
        sides = [np.moveaxis(x, axis, -1) for x in (probe.actual, probe.expected)]
        actual, expected = (x.reshape(-1, x.shape[-1]) for x in sides)
        starts = _block_starts(probe, actual, expected, is_gain)
        lengths = np.diff(starts, append=actual.shape[1])
        if lengths.min() <= thresholds.FIT_BY_CHANCE:
            continue
        basis = expected.astype(np.float64) if is_gain else np.ones(expected.shape)
        along, size = (np.add.reduceat(basis * x, starts, 1) for x in (actual - expected, basis))
        numbers = np.nan_to_num(along / size)
        if is_gain and numbers.min() + 1 <= probe.noise.error:  # a block that is lost has no gain
            continue
        predicted = (expected + basis * numbers.repeat(lengths, 1)).reshape(sides[0].shape)
        is_softmax = is_gain and probe.traits & Trait.IGNORES_MASK and len(starts) == 1
        divisors = 1 / (1 + numbers[:, 0])
        found = is_softmax and weighing(basis, divisors - 1, probe.allowed(divisors))
        worst = np.argsort(-np.abs(numbers).max(1))
        shown = numbers[worst[0]] if len(starts) > 1 else numbers[worst, 0]
        part = (
            Message("evidence.blocks", starts=starts) if starts.any() else Message("evidence.row")
        )
        said = {"part": part, "axis": axis, "numbers": some(shown.round(3) + is_gain)}
        undoing = Message("evidence.shared_gain" if is_gain else "evidence.shared_offset", **said)
        reason = Message("evidence.of_divisor", weights=found.said) if found else ""
        yield Guess("variant", sentences(reason, undoing), np.moveaxis(predicted, -1, axis))


def _block_starts(probe: Probe, actual: Array, expected: Array, is_gain: bool) -> Array:
    """Where the gain, or the offset, changes from one column to the next."""
    if is_gain:
        one, other = actual[:, 1:] * expected[:, :-1], actual[:, :-1] * expected[:, 1:]
        jumps, sizes = one - other, other
    else:
        jumps, sizes = np.diff(actual - expected), (np.abs(actual) + np.abs(expected))[:, 1:]
    is_jump = np.linalg.norm(jumps, axis=0) > probe.noise.error * np.linalg.norm(sizes, axis=0)
    return np.flatnonzero([True, *is_jump])
