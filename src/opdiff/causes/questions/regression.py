"""Regress each side on the operator's inputs: which of them does it add up, and by what weights?"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from opdiff.causes.probe import PROBED, Guess, Probe, sampled, some, with_kept_axes
from opdiff.causes.questions import weights
from opdiff.core import boxes, thresholds
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait

# These bound the cost. They decide nothing.
_MOST_WORK = 1 << 27  # products, for one plane of the fitted axes
_FITTED, _FITTED_IN_ROUNDS = 1 << 17, 1 << 14  # elements: for one axis, and for several
_ROUNDS, _PROGRESS = 64, 0.99  # a fit stops when a round leaves this share of the error
_REACHES = (5, 8, 256)  # places that one index may read: its neighbours, or all of a short axis
_MOST_UNKNOWNS = 0.75  # for each equation, beyond which a fit is not worth trying
_MOST_EARLIER = 8  # tensors
_SHOWN = 6  # terms


def on_inputs(probe: Probe) -> Iterator[Guess]:
    """Each element is a weighted sum of that of each operand, and perhaps of the right result."""
    if probe.spread:
        yield from regressed(probe, probe.spread)


def on_earlier_tensors(probe: Probe) -> Iterator[Guess]:
    """A kernel added into memory that it had not cleared, which held an earlier tensor."""
    for name, view in itertools.islice(probe.earlier(probe.view.shape).items(), _MOST_EARLIER):
        if (values := probe.aligned(view)) is not None:
            yield from regressed(probe, {name: values})


def on_inputs_where_wrong(probe: Probe) -> Iterator[Guess]:
    """As `on_inputs`, for a kernel that takes the wrong branch for some elements."""
    if len(terms := dict(probe.spread)) > 1:
        (one, x), (other, y) = list(terms.items())[:2]
        terms[Message("evidence.product", names=[one, other])] = x * y
    for guess in regressed(probe, terms, probe.wrong) if terms else ():
        said = Message("evidence.where_wrong", count=probe.wrong.sum())
        yield guess._replace(undoing=sentences(said, guess.undoing))


def regressed(
    probe: Probe, given: Mapping[str, Array], where: Array | None = None
) -> Iterator[Guess]:
    """The device's result as a weighted sum of these, or of these and the right result."""
    where = np.ones(probe.actual.shape, bool) if where is None else where
    names, values = [*given, Message("evidence.right_result")], [*given.values(), probe.expected]
    chosen = sampled(where)
    terms = np.stack([sampled(x)[chosen] for x in values], 1).astype(np.float64)
    actual = sampled(probe.actual)[chosen]
    if actual.size < thresholds.TELLING or not (
        np.ptp(actual) and np.isfinite(terms.sum() + actual.sum())
    ):
        return
    for count in (len(given), len(names)):
        used = terms[:, :count]
        ours, theirs = np.linalg.lstsq(used, np.stack([actual, terms[:, -1]], 1), rcond=None)[0].T
        if probe.is_near(actual, used @ ours):
            said = {"names": names[:count], "ours": some(ours.round(3) + 0.0)}
            undoing = Message("evidence.sum_of_inputs", **said)
            if count < len(names) and probe.is_near(terms[:, -1], used @ theirs):
                undoing = Message("evidence.other_factors", **said, theirs=some(theirs.round(3)))
            predicted = np.stack(values[:count], -1) @ ours
            yield Guess("variant", undoing, np.where(where, predicted, probe.expected))
            return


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


def on_right_results(probe: Probe) -> Iterator[Guess]:
    """Each index of one axis mixes the right results of others, as if a sum were not cleared."""
    actual, x = probe.actual, probe.expected
    for reach, part in _plans(x.shape, x.shape) if np.isfinite(actual - x).all() else ():
        same = np.eye(x.shape[axis := min(reach)])
        if len(reach) > 1:
            continue
        ours = _fitted(probe, x[part], actual[part], {axis: same}, reach)
        # A gain or zeros at some indices is no mixing.
        if ours and (mixed := np.abs(ours[axis] * (1 - same)).sum(1)).max() > thresholds.GROSS:
            index = int(mixed.argmax())
            row = _sum_in_words(ours[axis][index], thresholds.CLEARLY * probe.noise.peak)
            undoing = Message("evidence.mixed_results", index=index, axis=axis, ours=row)
            yield Guess("variant", undoing, _applied(x, ours))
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
        return probe.cause_of_other_weights, Message("evidence.solved", how=said)
    rows = [_sum_in_words(side[axis][index], cut) for side in (ours, theirs)]
    undoing = Message("evidence.mixed", index=index, axis=axis, ours=rows[0], theirs=rows[1])
    return "resize_mode" if probe.traits & Trait.RESAMPLES else "variant", undoing


def _sum_in_words(row: Array, cut: float) -> str:
    terms = [f"{row[i]:.3g}·x[{i}]" for i in np.flatnonzero(np.abs(row) > cut)]
    shown = terms if len(terms) <= _SHOWN else [*terms[:2], "...", terms[-1]]
    return " + ".join(shown).replace("+ -", "- ") or "0"
