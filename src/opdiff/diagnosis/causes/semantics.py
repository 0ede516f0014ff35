"""Hypotheses under which the device computed something else, tested by computing that too."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from opdiff.core import boxes
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.diagnosis.causes.probe import Guess, Probe
from opdiff.diagnosis.causes.values import fit_line
from opdiff.replay.protocol import Declined, Knob

_EXPONENTS = range(-12, 1)
_FEWEST_ROWS = 8  # to fit a weight and a bias for each channel


def other_meaning(probe: Probe) -> Iterator[Guess]:
    if probe.replay is None:
        return
    for knob in probe.replay.knobs():
        with suppress(Declined):
            for value in knob.choices or [_best_number(probe, knob)]:
                if value != knob.stated:
                    predicted = probe.replay.run(probe.box, turned={knob.name: value})
                    yield Guess(knob.cause, _undoing(knob, value), predicted.astype(np.float32))


def larger_epsilon(probe: Probe) -> Iterator[Guess]:
    """A LayerNorm's weights may not be dumped, but its input and the reference imply them."""
    shape = probe.view.shape
    if probe.replay or not probe.normalises or not probe.sources or len(shape) < 2:
        return
    source, width = probe.sources[0], shape[-1]
    if source.shape != shape or probe.actual.shape[-1] != width:
        return
    x, actual, expected = (
        each.reshape(-1, width)
        for each in (boxes.read(source, probe.box), probe.actual, probe.expected)
    )
    if len(x) < _FEWEST_ROWS:
        return
    variance = x.var(1, keepdims=True) + np.finfo(np.float32).tiny
    _, bias = fit_line(expected.T, ((x - x.mean(1, keepdims=True)) / np.sqrt(variance)).T)

    def with_epsilon(epsilon: float, rows: slice) -> Array:
        return (expected[rows] - bias) * np.sqrt(variance[rows] / (variance[rows] + epsilon)) + bias

    some = slice(None, None, len(x) // _FEWEST_ROWS)
    epsilon = _best_fit(lambda epsilon: with_epsilon(epsilon, some) - actual[some])
    predicted = with_epsilon(epsilon, slice(None)).reshape(probe.actual.shape)
    yield Guess("epsilon", Message("evidence.larger_epsilon", epsilon=epsilon), predicted)


def _undoing(knob: Knob, value: object) -> str:
    if knob.cause == "hidden_overflow":
        return Message("evidence.narrow_inside")
    if knob.cause == "epsilon":
        return Message("evidence.epsilon", value=value, stated=knob.stated)
    return Message("evidence.attribute", name=knob.name, value=value, stated=knob.stated)


def _best_number(probe: Probe, knob: Knob) -> float:
    assert probe.replay
    replay, shape = probe.replay, probe.actual.shape
    worst = np.unravel_index(np.nan_to_num(probe.local_error).argmax(), shape)
    part = boxes.slab(shape, [int(i) for i in worst], 1 << 13)
    box = tuple(
        slice(a.start + b.start, a.start + b.stop) for a, b in zip(probe.box, part, strict=True)
    )
    return _best_fit(lambda value: replay.run(box, turned={knob.name: value}) - probe.actual[part])


def _best_fit(errors: Callable[[float], Array]) -> float:
    """The positive number that leaves the least error: its decade first, then by halving."""

    def misfit(exponent: float) -> float:
        return float(np.nan_to_num(np.linalg.norm(errors(10.0**exponent)), nan=math.inf))

    centre: float = min(_EXPONENTS, key=misfit)
    for halvings in range(1, 11):
        centre = min((centre, centre - 0.5**halvings, centre + 0.5**halvings), key=misfit)
    return float(10.0**centre)
