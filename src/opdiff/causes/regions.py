"""Hypotheses under which one part of the tensor is wrong, and the rest is right."""

import math
from collections.abc import Iterator

import numpy as np

from opdiff.causes.probe import Guess, Probe, tiling
from opdiff.core import layouts, thresholds
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Recipe
from opdiff.core.messages import Message

CAUSES = ("tail", "range", "channel", "spikes")  # they say where, not why


def region(probe: Probe) -> Iterator[Guess]:
    """Where the wrong elements are: the plainest pattern, by the strictest test that shows it.

    A strict test also catches stray noise, which makes a run look like spikes or many slices.
    """
    if probe.actual.size < thresholds.TELLING:
        return
    masks = []
    for share in np.geomspace(1 / thresholds.PART, 1, 3):
        wrong = ~(probe.local_error <= share * probe.noise.peak)
        if 0 < np.count_nonzero(wrong) < _largest_part(probe, wrong) and wrong.ndim:
            # Where both sides are zero, as after ReLU, a fault cannot show.
            telling = (probe.expected != 0) | wrong
            if run := _run(probe, wrong, telling):
                within = np.asarray(run.predicted != probe.expected)  # also what is not `wrong`
                yield _slices(probe, within, telling | within, is_run=True) or run
                break
            masks.append((wrong, telling))
    for wrong, telling in masks:
        if guess := _slices(probe, wrong, telling, is_run=False) or _spikes(probe, wrong):
            yield guess
            return


def _largest_part(probe: Probe, wrong: Array) -> float:
    """In elements. Error all over is no region, but zeros are never noise."""
    is_partly_zeroed = probe.actual.any() and not probe.actual[wrong].any()
    return wrong.size * (1 if is_partly_zeroed else thresholds.REGION)


def _restoring(probe: Probe, cause: str, where: Array, undoing: str) -> Guess:
    return Guess(cause, undoing, np.where(where, probe.actual, probe.expected))


def _run(probe: Probe, wrong: Array, telling: Array) -> Guess | None:
    for order, recipe in _orders(probe):
        places = np.flatnonzero(recipe.pack(wrong))
        start, stop = places[0], places[-1] + 1
        visible = recipe.pack(telling).reshape(-1)
        zeroed = not probe.actual[wrong].any()
        if places.size < (1 if zeroed else thresholds.CHANCE):
            continue
        is_long = stop - start > thresholds.REGION * visible.size
        if is_long and recipe.pack(probe.actual).reshape(-1)[start:stop].any():
            continue
        if 2 * places.size < np.count_nonzero(visible[start:stop]):
            continue
        # The last few of a tail can be right by chance.
        after = np.count_nonzero(visible[stop:])
        is_tail = (
            probe.is_whole
            and after < thresholds.CHANCE + math.sqrt(places.size) / thresholds.CLEARLY
        )
        inside = np.zeros(visible.size, bool)
        inside[start : None if is_tail else stop] = True
        first = np.add(np.argwhere(wrong)[0], [part.start for part in probe.box])
        held = Message("evidence.zeros") if zeroed else Message("evidence.other_values")
        undoing = Message("evidence.run", count=stop - start, order=order, index=first, held=held)
        if is_tail:
            undoing = Message(
                "evidence.tail", start=start, count=visible.size, order=order, held=held
            )
        return _restoring(probe, "tail" if is_tail else "range", recipe.unpack(inside), undoing)
    return None


def _orders(probe: Probe) -> Iterator[tuple[str, Recipe]]:
    shape = probe.actual.shape
    if recipe := tiling(probe.view.recipe, shape):
        yield Message("evidence.device_order"), recipe
    yield Message("evidence.logical_order"), layouts.plain(shape)


def _slices(probe: Probe, wrong: Array, telling: Array, is_run: bool) -> Guess | None:
    """A run can fill part of one slice, so beside one, slices must be wholly wrong to count."""
    best = None
    count, axes = np.count_nonzero(wrong), range(wrong.ndim)
    for axis in axes:
        hit = np.asarray(wrong.any(tuple(other for other in axes if other != axis)))
        indices, extent = np.flatnonzero(hit), wrong.shape[axis]
        if extent == 1 or indices.size > (1 if is_run else max(1, extent / thresholds.PART)):
            continue
        density = count / np.count_nonzero(telling.take(indices, axis))
        if (indices.size / extent) ** (count - indices.size) > math.erfc(
            thresholds.CHANCE / 2**0.5
        ):
            # Unrelated errors could well have shared these indices.
            continue
        is_one_of_many = indices.size == 1 and 2 * extent >= thresholds.TELLING
        needed = 0 if is_one_of_many else 1 / thresholds.PART
        needed = 1 - 1 / thresholds.TELLING if is_run else needed
        if density >= needed and (best is None or density > best[0]):
            best = density, axis, hit, indices + probe.box[axis].start
    if best is None:
        return None
    _, axis, hit, indices = best
    where = hit.reshape([-1 if other == axis else 1 for other in axes])
    undoing = Message("evidence.slices_zero", indices=indices, axis=axis)
    if probe.actual[wrong].any():
        undoing = Message("evidence.slices_wrong", indices=indices, axis=axis)
    return _restoring(probe, "channel", where, undoing)


def _spikes(probe: Probe, wrong: Array) -> Guess | None:
    count = np.count_nonzero(wrong)
    is_few = count <= math.sqrt(wrong.size / thresholds.TELLING)
    if not is_few or 2 * np.count_nonzero(probe.actual[wrong]) < count:
        return None
    if not np.isfinite(probe.actual[wrong]).all():
        return None  # that is a first NaN
    # They must stand clear of the rest, or they are only the tail of a noisy kernel's errors.
    others = np.where(wrong, 0, probe.local_error).max()
    if np.median(probe.local_error[wrong]) < thresholds.CLEARLY * others:
        return None
    first = np.add(np.argwhere(wrong)[0], [part.start for part in probe.box])
    undoing = Message("evidence.spikes", count=count, index=first)
    return _restoring(probe, "spikes", wrong, undoing)
