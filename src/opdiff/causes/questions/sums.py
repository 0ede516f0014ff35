"""Which terms does a sum or a product see, and with what weight? That is solved from the values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opdiff.causes.probe import PROBED, RARE, VECTORS, Guess, Probe, some, with_kept_axes
from opdiff.causes.questions.regression import regressed
from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.view import View
from opdiff.replay.checks import require, require_broadcast, reshaped
from opdiff.replay.runners.compiled.call import broadcast_box

# These bound the cost. They decide nothing.
_MOST_EDGES = 128  # at which a stretch of terms may start or end
_MOST_FREE = 128  # terms that each get a weight of their own
_MOST_SUMS = 48  # on which stretches are compared


class Stretch(NamedTuple):
    """The terms from `start` up to `stop`, in each period."""

    start: int
    stop: int
    period: int

    def marks(self, count: int) -> Array:
        return np.asarray((np.arange(count) - self.start) % self.period < self.stop - self.start)

    def weighed(self, count: int, inside: Array | float, outside: Array | float) -> str:
        return Message(
            "evidence.stretch" if self.period >= count else "evidence.stretches", first=self.start,
            last=self.stop - 1, period=min(self.period, count), inside=inside, outside=outside,
        )  # fmt: skip


class Weighing(NamedTuple):
    change: Array  # of each term's weight, from 1
    said: str


def weighted_terms(probe: Probe) -> Iterator[Guess]:
    """Each element is made of some terms. The device weighs them otherwise, or leaves some out."""
    if not (np.isfinite(probe.actual - probe.expected).all() and np.ptp(probe.actual)):
        return
    is_product = probe.traits & Trait.MATRIX
    for terms in _products(probe) if is_product else _reduced(probe):
        if np.isfinite(terms).all():
            yield from _other_weights(probe, terms)
            if not is_product:
                yield from _unseen(probe, terms)
                yield from _other_reduction(probe, terms)


def _products(probe: Probe) -> Iterator[Array]:
    """The terms of a matrix product, with a row for each element."""
    views, count = list(probe.operands.values())[:2], probe.actual.size
    shapes = [*(x.shape for x in views), probe.view.shape]
    if probe.traits & Trait.SLIDES or len(shapes) < 3 or min(map(len, shapes)) < 2:
        return
    (height, length), (*batch, rows, columns) = shapes[0][-2:], probe.box
    if not 0 < count * length <= PROBED or height != shapes[2][-2]:
        return

    def read(view: View, *last: slice) -> Array:
        box = broadcast_box(view.shape[:-2], tuple(batch))
        require(all(x.stop <= n for x, n in zip(box, view.shape, strict=False)))
        return boxes.read(view, (*box, *last)).astype(np.float64)

    every = slice(0, length)
    for way in (1, -1):  # the second may be stored transposed
        if shapes[1][-2:] == (length, shapes[2][-1])[::way]:
            left, right = read(views[0], rows, every), read(views[1], *(every, columns)[::way])
            right = right.swapaxes(-1, -2) if way == 1 else right
            require_broadcast([left[..., 0, 0], right[..., 0, 0]])
            terms = left[..., None, :] * right[..., None, :, :]
            yield reshaped(terms, (count, length))


def _reduced(probe: Probe) -> Iterator[Array]:
    """The terms of a reduction, with a row for each element."""
    view, shape = next(iter(probe.operands.values()), None), probe.view.shape
    if not (view and shape and (kept := with_kept_axes(shape, view.shape))) or kept == view.shape:
        return
    axes = np.flatnonzero(np.not_equal(kept, view.shape))
    parts = (x for x, extent in zip(probe.box, shape, strict=True) if extent > 1)
    box = tuple(
        next(parts) if x > 1 else slice(0, n) for x, n in zip(kept, view.shape, strict=True)
    )
    if all(kept[axis] == 1 for axis in axes) and 0 < math.prod(boxes.extents(box)) <= PROBED:
        terms = np.moveaxis(boxes.read(view, box), axes, range(-len(axes), 0))
        yield terms.reshape(probe.actual.size, -1).astype(np.float64)


def _other_weights(probe: Probe, terms: Array) -> Iterator[Guess]:
    actual, expected = (x.astype(np.float64).ravel() for x in (probe.actual, probe.expected))
    columns = np.stack(
        [terms.sum(1), *(np.nan_to_num(x.ravel()) for x in probe.spread.values())], 1
    )
    factors = np.linalg.lstsq(columns, expected, rcond=None)[0]  # a mean's, and a bias's
    terms = factors[0] * terms
    is_sum = probe.is_near(columns @ factors, expected)
    if is_sum and (found := weighing(terms, actual - expected, probe.allowed(actual))):
        predicted = (expected + terms @ found.change).reshape(probe.actual.shape)
        yield Guess("variant", Message("evidence.weighed", weights=found.said), predicted)


def _other_reduction(probe: Probe, terms: Array) -> Iterator[Guess]:
    """Another figure of the same terms takes the result's place, or is added to it."""
    figures = {
        "sum(x)": terms.sum(1), "|sum(x)|": np.abs(terms.sum(1)), "sum(|x|)": np.abs(terms).sum(1),
        "max(x)": terms.max(1), "min(x)": terms.min(1), "max(|x|)": np.abs(terms).max(1),
        "x[0]": terms[:, 0], "x[-1]": terms[:, -1],
    }  # fmt: skip
    for name, figure in figures.items():
        said = Message("evidence.of_terms", figure=name)
        yield from regressed(probe, {said: figure.reshape(probe.actual.shape)})


