"""Hypotheses under which every value went through the same wrong function."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opdiff.causes.probe import Guess, Probe
from opdiff.core import thresholds
from opdiff.core.dtypes import FLOAT16, Array, DType
from opdiff.core.messages import Message

_FITTED = 2048  # elements of each channel; it bounds the cost


def _narrow_type(probe: Probe) -> DType:
    """A float32 result can have passed through float16 on its way."""
    dtype = probe.view.tensor.dtype
    return dtype if dtype.kind == "float" and dtype.bits < 32 else FLOAT16


def _limited(error: Array, low: float, high: float) -> Array:
    """Unlike `clip`, it lets no NaN through, which a prediction would then seem to explain."""
    return np.fmin(np.fmax(error, np.float32(low)), np.float32(high))


def _rounded(probe: Probe, step: float) -> Array:
    """The expected values, each moved towards the device's by as much as rounding can."""
    return probe.expected + _limited(probe.actual - probe.expected, -step / 2, step / 2)


def _margin(probe: Probe, limit: float) -> float:
    """Noise can carry a value across `limit` from this far."""
    return min(probe.noise.peak * (limit + probe.size), limit / 2)


def overflow(probe: Probe) -> Iterator[Guess]:
    dtype, sizes = _narrow_type(probe), np.abs(probe.expected)
    if not np.any(sizes > dtype.largest):
        return
    is_stuck = (np.abs(probe.actual) == dtype.largest) | ~np.isfinite(probe.actual)
    beyond = is_stuck & (sizes > dtype.largest - _margin(probe, dtype.largest))
    if beyond.any():
        undoing = Message(
            "evidence.overflow", largest=sizes[beyond].max(), limit=dtype.largest, dtype=dtype,
            count=np.count_nonzero(beyond),
        )  # fmt: skip
        yield Guess("overflow", undoing, np.where(beyond, probe.actual, probe.expected))


def underflow(probe: Probe) -> Iterator[Guess]:
    dtype, actual = _narrow_type(probe), probe.actual
    # Beside larger values, what the subnormal ones lose is within the noise.
    if not 0 < probe.size * probe.noise.bias < (least := dtype.least_normal):
        return
    undoing = Message("evidence.least_step", size=probe.size, dtype=dtype)
    yield Guess("underflow", undoing, _rounded(probe, dtype.smallest))
    if not actual[np.abs(actual) < least].any():
        flushed = (actual == 0) & (np.abs(probe.expected) < least + _margin(probe, least))
        undoing = Message("evidence.flushed", size=probe.size)
        yield Guess("underflow", undoing, np.where(flushed, 0, probe.expected))


def clipping(probe: Probe) -> Iterator[Guess]:
    low, high = probe.actual.min(), probe.actual.max()
    slack = probe.noise.error * max(-low, high)
    cuts = [Message("evidence.below", limit=low)] * bool(probe.expected.min() < low - slack)
    cuts += [Message("evidence.above", limit=high)] * bool(probe.expected.max() > high + slack)
    if cuts and low < high and probe.fits_sample(probe.sample[1].clip(low, high)):
        undoing = Message("evidence.clipped", cuts=cuts)
        yield Guess("clipping", undoing, probe.expected.clip(low, high))


def one_sided(probe: Probe) -> Iterator[Guess]:
    """Rounding down, up or towards zero: an error of one sign, in proportion to each value."""
    actual, expected = (x.astype(np.float64) for x in probe.sample)
    if not probe.own or expected.size < thresholds.TELLING or not _is_float(probe):
        return
    # The relative error of the positive values, and of the negative ones.
    above, below = (
        float((actual - expected)[side] @ expected[side] / (expected[side] @ expected[side] or 1))
        for side in (expected > 0, expected < 0)
    )
    size = max(abs(above), abs(below))
    # A rounding or two. More than that is a wrong gain, and so is any gain away from zero.
    if size > 2 * probe.own.step or probe.own.error > thresholds.FLOORS * probe.own.step:
        return
    if min(above, below) < 0:
        way = Message("evidence.up") if above > 0 else Message("evidence.down")
        way = Message("evidence.to_zero") if max(above, below) < 0 else way
        predicted = probe.expected * (1 + np.where(probe.expected > 0, above, below))
        yield Guess("biased_rounding", Message("evidence.one_sided", way=way, size=size), predicted)


def _is_float(probe: Probe) -> bool:
    return probe.view.tensor.dtype.kind == "float"


