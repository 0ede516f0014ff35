"""Is one side a pointwise function of the other, or of the operator's input?"""

from collections.abc import Callable, Iterator

import numpy as np

from opdiff.causes.probe import RARE, Guess, Probe, sampled, some
from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message

_FITTED = 2048  # elements of each channel; it bounds the cost
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "abs": np.abs,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
}


def fit_line(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Least-squares gain and offset along the last axis."""
    centred = expected - expected.mean(-1, keepdims=True)
    spread = (centred * centred).sum(-1)
    gain = np.where(spread > 0, (centred * actual).sum(-1) / spread, 1)
    return gain, actual.mean(-1) - gain * expected.mean(-1)


def clipping(probe: Probe) -> Iterator[Guess]:
    low, high = probe.actual.min(), probe.actual.max()
    slack = probe.noise.error * max(-low, high)
    cuts = [Message("evidence.below", limit=low)] * bool(probe.expected.min() < low - slack)
    cuts += [Message("evidence.above", limit=high)] * bool(probe.expected.max() > high + slack)
    is_told = cuts and low < high and probe.actual.size > thresholds.FIT_BY_CHANCE
    if is_told and probe.is_near(probe.sample[0], probe.sample[1].clip(low, high)):
        undoing = Message("evidence.clipped", cuts=cuts)
        yield Guess("clipping", undoing, probe.expected.clip(low, high))


def one_sided(probe: Probe) -> Iterator[Guess]:
    """Rounding down, up or towards zero: an error of one sign, in proportion to each value."""
    actual, expected = (x.astype(np.float64) for x in probe.sample)
    if not (own := probe.own) or expected.size < thresholds.TELLING or not probe.is_float:
        return
    # The relative error of the positive values, and of the negative ones.
    above, below = (
        float((actual - expected)[side] @ expected[side] / (expected[side] @ expected[side] or 1))
        for side in (expected > 0, expected < 0)
    )
    size = max(abs(above), abs(below))
    is_slight = own.error <= thresholds.SLIGHT_STEPS * own.step
    # Any gain away from zero is a wrong gain.
    if is_slight and size <= thresholds.LEANING_STEPS * own.step and min(above, below) < 0:
        way = Message("evidence.up") if above > 0 else Message("evidence.down")
        way = Message("evidence.to_zero") if max(above, below) < 0 else way
        predicted = probe.expected * (1 + np.where(probe.expected > 0, above, below))
        yield Guess("biased_rounding", Message("evidence.one_sided", way=way, size=size), predicted)


def line(probe: Probe) -> Iterator[Guess]:
    """An offset or a gain alone comes first. A few indices fit either by chance."""
    actual, expected = (x.astype(np.float64) for x in probe.sample)
    is_few = expected.size < thresholds.TELLING and not probe.is_float
    if is_few or not (expected.any() and np.ptp(actual)):
        return
    gain, offset = (
        float(actual @ expected / (expected @ expected)),
        float(np.mean(actual - expected)),
    )
    fits = [
        (gain, 0.0, Message("evidence.gain", gain=gain)),
        (1.0, offset, Message("evidence.offset", offset=offset)),
    ]
    if expected.size > thresholds.FIT_BY_CHANCE:
        gain, offset = map(float, fit_line(actual, expected))
        fits.append((gain, offset, Message("evidence.affine", offset=offset, gain=gain)))
    for gain, offset, undoing in fits:
        # No scale is negative, and a variant of the replay can say what is.
        if (gain > 0 or not probe.own) and probe.is_near(actual, gain * expected + offset):
            if gain != 1 and offset and _bends(probe):
                return
            predicted = np.float32(gain) * probe.expected + np.float32(offset)
            yield Guess(_cause_of_line(probe, gain, offset), undoing, predicted)


def _bends(probe: Probe) -> bool:
    """Over a narrow range any curve is nearly a line, but a parabola then fits clearly better."""
    actual, expected = (x[:: x.size // _FITTED | 1].astype(np.float64) for x in probe.sample)
    if np.unique(expected).size < thresholds.TELLING:
        return False
    powers = np.vander((expected - expected.mean()) / expected.std(), 3)
    bent, straight = (
        np.linalg.lstsq(x, actual, rcond=None)[1].sum() for x in (powers, powers[:, 1:])
    )
    return bool(bent < thresholds.UNEXPLAINED_SHARE * straight)


def line_per_channel(probe: Probe) -> Iterator[Guess]:
    for axis in probe.channel_axes:
        count = probe.actual.shape[axis]
        if not 1 < count <= probe.actual.size // thresholds.TELLING:
            continue
        stride = max(probe.actual.size // count // _FITTED, 1) | 1
        actual, expected = (
            np.moveaxis(x, axis, 0).reshape(count, -1)[:, ::stride].astype(np.float64)
            for x in (probe.actual, probe.expected)
        )
        gains, offsets = fit_line(actual, expected)
        # A few odd channels are a fault of those channels, and a flat channel is a lost one.
        odd = np.abs(gains - 1) * probe.size + np.abs(offsets) > probe.noise.bias * probe.size
        is_flat = (np.ptp(actual, axis=1) == 0) & (np.ptp(expected, axis=1) > 0)
        fits = probe.is_near(gains[:, None] * expected + offsets[:, None], actual)
        is_told = odd.mean() > thresholds.MAJORITY and np.ptp(actual) and not is_flat.any()
        if fits and is_told and not _bends(probe):
            undoing = Message(
                "evidence.per_channel", gains=some(gains), offsets=some(offsets), axis=axis
            )
            predicted = np.moveaxis(probe.expected, axis, -1) * np.float32(gains) + np.float32(
                offsets
            )
            cause = _cause_of_line(probe, gains, offsets)
            yield Guess(cause, undoing, np.moveaxis(predicted, -1, axis), is_final=False)


def _cause_of_line(probe: Probe, gain: Array | float, offset: Array | float) -> str:
    if probe.is_model_input:
        return "normalisation"
    is_shift = np.any(offset) and np.abs(gain - 1).max() <= probe.noise.bias
    return "variant" if np.median(gain) < 0 else "offset" if is_shift else "scale"


def one_step_more_or_less(probe: Probe) -> Iterator[Guess]:
    """The device applies a function that the reference does not, or leaves one out."""
    actual, expected = probe.sample
    if actual.size <= thresholds.FIT_BY_CHANCE or not (np.ptp(actual) and np.ptp(expected)):
        return
    low, high = probe.expected.min(), probe.expected.max()
    functions = {**_FUNCTIONS, f"clip[{low:.4g}, {high:.4g}]": lambda x: x.clip(low, high)}
    for name, function in functions.items():
        if probe.is_near(actual, function(expected)):
            yield Guess("variant", Message("evidence.applied", name=name), function(probe.expected))
        # What is cut off must be common, or a few wild values would pass for a missing limit.
        elif probe.is_near(function(actual), expected) and np.isfinite(probe.actual).all():
            is_limit = np.isin(probe.expected[probe.wrong], (low, high))
            if not is_limit.any() or is_limit.sum() >= thresholds.TELLING:
                left = function(probe.actual) - probe.expected
                yield Guess(
                    "variant", Message("evidence.not_applied", name=name), probe.actual - left
                )


def some_inputs(probe: Probe) -> Iterator[Guess]:
    """It is wrong for all of one range of an input's values, and for no others."""
    count = np.count_nonzero(wrong := probe.wrong)
    telling = wrong | (probe.expected != 0)  # a fault cannot show where both sides are zero
    for slot, each in enumerate(probe.inputs if 0 < count < wrong.size else ()):
        if (x := probe.aligned(each.actual)) is None:
            continue
        for name, values in ((f"x{slot}", x), (f"|x{slot}|", np.abs(x))):
            low, high = values[wrong].min(), values[wrong].max()
            inside = (values >= low) & (values <= high)
            is_all = count > (1 - thresholds.RIGHT_AMID_WRONG) * np.count_nonzero(inside)
            # Any two elements span a range, and equal ones in a row may be one lost block.
            is_chance = inside.mean(where=telling) ** max(count - 2, 0) > RARE
            if is_all and not is_chance and np.count_nonzero(np.diff(wrong.reshape(-1))) > 2:
                worst = np.unravel_index(np.where(wrong, probe.local_error, 0).argmax(), x.shape)
                undoing = Message(
                    "evidence.some_inputs", name=name, slot=slot, low=low, high=high, count=count,
                    x=x[worst], actual=probe.actual[worst], expected=probe.expected[worst],
                )  # fmt: skip
                yield Guess("variant", undoing, probe.setting_aside(inside))


def another_curve(probe: Probe) -> Iterator[Guess]:
    """Both sides are functions of the input, element by element, and not the same one."""
    x = probe.aligned(probe.inputs[0].actual) if probe.inputs and probe.own else None
    if x is None or np.unique(sampled(x)).size < thresholds.TELLING:
        return
    error = (probe.actual - probe.expected).reshape(-1)
    # In the order of the inputs, noise jumps about, and a curve moves by less than its size.
    along = sampled(error)[np.argsort(sampled(x))]
    if not np.median(np.abs(np.diff(along))) * thresholds.CLEARLY < np.median(np.abs(along)):
        return
    error = error[order := np.argsort(x, None)]
    # Each error must lie among its neighbours', or beyond them by no more than they differ.
    padded = np.pad(error, 2, constant_values=(-np.abs(error).max(), np.abs(error).max()))
    beside = np.stack([padded[start:][: error.size] for start in (0, 1, 3, 4)])
    curve, spread = np.empty_like(error), np.ptp(beside, axis=0)
    curve[order] = error.clip(beside.min(0) - spread, beside.max(0) + spread)
    worst = np.abs(curve).argmax()
    undoing = Message(
        "evidence.curve", x=x.flat[worst], actual=probe.actual.flat[worst],
        expected=probe.expected.flat[worst],
    )  # fmt: skip
    yield Guess("variant", undoing, probe.expected + curve.reshape(x.shape))
