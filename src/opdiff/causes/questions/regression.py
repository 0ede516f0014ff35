"""Regress each side on the operator's inputs: which of them does it add up, and by what weights?"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from opdiff.causes.probe import PROBED, Guess, Probe, sampled, some, with_kept_axes
from opdiff.causes.questions import weights
from opdiff.causes.questions.functions import fit_line
from opdiff.core import boxes, thresholds
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait

# These bound the cost. They decide nothing.
_MOST_WORK = 1 << 27  # products, for one plane of the fitted axes
_FITTED, _FITTED_IN_ROUNDS = 1 << 17, 1 << 14  # elements: for one axis, and for several
_ROUNDS, _PROGRESS = 64, 0.99  # a fit stops when a round leaves this share of the error
_REACHES = (5, 8, 256)  # places that one index may read: its neighbours, or all of a short axis
_MOST_UNKNOWNS = 0.75  # for each equation, beyond which a fit is not worth trying
_SHOWN = 6  # terms


def on_inputs(probe: Probe) -> Iterator[Guess]:
    """Each element is a weighted sum of the same element of each input."""
    read = {slot: probe.aligned(each.actual) for slot, each in enumerate(probe.inputs[:_SHOWN])}
    inputs = {slot: x for slot, x in read.items() if x is not None}
    if not inputs or probe.actual.size < thresholds.TELLING or not np.ptp(probe.actual):
        return
    terms = np.stack([sampled(x) for x in inputs.values()], 1).astype(np.float64)
    sides = np.stack([sampled(probe.actual), sampled(probe.expected)], 1)
    if not (np.isfinite(terms).all() and np.isfinite(sides).all()):
        return
    ours, theirs = np.linalg.lstsq(terms, sides, rcond=None)[0].T
    if probe.is_near(sides[:, 0], terms @ ours):
        said = {"slots": list(inputs), "ours": some(ours.round(4))}
        undoing = Message("evidence.sum_of_inputs", **said)
        if probe.is_near(sides[:, 1], terms @ theirs):
            undoing = Message("evidence.other_factors", **said, theirs=some(theirs.round(4)))
        yield Guess("variant", undoing, np.stack(list(inputs.values()), -1) @ ours)


def along_axes(probe: Probe) -> Iterator[Guess]:
    """It is a matrix along each of some axes, as a pool, a Resize, a sum or a MatMul is."""
    # A convolution mixes channels and places at once, and a reshape adds nothing up. For those,
    # every fit would be tried in vain.
    is_convolution = probe.traits & Trait.MATRIX and probe.traits & Trait.SLIDES
    if is_convolution or probe.traits & Trait.RESHAPES or not (found := _source(probe)):
        return
    x, kept = found
    actual, expected = (y.reshape(kept) for y in (probe.actual, probe.expected))
    if not all(np.isfinite(y).all() for y in (x, actual, expected)) or not np.ptp(actual):
        return
    for reach, part in _plans(x.shape, kept):
        start = {a: _nearest(kept[a], x.shape[a]) for a in reach}
        theirs = _fitted(probe, x[part], expected[part], start, reach)
        if theirs and (ours := _fitted(probe, x[part], actual[part], theirs, reach)):
            cause, undoing = _difference(probe, ours, theirs)
            yield Guess(cause, undoing, _applied(x, ours).reshape(probe.actual.shape))
            return


def _source(probe: Probe) -> tuple[Array, Shape] | None:
    """The part of the largest input that the box is made from, and the box's shape in its rank."""
    views = [x.actual for x in probe.inputs if not x.is_constant]
    view, shape = max(views, key=lambda x: x.tensor.size, default=None), probe.view.shape
    if not (view and shape and view.tensor.dtype.kind == "float"):
        return None
    box = boxes.whole(view.shape)
    if len(shape) == len(box):
        box = tuple(
            x if x_all == y else y
            for x, x_all, y in zip(probe.box, boxes.whole(shape), box, strict=True)
        )
    kept = with_kept_axes(probe.actual.shape, extents := boxes.extents(box))
    return (boxes.read(view, box), kept) if kept and math.prod(extents) <= 4 * PROBED else None