def affine(probe: Probe) -> Iterator[Guess]:
    """An offset or a gain alone comes first. A few indices fit either by chance."""
    actual, expected = (x.astype(np.float64) for x in probe.sample)
    if not expected.any() or (expected.size < thresholds.TELLING and not _is_float(probe)):
        return
    gain, offset = actual @ expected / (expected @ expected), np.mean(actual - expected)
    fits: list[Any] = [(gain, 0.0), (1.0, offset)]
    if expected.size > thresholds.CHANCE:
        fits.append(tuple(map(float, fit_line(actual, expected))))
    elif expected.size == 1:
        fits = []  # any one value is a multiple of any other
    for gain, offset in fits:
        if gain < 0 and probe.own:
            continue  # no scale is negative, and a variant of the replay can say what is
        if np.ptp(actual) and probe.fits_sample(gain * expected + offset):
            undoing = Message("evidence.affine", offset=offset, gain=gain)
            if gain == 1:
                undoing = Message("evidence.offset", offset=offset)
            elif not offset:
                undoing = Message("evidence.gain", gain=gain)
            cause = "offset" if offset and abs(gain - 1) <= probe.noise.bias else "scale"
            cause = "variant" if gain < 0 else cause
            cause = "normalisation" if probe.is_model_input else cause
            predicted = np.float32(gain) * probe.expected + np.float32(offset)
            yield Guess(cause, undoing, predicted)


def affine_per_channel(probe: Probe) -> Iterator[Guess]:
    shape, letters = probe.actual.shape, probe.view.recipe.letters
    axes = [letters.index("C")] if "C" in letters else []
    # A norm's rows each have a gain of their own, which says nothing of a channel's parameters.
    axes += [min(1, len(shape) - 1)] * (not probe.normalises)
    for axis in dict.fromkeys([*axes, len(shape) - 1]) if shape else ():
        count = shape[axis]
        if not 1 < count <= probe.actual.size // thresholds.TELLING:
            continue
        stride = max(probe.actual.size // count // _FITTED, 1) | 1
        actual, expected = (
            np.moveaxis(x, axis, 0).reshape(count, -1)[:, ::stride].astype(np.float64)
            for x in (probe.actual, probe.expected)
        )
        gains, offsets = fit_line(actual, expected)
        left = np.linalg.norm(actual - gains[:, None] * expected - offsets[:, None])
        # A few odd channels are a fault of those channels, and a flat channel is a lost one.
        odd = np.abs(gains - 1) * probe.size + np.abs(offsets) > probe.noise.bias * probe.size
        if left > probe.noise.error * np.linalg.norm(actual) or odd.mean() <= 0.5:
            continue
        if not np.ptp(actual, axis=1)[np.ptp(expected, axis=1) > 0].all():
            continue
        undoing = Message(
            "evidence.per_channel", gains=_some(gains), offsets=_some(offsets), axis=axis
        )
        along = [count if i == axis else 1 for i in range(len(shape))]
        predicted = probe.expected * np.float32(gains).reshape(along) + np.float32(offsets).reshape(
            along
        )
        cause = "offset" if np.abs(gains - 1).max() <= probe.noise.bias else "scale"
        cause = "variant" if np.median(gains) < 0 else cause
        yield Guess("normalisation" if probe.is_model_input else cause, undoing, predicted)


def _some(values: Array) -> str:
    return ", ".join(f"{x:.4g}" for x in values[:4]) + ", ..." * (len(values) > 4)


def fit_line(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Least-squares gain and offset along the last axis."""
    centred = expected - expected.mean(-1, keepdims=True)
    spread = (centred * centred).sum(-1)
    gain = np.where(spread > 0, (centred * actual).sum(-1) / spread, 1)
    return gain, actual.mean(-1) - gain * expected.mean(-1)


def coarse_step(probe: Probe) -> Iterator[Guess]:
    """The device's values lie on a lattice, each at a point next to what it should be."""
    levels = np.unique(probe.sample[0]).astype(np.float64)
    if not 2 <= levels.size < probe.sample[0].size / 2:
        return
    anchor = np.abs(levels).argmin()
    distances = levels - levels[anchor]
    step = np.abs(np.delete(distances, anchor)).min()
    for reach in (4, 16, 64, 256):  # the step is known only to the stored precision
        points = np.rint(distances / step)
        near = np.abs(points) <= reach
        step = distances[near] @ points[near] / (points[near] @ points[near])
    slack = probe.view.tensor.dtype.roundoff * 2 * np.abs(levels) + step / thresholds.TELLING
    if np.any(np.abs(distances - np.rint(distances / step) * step) > slack):
        return
    # The dtype's own least step is underflow.
    if step <= max(probe.noise.bias * probe.size, _narrow_type(probe).smallest / thresholds.BETTER):
        return
    error = probe.actual - probe.expected
    yield Guess("quantisation_step", Message("evidence.lattice", step=step), _rounded(probe, step))
    if levels.size**2 > thresholds.TELLING:  # within a whole step of very few, any values fit
        for down in (np.float32(1), np.sign(probe.expected)):  # floor, and truncation
            cut = probe.expected + down * _limited(down * error, -step, 0)
            yield Guess("quantisation_step", Message("evidence.lattice_down", step=step), cut)
