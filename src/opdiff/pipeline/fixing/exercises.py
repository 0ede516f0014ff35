"""Inputs for the search, and other inputs to confirm its result."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.devices.protocol import Arrays
from opdiff.emulation.random_inputs import random_inputs
from opdiff.pipeline.fixing.trials import Exercise
from opdiff.pipeline.on_device.judging import same_bits
from opdiff.pipeline.on_device.subject import Subject, reference_outputs

_MADE = 2  # new samples for each confirmation
_NOISE = 0.05  # of each value
_LONGEST_RECORD = 4  # a shorter axis holds colours or a box's corners, which keep their order


def given_exercises(subject: Subject, worst: int) -> tuple[list[Exercise], list[Exercise]]:
    """Those for the search, the worst first; and every second of the rest, which are held back."""
    samples = [subject.samples[worst], *subject.samples[:worst], *subject.samples[worst + 1 :]]
    exercises = [Exercise(each, reference_outputs(subject.model, each)) for each in samples]
    return exercises[::2], exercises[1::2]


def new_exercises(subject: Subject, like: Exercise, round_: int) -> Iterator[Exercise]:
    """Samples like this one. The reference must take them, and stay as finite as it was."""
    for number in range(_MADE):
        for is_moved in (True, False):
            inputs = _varied(subject, like.inputs, [round_, number], is_moved)
            with suppress(OpdiffError):
                expected = reference_outputs(subject.model, inputs)
                if _has_nan(expected) <= _has_nan(like.expected) and not same_bits(
                    inputs, like.inputs
                ):
                    yield Exercise(inputs, expected)
                    break


def _varied(subject: Subject, inputs: Arrays, seed: list[int], is_moved: bool) -> Arrays:
    """Seeded inputs are drawn again. Small ones beside large ones are settings, and stay."""
    rng = np.random.default_rng(seed)
    share, shapes = rng.uniform(0.1, 0.9), {name: x.shape for name, x in inputs.items()}
    given = {name: x for name, x in inputs.items() if name not in subject.seeded}
    drawn = random_inputs(subject.model.inputs, given, shapes, int(rng.integers(1 << 31)))
    least = min(thresholds.TELLING, max((x.size for x in inputs.values()), default=0))
    for name, x in given.items():
        if x.size >= least and x.size:
            given[name] = _noisy(_rolled(x, share) if is_moved else x, rng)
    return {name: (given | drawn)[name] for name in inputs}


def _rolled(x: Array, share: float) -> Array:
    """All inputs move by the same share, so tokens stay with their mask."""
    for axis, length in enumerate(x.shape):
        if length > _LONGEST_RECORD:
            x = np.roll(x, max(int(share * length), 1), axis)
    return x


def _noisy(x: Array, rng: np.random.Generator) -> Array:
    """Zeros, signs and the range stay. Whole numbers may be codes, and stay too."""
    if x.dtype.kind != "f" or (x == np.round(x)).all():
        return x
    noisy = x * (1 + _NOISE * rng.uniform(-1, 1, x.shape))
    return np.asarray(noisy.clip(np.nanmin(x), np.nanmax(x)) if x.size > 1 else noisy, x.dtype)


def _has_nan(outputs: Arrays) -> bool:
    return not all(np.isfinite(each).all() for each in outputs.values())
