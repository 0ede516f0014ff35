"""Is it wrong just where a value leaves a narrow type's range: its result, or a value inside?"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from opdiff.causes.probe import LARGEST_WHOLE, RARE, Guess, Probe, with_kept_axes
from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import FLOAT16, FLOAT32, Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.view import View


def _margin(probe: Probe, limit: float) -> float:
    """Noise can carry a value across `limit` from this far."""
    return min(probe.noise.peak * (limit + probe.size), limit / 2)


def overflow(probe: Probe) -> Iterator[Guess]:
    dtype, sizes = probe.narrow_type, np.abs(probe.expected)
    if not np.any(sizes > dtype.largest):
        return
    is_stuck = (np.abs(probe.actual) == dtype.largest) | ~np.isfinite(probe.actual)
    beyond = is_stuck & (sizes > dtype.largest - _margin(probe, dtype.largest))
    if beyond.any():
        undoing = Message(
            "evidence.overflow", largest=sizes[beyond].max(), limit=dtype.largest, dtype=dtype,
            count=np.count_nonzero(beyond),
        )  # fmt: skip
        yield Guess("overflow", undoing, probe.setting_aside(beyond))


def underflow(probe: Probe) -> Iterator[Guess]:
    dtype, actual = probe.narrow_type, probe.actual
    # Beside larger values, what the subnormal ones lose is within the noise.
    if not 0 < probe.size * probe.noise.bias < (least := dtype.least_normal):
        return
    undoing = Message("evidence.least_step", size=probe.size, dtype=dtype)
    yield Guess("underflow", undoing, probe.within(dtype.smallest / 2))
    if not actual[np.abs(actual) < least].any():
        flushed = (actual == 0) & (np.abs(probe.expected) < least + _margin(probe, least))
        undoing = Message("evidence.flushed", size=probe.size)
        yield Guess("underflow", undoing, np.where(flushed, 0, probe.expected))


def range_inside(probe: Probe) -> Iterator[Guess]:
    """What such a kernel gives differs from chip to chip. Where it goes wrong does not."""
    is_lost = not np.isfinite(probe.actual[probe.wrong]).any()
    for name, sizes in _inner_sizes(probe, is_lost) if probe.wrong.any() else ():
        wrong = (
            probe.wrong if sizes.shape == probe.wrong.shape else probe.wrong.any(-1, keepdims=True)
        )
        for dtype in (FLOAT32, FLOAT16):
            beyond = sizes > dtype.largest
            # Where nearly all is beyond the limit, only NaN or inf shows that it matters.
            is_shown = is_lost or beyond.mean() ** np.count_nonzero(wrong) < RARE
            if beyond.any() and is_shown and np.mean(wrong, where=beyond) > thresholds.MAJORITY:
                undoing = Message(
                    "evidence.inner_overflow", name=name, dtype=dtype, limit=dtype.largest,
                    share=beyond.mean(),
                )  # fmt: skip
                near = sizes > dtype.largest / thresholds.NEAR_LIMIT
                yield Guess("hidden_overflow", undoing, probe.setting_aside(near))


def _inner_sizes(probe: Probe, is_lost: bool) -> Iterator[tuple[str, Array]]:
    """What a fusion's nodes and the textbook formula hold: for each element, or for each row."""
    for name, view in probe.inner.items():
        if (values := probe.aligned(view)) is not None and np.isfinite(values).all():
            yield name, np.abs(values).max(-1, keepdims=True)
    if not probe.inputs:
        return
    source = probe.inputs[0].actual
    if probe.traits & Trait.NORMALISES and (x := probe.aligned(source)) is not None:
        yield "(x-mean)^2", np.square(x - x.mean(-1, keepdims=True)).max(-1, keepdims=True)
    # NaN or inf that starts just at a type's limit shows what is inside, whatever the operator is.
    if not (is_lost or probe.traits & (Trait.EXPONENTIAL | Trait.NEAR_ONE | Trait.HIDES_EXP)):
        return
    if (x := probe.aligned(source)) is None and (x := _largest_terms(probe, source)) is None:
        return
    for factor, name in ((1, "x"), (-1, "-x"), (2, "2x"), (-2, "-2x")):
        if probe.traits & Trait.IGNORES_MASK:  # a Softmax: one such value spoils its row
            yield f"exp({name})", np.exp(factor * x.max(-1, keepdims=True))
        else:
            yield f"exp({name})", np.exp(factor * x)
    for power in (2, 3) if is_lost else ():
        yield f"|x|^{power}", np.abs(x) ** power
    if probe.traits & Trait.HIDES_EXP:  # the result is a logarithm
        yield "1 / exp(result)", np.exp(-probe.expected)


def _largest_terms(probe: Probe, source: View) -> Array | None:
    """For each element of a reduction."""
    kept = with_kept_axes(probe.view.shape, source.shape)
    if not (kept and probe.is_whole and source.tensor.size <= LARGEST_WHOLE):
        return None
    x = boxes.read(source, boxes.whole(source.shape))
    x = x.max(tuple(np.flatnonzero(np.not_equal(kept, source.shape))), initial=-np.inf)
    return x.reshape(probe.actual.shape) if x.size == probe.actual.size else None


def tiny_inputs(probe: Probe) -> Iterator[Guess]:
    """Log, Div and Rsqrt blow up what their input lost."""
    for each in () if probe.own else probe.inputs:
        if each.actual.tensor.dtype is FLOAT16 and (x := probe.aligned(each.reference)) is not None:
            tiny = (x != 0) & (np.abs(x) < FLOAT16.least_normal)
            if tiny.any() and not tiny.all():
                undoing = Message("evidence.tiny_inputs", count=tiny.sum())
                yield Guess("underflow", undoing, probe.setting_aside(tiny))
