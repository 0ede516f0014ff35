"""Plot data for the few tensors that a reader will want to see, each from one bounded box."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.errors import DamagedFile
from opdiff.core.plots import Bins, ErrorMap, Histogram, Plots, Scatter, WrongElement
from opdiff.core.result import Comparison, TensorResult, tensor_name
from opdiff.metrics.measure import MASK_LEVEL
from opdiff.pairing.plan import Plan, Row

_CULPRITS = 4
_FIRST_BOX, _OTHER_BOX = 1 << 20, 1 << 18  # elements
_MAP_BINS, _CHANNEL_BINS, _VALUE_BINS = 64, 512, 48
_COUNTED, _SCATTERED, _SCATTERED_WORST, _LISTED = 1 << 15, 1000, 200, 8
_HUGE = 1e15  # errors stop here, so that sums of their squares fit in float32


def with_plots(result: Comparison, plan: Plan) -> Comparison:
    plots: list[Plots] = []
    for number in _suspects(result) if result.verdict == "diverge" else ():
        budget = _OTHER_BOX if plots else _FIRST_BOX
        # The verdict stands even if a file has gone since it was measured.
        with suppress(DamagedFile), np.errstate(all="ignore"):
            plots.append(_plots(result.tensor_table[number], plan.rows[number], budget))
    return result.changed(plots=tuple(plots))


def _suspects(result: Comparison) -> list[int]:
    """The rows of the first culprits, then the last output that their error reaches."""
    tensors = result.tensor_table
    place = {name: n for n, name in enumerate(result.op_table.columns["name"])}
    ops, directions, slots, stats = (
        tensors.columns[x] for x in ("op", "direction", "slot", "stats")
    )
    wrong = [
        n for n in tensors.places("status", "diverges") if stats[n] and not stats[n].summarised
    ]
    wrong.sort(key=lambda n: place[ops[n]])
    by_name = {tensor_name(ops[n], directions[n], slots[n]): n for n in wrong}
    blamed = [by_name[each.tensor] for each in result.culprits if each.tensor in by_name]
    last = [number for number in wrong if directions[number] == "output"][-1:]
    return list(dict.fromkeys([*(blamed[:_CULPRITS] or wrong[:1]), *last]))


def _plots(tensor: TensorResult, row: Row, budget: int) -> Plots:
    assert tensor.stats and row.actual and row.reference
    stats, shape = tensor.stats.unmasked or tensor.stats, row.actual.shape
    centre = stats.first_nonfinite_mismatch or (stats.worst_element and stats.worst_element.index)
    box = boxes.sample(shape, centre or (0,) * len(shape), budget)
    actual, reference = (boxes.read(view, box).ravel() for view in (row.actual, row.reference))
    error = _error(actual, reference, stats.reference.rms or 1)
    shown = np.isfinite(actual) & np.isfinite(reference)
    if tensor.stats.unmasked:
        masked = (actual <= MASK_LEVEL) & (reference <= MASK_LEVEL)
        error[masked], shown[masked] = 0, False

    def values(places: Array) -> Array:
        places = places[shown[places]]
        pairs = np.stack([actual[places], reference[places]])
        return (np.abs(pairs) if np.iscomplexobj(pairs) else pairs).astype(np.float64)

    worst = _largest(error, _SCATTERED_WORST)
    scattered = values(np.concatenate([_spread(error.size, _SCATTERED), worst]))
    letters = row.actual.recipe.letters or row.reference.recipe.letters
    plane, channel = _axes(boxes.extents(box), letters)
    squares = np.square(error).reshape(boxes.extents(box))
    starts = tuple(part.start for part in box)
    return Plots(
        tensor.name,
        starts,
        tuple(part.stop for part in box),
        _error_map(squares, box, letters, plane, _MAP_BINS),
        _error_map(squares, box, letters, channel, _CHANNEL_BINS),
        _histogram(values(_spread(error.size, _COUNTED))),
        Scatter(*(_rounded(side, 5) for side in scattered)),
        tuple(
            WrongElement(
                tuple(int(i) for i in np.add(starts, np.unravel_index(place, squares.shape))),
                _text(actual[place]),
                _text(reference[place]),
            )
            for place in worst[:_LISTED]
        ),
    )


def _error(actual: Array, reference: Array, size: float) -> Array:
    """Each element's error over `size`; inf where one side alone is not finite."""
    wide = np.result_type(actual, reference, np.float32)
    error = np.minimum(np.abs(np.subtract(actual, reference, dtype=wide)) / size, _HUGE)
    odd = np.flatnonzero(~(np.isfinite(actual) & np.isfinite(reference)))
    ours, theirs = actual[odd], reference[odd]
    error[odd] = np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, np.inf)
    return error


