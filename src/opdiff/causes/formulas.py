"""Hypotheses under which a kernel uses the textbook formula, which a narrow type cannot bear.

What such a kernel then gives differs from chip to chip. Where it goes wrong does not.
"""

import math
from collections.abc import Iterator

import numpy as np

from opdiff.causes.probe import Guess, Probe
from opdiff.causes.values import fit_line
from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits


def _input(probe: Probe) -> Array | None:
    """The first input, if it lines up with the result."""
    source = next(iter(probe.sources), None)
    return boxes.read(source, probe.box) if source and source.shape == probe.view.shape else None


def overflowing_exp(probe: Probe) -> Iterator[Guess]:
    """Softmax, Softplus, Tanh and the like are wrong just where exp(x) or exp(2x) is too large."""
    kind = traits(probe.op_type)
    if (
        not kind & (Trait.EXPONENTIAL | Trait.NEAR_ONE)
        or (x := _input(probe)) is None
        or not x.ndim
    ):
        return
    wrong = ~(probe.local_error <= probe.noise.peak)
    if kind & Trait.IGNORES_MASK:  # one such value spoils its row
        x, wrong = x.max(-1, keepdims=True), wrong.max(-1, keepdims=True)
    for factor in (1, -1, 2, -2):
        beyond = factor * x > math.log(FLOAT16.largest)
        if 2 * np.count_nonzero(wrong[beyond]) > np.count_nonzero(beyond) and not beyond.all():
            limit = math.log(FLOAT16.largest) / factor
            undoing = Message("evidence.exp_overflow", limit=limit)
            yield Guess("hidden_overflow", undoing, np.where(beyond, probe.actual, probe.expected))


def one_pass_variance(probe: Probe) -> Iterator[Guess]:
    """Each row's variance is off by no more than the rounding of its squares' mean."""
    shape = probe.view.shape
    if not probe.normalises or len(shape) < 2 or probe.actual.shape[-1] != shape[-1]:
        return
    if (x := _input(probe)) is None or 2 * x.size < thresholds.TELLING * shape[-1]:
        return  # too few rows to fit its weights
    x, actual, expected = (y.reshape(-1, shape[-1]) for y in (x, probe.actual, probe.expected))
    variance = x.var(1, keepdims=True) + np.finfo(np.float32).tiny
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(variance)
    weight, bias = fit_line(expected.T, standard.T)
    step = max(probe.view.tensor.dtype.roundoff, thresholds.FLOAT32_STEP)
    lost = thresholds.FLOORS * step * np.square(x).mean(1, keepdims=True)
    gain, offset = (y[:, None] for y in fit_line((actual - bias) / weight, standard))
    is_nan = np.isnan(gain)  # the root of a variance that came out negative
    is_within = np.abs(np.where(is_nan, 0, variance / gain**2) - variance) <= lost
    # Only beside a large mean is this more than the operator's usual rounding.
    if is_within.all() and np.median(lost / variance) > probe.noise.error:
        predicted = np.where(is_nan, actual, (gain * standard + offset) * weight + bias)
        undoing = Message("evidence.one_pass", ratio=np.median(abs(x.mean(1)) / x.std(1)))
        yield Guess("cancellation", undoing, predicted.reshape(probe.actual.shape))