def _plans(source: Shape, result: Shape) -> Iterator[tuple[dict[int, int], Box]]:
    """The axes to fit, with how many places an index of each may read; and a part to fit them on.

    They are those whose extent changes, alone or with one more, and then those of a picture.
    """
    every, sizes = range(len(source)), list(map(max, source, result))
    changed = {a for a in every if source[a] != result[a]}
    others = [[], *([a] for a in reversed(every)), every[2:], every[1:-1]]
    for axes in dict.fromkeys(frozenset(changed | {a for a in x if source[a] > 1}) for x in others):
        if (
            not axes
            or (plane := math.prod(sizes[a] for a in axes)) * max(sizes[a] for a in axes)
            > _MOST_WORK
        ):
            continue
        rest = tuple(1 if a in axes else sizes[a] for a in every)
        planes = max((_FITTED if len(axes) == 1 else _FITTED_IN_ROUNDS) // plane, 2)
        counts = boxes.extents(boxes.slab(rest, [0] * len(rest), planes))
        least = [min(source[a], result[a]) if a in axes else counts[a] for a in every]
        part = tuple(slice(None if a in axes else counts[a]) for a in every)
        for most in dict.fromkeys(min(x, max(source[a] for a in axes)) for x in _REACHES):
            reach = {a: min(source[a], most) for a in sorted(axes)}
            if sum(reach[a] * least[a] for a in axes) <= _MOST_UNKNOWNS * math.prod(least):
                yield reach, part


def _nearest(rows: int, columns: int) -> Array:
    """A start for the fit: each place reads those that lie near it."""
    places = (np.arange(rows)[:, None] + 0.5) * columns / rows - 0.5
    return np.asarray(np.exp(-np.square((places - np.arange(columns)) / max(columns / rows, 1))))


def _applied(x: Array, matrices: dict[int, Array]) -> Array:
    for axis, matrix in matrices.items():
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def _fitted(
    probe: Probe, x: Array, y: Array, start: dict[int, Array], reach: dict[int, int]
) -> dict[int, Array] | None:
    """The matrices that give `y`, if any do. Each is solved for in turn, while that helps."""
    matrices, last, x = dict(start), math.inf, x.astype(np.float64)
    for _ in range(_ROUNDS if len(start) > 1 else 1):
        pulls = []
        for axis in matrices:
            rest = _applied(x, {a: m for a, m in matrices.items() if a != axis})
            terms, sums = (np.moveaxis(z, axis, 0) for z in (rest, y))
            matrices[axis], pull = _solved(terms, sums, reach[axis])
            pulls.append(np.moveaxis(pull, 0, axis))
        left = y - _applied(x, matrices)
        if not last * _PROGRESS > (last := float(np.linalg.norm(left))):
            break
    # Only the product of their scales is known. The usual row of a pool or a Resize adds up to 1.
    *firsts, final = matrices
    for axis in firsts:
        scale = np.median(matrices[axis].sum(1)) or 1
        matrices[axis], matrices[final] = matrices[axis] / scale, matrices[final] * scale
    # Each element's error, had it been left out of the fit. A fit to garbage predicts nothing.
    unseen = np.sqrt(np.mean(np.square(left / (1 - np.max(pulls, 0)))))
    return matrices if unseen <= probe.noise.error * probe.size else None


def _solved(x: Array, y: Array, reach: int) -> tuple[Array, Array]:
    """Least squares along axis 0, and each element's leverage: its pull on its own fitted value.

    Each index reads only the `reach` places around its own.
    """
    terms, sums = (z.reshape(len(z), -1) for z in (x, y))
    firsts = np.rint((np.arange(len(y)) + 0.5) * len(x) / len(y) - reach / 2).clip(
        0, len(x) - reach
    )
    starts = np.unique(firsts).astype(int)
    windows = [terms[first : first + reach] for first in starts]
    # In one call, as each call costs far more than one small matrix does.
    inverses = np.linalg.pinv(np.stack([near @ near.T for near in windows]), hermitian=True)
    matrix, pulls = np.zeros((len(y), len(x))), np.zeros(sums.shape)
    for first, near, inverse in zip(starts, windows, inverses, strict=True):
        rows, solver = firsts == first, inverse @ near
        matrix[rows, first : first + reach] = sums[rows] @ solver.T
        pulls[rows] = (solver * near).sum(0)
    return matrix, pulls.reshape(y.shape)


def _difference(probe: Probe, ours: dict[int, Array], theirs: dict[int, Array]) -> tuple[str, str]:
    """The cause, and the words for the index whose weights differ the most."""
    changes = {axis: np.abs(ours[axis] - theirs[axis]).sum(1) for axis in ours}
    axis = max(changes, key=lambda a: changes[a].max())
    index, cut = int(changes[axis].argmax()), probe.noise.peak * np.abs(theirs[axis]).max()
    read = [np.abs(side[axis]).max(0) > cut for side in (ours, theirs)]
    if not probe.traits & Trait.RESAMPLES and (unread := np.flatnonzero(read[1] & ~read[0])).size:
        return "variant", Message("evidence.unread", indices=unread, axis=axis)
    if probe.traits & Trait.MATRIX and list(ours) == [probe.actual.ndim - 1]:
        said = weights.difference(ours[axis].T, theirs[axis].T, probe.noise)
        return "constant", Message("evidence.solved", how=said)
    rows = [_sum_in_words(side[axis][index], cut) for side in (ours, theirs)]
    undoing = Message("evidence.mixed", index=index, axis=axis, ours=rows[0], theirs=rows[1])
    return "resize_mode" if probe.traits & Trait.RESAMPLES else "variant", undoing


def _sum_in_words(row: Array, cut: float) -> str:
    terms = [f"{row[i]:.3g}·x[{i}]" for i in np.flatnonzero(np.abs(row) > cut)]
    shown = terms if len(terms) <= _SHOWN else [*terms[:2], "...", terms[-1]]
    return " + ".join(shown).replace("+ -", "- ") or "0"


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


def one_pass_variance(probe: Probe) -> Iterator[Guess]:
    """Each row of a norm has a gain, as if its variance were off by the rounding of its squares."""
    shape = probe.view.shape
    if not (
        probe.traits & Trait.NORMALISES and probe.inputs and probe.actual.shape[-1:] == shape[-1:]
    ):
        return
    x = probe.aligned(probe.inputs[0].actual)
    if x is None or min(x.shape[-1], x.size // x.shape[-1]) <= thresholds.FIT_BY_CHANCE:
        return  # too few rows to fit its weights, or columns to fit a gain
    x, actual, expected = (y.reshape(-1, shape[-1]) for y in (x, probe.actual, probe.expected))
    variance = x.var(1, keepdims=True) + np.finfo(np.float32).tiny
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(variance)
    weight, bias = fit_line(expected.T, standard.T)
    step = max(probe.view.tensor.dtype.roundoff, thresholds.FLOAT32_STEP)
    lost = thresholds.SLIGHT_STEPS * step * np.square(x).mean(1, keepdims=True)
    gain, offset = (y[:, None] for y in fit_line((actual - bias) / weight, standard))
    is_nan = np.isnan(gain)  # the root of a variance that came out negative
    is_within = np.abs(np.where(is_nan, 0, variance / gain**2) - variance) <= lost
    # Only beside a large mean is this more than the operator's usual rounding.
    if is_within.all() and np.median(lost / variance) > probe.noise.error:
        predicted = np.where(is_nan, actual, (gain * standard + offset) * weight + bias)
        undoing = Message("evidence.one_pass", ratio=np.median(abs(x.mean(1)) / x.std(1)))
        yield Guess("cancellation", undoing, predicted.reshape(probe.actual.shape))