def _largest(error: Array, count: int) -> Array:
    """The places of the largest errors, worst first."""
    # Partitioning is slow on the many equal values of a tensor, and a sample bounds them well.
    floor = np.sort(error[_spread(error.size, _COUNTED)])[-count:][0]
    above = np.flatnonzero(error > floor)
    level = np.flatnonzero(error == floor)[: count if floor else 0]
    places = np.concatenate([above, level])
    return places[np.argsort(-error[places], kind="stable")[:count]]


def _spread(size: int, count: int) -> Array:
    """Places all over an array. Steps of the golden ratio fall in with no row length."""
    if size <= count:
        return np.arange(size)
    return (np.arange(count) * 0.6180339887498949 % 1 * size).astype(np.intp)


def _axes(extents: Sequence[int], letters: str) -> tuple[list[int], list[int]]:
    """The axes of the heat map, and the channels' axis. A vector has only the latter."""
    long = [axis for axis, extent in enumerate(extents) if extent > 1]
    named = {letter: axis for axis, letter in enumerate(letters) if axis in long}
    if len(long) < 2:
        return [], long
    plane = [named["H"], named["W"]] if {"H", "W"} <= named.keys() else long[-2:]
    usual = 1 if len(extents) > 3 and 1 in long else long[-1]
    return plane, [named.get("C", usual)]


def _error_map(
    squares: Array, box: Box, letters: str, axes: list[int], most: int
) -> ErrorMap | None:
    if not axes:
        return None
    others = tuple(set(range(squares.ndim)) - set(axes))
    means = [squares.mean(axis=others)]
    if np.isinf(means[0]).any():
        means.append(np.isinf(squares).mean(axis=others))
    binned = []
    for position, axis in enumerate(sorted(axes)):
        start, stop = box[axis].start, box[axis].stop
        width = -(-(stop - start) // most)
        edges = np.arange(0, stop - start, width)
        counts = np.diff(edges, append=stop - start).reshape(-1, *[1] * (len(axes) - position - 1))
        means = [np.add.reduceat(each, edges, position) / counts for each in means]
        binned.append(Bins(axis, letters[axis : axis + 1], start, stop, width))
    errors = tuple(x if x < np.inf else None for x in _rounded(np.sqrt(means[0]), 3))
    return ErrorMap(tuple(binned), errors, *(_rounded(shares, 3) for shares in means[1:]))


def _histogram(pairs: Array) -> Histogram | None:
    low, high = (float(pairs.min()), float(pairs.max())) if pairs.size else (0, 0)
    if not 0 < high - low < np.inf:
        return None
    bins = np.minimum((pairs - low) / (high - low) * _VALUE_BINS, _VALUE_BINS - 1).astype(np.intp)
    ours, theirs = (tuple(np.bincount(side, minlength=_VALUE_BINS).tolist()) for side in bins)
    return Histogram(low, high, ours, theirs)


def _rounded(values: Array, digits: int) -> tuple[float, ...]:
    return tuple(float(f"{value:.{digits}g}") for value in values.ravel().tolist())


def _text(value: np.generic) -> str:
    return str(value) if value.dtype.kind in "biu" else f"{value.item():.6g}"