def _unseen(probe: Probe, terms: Array) -> Iterator[Guess]:
    """It takes the largest term or the least, and one that would have won was not seen."""
    # A few results could each be the next best term by chance.
    for sign in (1, -1) if np.count_nonzero(probe.wrong) > thresholds.FIT_BY_CHANCE else ():
        signed, margin = sign * terms, probe.noise.error * probe.size
        unseen = (signed > sign * probe.actual.reshape(-1, 1) + margin).any(0)
        if probe.is_near(signed.max(1), sign * probe.expected.ravel()) and not unseen.all():
            undoing = Message("evidence.unseen", indices=np.flatnonzero(unseen), count=unseen.size)
            predicted = sign * signed[:, ~unseen].max(1)
            yield Guess("variant", undoing, predicted.reshape(probe.actual.shape))


def weighing(terms: Array, error: Array, allowed: float) -> Weighing | None:
    """The weights that give the `error` of each row's sum, unless some would by chance.

    `allowed` is the norm of the error that they may leave.
    """
    sums, count = terms.shape
    if sums <= thresholds.FIT_BY_CHANCE or count < 2 or not np.isfinite(error).all():
        return None

    def is_proved(misfit: Array, unknowns: int, choices: int = 1) -> bool:
        share = (left := np.linalg.norm(misfit)) / np.linalg.norm(error)
        is_rare = share ** (sums - unknowns) * choices < RARE
        return bool(left <= allowed and thresholds.CLEARLY * share < 1 and is_rare)

    total = terms.sum(1)
    if is_proved(error - total * (common := total @ error / (total @ total)), 1):
        said = Message("evidence.every_term", count=count, weight=_shown(common))
        return Weighing(np.full(count, common), said)
    for stretch in stretches(terms, error):
        is_inside = stretch.marks(count)
        parts = np.stack([terms @ is_inside, terms @ ~is_inside], 1)
        changes = np.linalg.lstsq(parts, error, rcond=None)[0]
        if is_proved(error - parts @ changes, 2, _MOST_EDGES**2):
            return Weighing(changes[1 - is_inside], stretch.weighed(count, *_shown(changes)))
    if count > min(_MOST_FREE, sums / thresholds.CLEARLY):
        return None
    solver = terms @ np.linalg.pinv(terms.T @ terms, hermitian=True)
    change, pulls = error @ solver, (solver * terms).sum(1)
    odd = np.flatnonzero(np.abs(change) > np.abs(change).max() / thresholds.CLEARLY)
    said = Message(
        "evidence.each_weight", indices=odd, count=count, weights=some(_shown(change[odd]))
    )
    # Each sum's error, had it been left out of the fit.
    return (
        Weighing(change, said) if is_proved((error - terms @ change) / (1 - pulls), count) else None
    )


def _shown(change: Array) -> Array:
    """As a weight, with no more digits than noise leaves, and no negative zero."""
    return np.round(1 + change, 2) + 0.0


def stretches(terms: Array, error: Array) -> Iterator[Stretch]:
    """The likeliest stretch of all the terms, and then of each period that lanes can have."""
    few, count = np.argsort(-np.abs(error))[:_MOST_SUMS], terms.shape[1]
    for period in (count, *(2**n for n in range(1, (count - 1).bit_length()))):
        padded = np.pad(terms[few], [(0, 0), (0, -count % period)])
        cuts = edges(period, _MOST_EDGES)
        groups = np.add.reduceat(padded.reshape(len(few), -1, period).sum(1), cuts[:-1], 1)
        start, stop = cuts[best_groups(groups, error[few])].tolist()
        yield Stretch(start, stop, period)


def edges(count: int, most: int) -> Array:
    """Where a stretch may start or stop: at some even steps, and where a last block starts."""
    step = 1 << ((count - 1) // most).bit_length()
    ends = [count // size * size for size in (1, *VECTORS)]
    return np.unique([*range(0, count, step), 1, count // 2, count - 1, *ends])


def best_groups(groups: Array, error: Array) -> list[int]:
    """The start and stop of the columns whose sum, beside that of all, best fits the error."""
    before = np.pad(groups.cumsum(1), [(0, 0), (1, 0)])
    total = before[:, -1] / (np.linalg.norm(before[:, -1]) or 1)
    # A stretch that runs to the end says the same as the one before it.
    before = (before - np.outer(total, total @ before))[:, :-1]
    products, along = before.T @ before, error @ before
    sizes = products.diagonal() + products.diagonal()[:, None] - 2 * products
    gains = np.square(along - along[:, None]) / (sizes + 1e-9 * sizes.max())
    return sorted(divmod(int(np.nan_to_num(gains).argmax()), len(gains)))
