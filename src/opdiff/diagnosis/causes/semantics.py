"""Hypotheses under which the device computed something else, tested by computing that too."""

import math
from collections.abc import Iterator

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message, sentences
from opdiff.diagnosis.causes.probe import Guess, Probe
from opdiff.diagnosis.causes.values import fit_line


def other_meaning(probe: Probe) -> Iterator[Guess]:
    from opdiff.replay.variants.search import matches

    if own := probe.own:
        for cause, change, left in matches(
            own.replay, probe.view, own.arithmetic, own.weight.worst
        ):
            if cause == "variant" and probe.nan_maker and own.error == math.inf:
                continue  # many changes let an input's NaN through, and `leak` says more
            undoing = Message("evidence.replaying", change=change)
            stated = Message("evidence.against", error=own.error) if own.error < math.inf else ""
            yield Guess(cause, sentences(stated, undoing), None, left)


def larger_epsilon(probe: Probe) -> Iterator[Guess]:
    """A LayerNorm's weights may not be dumped, but its input and the reference imply them."""
    from opdiff.replay.variants.search import best_fit

    shape = probe.view.shape
    if probe.own or not probe.normalises or not probe.sources or len(shape) < 2:
        return
    source, width = probe.sources[0], shape[-1]
    if source.shape != shape or probe.actual.shape[-1] != width:
        return
    x, actual, expected = (
        each.reshape(-1, width)
        for each in (boxes.read(source, probe.box), probe.actual, probe.expected)
    )
    if 2 * len(x) < thresholds.TELLING:  # too few to fit a weight and a bias for each channel
        return
    variance = x.var(1, keepdims=True) + np.finfo(np.float32).tiny
    _, bias = fit_line(expected.T, ((x - x.mean(1, keepdims=True)) / np.sqrt(variance)).T)

    def with_epsilon(epsilon: float, rows: slice) -> Array:
        return (expected[rows] - bias) * np.sqrt(variance[rows] / (variance[rows] + epsilon)) + bias

    some = slice(None, None, len(x) // thresholds.TELLING or 1)
    epsilon = best_fit(lambda value: with_epsilon(value, some) - actual[some], 1e-12)
    predicted = with_epsilon(epsilon, slice(None)).reshape(probe.actual.shape)
    yield Guess("epsilon", Message("evidence.larger_epsilon", epsilon=epsilon), predicted)
