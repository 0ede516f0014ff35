"""Which part is wrong? A channel or a stretch of memory points to a cause; other parts do not."""

import math
from collections.abc import Iterator

import numpy as np

from opdiff.causes.probe import BLOCKS, RARE, VECTORS, Guess, Probe, tiling
from opdiff.core import layouts, thresholds
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Recipe
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait

_STRICTNESS = (0.25, 0.5, 1)  # shares of the noise's peak, from which an element is tried as wrong


def region(probe: Probe) -> Iterator[Guess]:
    """The plainest pattern, by the strictest test that shows it.

    A strict test also catches stray noise, which makes a run look like spikes or many channels.
    """
    masks = []
    for share in _STRICTNESS if probe.actual.size >= thresholds.TELLING else ():
        wrong = probe.further_than(share * probe.noise.peak)
        # Error all over is no region, but zeros are never noise.
        is_zeroed = probe.actual.any() and not probe.actual[wrong].any()
        if 0 < wrong.mean() < (1 if is_zeroed else thresholds.REGION):
            # Where both sides are zero, as after ReLU, a fault cannot show.
            telling = (probe.expected != 0) | wrong
            if run := _run(probe, wrong, telling):
                within = np.asarray(run.predicted != probe.expected)  # also what is not `wrong`
                yield _channels(probe, within, telling | within, is_run=True) or run
                break
            masks.append((wrong, telling))
    for wrong, telling in masks:
        if guess := _channels(probe, wrong, telling, is_run=False) or _spikes(probe, wrong):
            yield guess
            return


def _run(probe: Probe, wrong: Array, telling: Array) -> Guess | None:
    zeroed = not probe.actual[wrong].any()
    held = Message("evidence.zeros") if zeroed else Message("evidence.other_values")
    for order, recipe in _orders(probe):
        places, visible = np.flatnonzero(recipe.pack(wrong)), recipe.pack(telling).reshape(-1)
        start, stop = places[0], places[-1] + 1
        before, after = np.count_nonzero(visible[:start]), np.count_nonzero(visible[stop:])
        is_chance = ((stop - start) / visible.size) ** max(places.size - 2, 0) > RARE
        is_long = stop - start > thresholds.REGION * visible.size
        if (
            (is_chance and not zeroed)
            or (is_long and recipe.pack(probe.actual).reshape(-1)[start:stop].any())
            or places.size < thresholds.MAJORITY * np.count_nonzero(visible[start:stop])
        ):
            continue
        # At either end of a run, a few elements can be right by chance.
        by_chance = thresholds.FIT_BY_CHANCE + thresholds.RIGHT_AT_AN_END * math.sqrt(places.size)
        if probe.is_whole and max(before, after) < by_chance:
            continue  # all of a tensor is no part of it
        is_tail = probe.is_whole and after < by_chance
        inside = np.zeros(visible.size, bool)
        inside[start : None if is_tail else stop] = True
        undoing = Message(
            "evidence.run", count=stop - start, order=order, index=probe.first(wrong), held=held
        )
        if is_tail:
            undoing = Message(
                "evidence.tail", start=start, count=visible.size, order=order, held=held
            )
        return Guess(
            "tail" if is_tail else "range", undoing, probe.setting_aside(recipe.unpack(inside))
        )
    return None


def _orders(probe: Probe) -> Iterator[tuple[str, Recipe]]:
    shape = probe.actual.shape
    if recipe := tiling(probe.view.recipe, shape):
        yield Message("evidence.device_order"), recipe
    yield Message("evidence.logical_order"), layouts.plain(shape)


def _hits(marked: Array, axis: int) -> Array:
    """The indices of an axis at which anything is marked."""
    return np.flatnonzero(marked.any(tuple(other for other in range(marked.ndim) if other != axis)))


def _channels(probe: Probe, wrong: Array, telling: Array, is_run: bool) -> Guess | None:
    """A run can fill a part of one channel, so it counts as a channel only if it fills it all."""
    count = np.count_nonzero(wrong)
    for axis in probe.channel_axes:
        indices, extent = _hits(wrong, axis), wrong.shape[axis]
        most = 1 if is_run else max(1, extent * thresholds.FEW_CHANNELS)
        # Unrelated errors could well have shared these indices.
        if indices.size > most or (indices.size / extent) ** (count - indices.size) > RARE:
            continue
        # Unless the layout names it, the last axis of a picture may be its width.
        is_width = axis > 2 and len(probe.channel_axes) > 1
        if is_width and (indices[0] == 0 or indices[-1] == extent - 1):
            continue
        samples = (
            telling.take(_hits(wrong, 0), 0) if is_run and wrong.ndim > 2 and axis else telling
        )
        density = count / np.count_nonzero(samples.take(indices, axis))
        is_one_of_many = indices.size == 1 and 2 * extent >= thresholds.TELLING
        needed = 0 if is_one_of_many else thresholds.WRONG_IN_CHANNEL
        if density >= (1 - thresholds.RIGHT_AMID_WRONG if is_run else needed):
            where = np.isin(np.indices(wrong.shape, sparse=True)[axis], indices)
            state = "wrong" if probe.actual[wrong].any() else "zero"
            undoing = Message(
                f"evidence.slices_{state}", indices=indices + probe.box[axis].start, axis=axis
            )
            return Guess("channel", undoing, probe.setting_aside(where))
    return None


def _spikes(probe: Probe, wrong: Array) -> Guess | None:
    count, values = np.count_nonzero(wrong), probe.actual[wrong]
    if count > thresholds.SPIKES * math.sqrt(wrong.size) or not np.isfinite(values).all():
        return None
    # They must stand clear of the rest, or they are only the tail of a noisy kernel's errors.
    others = np.where(wrong, 0, np.nan_to_num(probe.local_error)).max()
    if np.median(probe.local_error[wrong]) < thresholds.CLEARLY * others:
        return None
    if np.count_nonzero(values) < thresholds.MAJORITY * count:
        return None
    undoing = Message("evidence.spikes", count=count, index=probe.first(wrong))
    return Guess("spikes", undoing, probe.setting_aside(wrong))


def tiles(probe: Probe) -> Iterator[Guess]:
    """The wrong elements fill whole tiles of a kernel, or lanes that it never wrote.

    Any fault lies somewhere. Edges that fall on a kernel's blocks are what points to its tiling.
    """
    wrong, chance, last = probe.wrong, 1.0, ""
    if not thresholds.TELLING <= np.count_nonzero(wrong) <= thresholds.REGION * wrong.size:
        return
    values, telling = probe.actual[wrong], (probe.expected != 0) | wrong
    is_blank = not (np.isfinite(values) & (values != 0)).any()
    filled, sizes = wrong, []
    for axis, extent in enumerate(wrong.shape):
        edges = _edges(wrong, telling, axis)
        common = int(np.gcd.reduce(edges))
        sizes.append(size := common & -common or extent)  # the power of two in it
        each = np.logical_or.reduceat(filled, np.arange(0, extent, size), axis)
        filled = each.take(np.arange(extent) // size, axis)
        # A window, and what only moves values, has patterns of its own.
        is_window = probe.traits & Trait.SLIDES and axis not in probe.channel_axes
        if is_window or probe.traits & Trait.MOVES or probe.box[axis].start % size:
            continue
        is_unwritten = is_blank and _is_periodic(_hits(wrong, axis), extent)
        chance *= 0 if is_unwritten else float(size) ** -edges.size
        is_last = edges.size == 1 and _hits(wrong, axis)[0] == common > extent - size
        if is_last and probe.is_whole and size >= VECTORS[0 if is_blank else 1]:
            last = Message("evidence.last_block", first=common, extent=extent, axis=axis)
    if np.count_nonzero(filled & telling & ~wrong) >= thresholds.RIGHT_AMID_WRONG * values.size:
        return
    if last:
        yield Guess("tail", Message("evidence.remainder", part=last), probe.setting_aside(filled))
    elif chance < RARE:
        said = {"sizes": sizes, "share": filled.mean(), "index": probe.first(wrong)}
        yield Guess("range", Message("evidence.tiles", **said), probe.setting_aside(filled))


def _is_periodic(hits: Array, extent: int) -> bool:
    """Whether some indices recur, often, at a power of two."""
    is_hit = np.isin(np.arange(extent), hits)
    periods = (2**n for n in range(1, 8) if thresholds.FIT_BY_CHANCE * 2**n < extent)
    return not is_hit.all() and any(np.array_equal(is_hit[n:], is_hit[:-n]) for n in periods)


def _edges(wrong: Array, telling: Array, axis: int) -> Array:
    """The indices of an axis at which other elements are wrong than at the one before."""
    wrong, telling = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (wrong, telling))
    changed = np.count_nonzero((wrong[1:] != wrong[:-1]) & telling[1:] & telling[:-1], 1)
    counts = np.count_nonzero(wrong, 1)
    return 1 + np.flatnonzero(thresholds.CLEARLY * changed > np.maximum(counts[1:], counts[:-1]))


def whereabouts(probe: Probe) -> str:
    """Where no cause fits: what is known of where the error lies."""
    wrong = probe.wrong
    if not (probe.is_whole and wrong.any()):
        return ""
    if said := only_part(probe):
        return said
    worst = probe.local_error == np.nanmax(probe.local_error, initial=0, where=wrong)
    worst = worst if (worst & wrong).any() else wrong
    return Message(
        "evidence.worst", count=wrong.sum(), total=wrong.size, index=probe.first(worst),
        actual=probe.actual[worst][0], expected=probe.expected[worst][0],
    )  # fmt: skip


def only_part(probe: Probe) -> str:
    """Says so if the wrong elements lie in some indices of one axis, or in a border."""
    if np.count_nonzero(wrong := probe.wrong) < thresholds.TELLING:
        return ""
    part = _some_indices(wrong, 1) or partial_block(probe, wrong) or _border(wrong)
    part = part or _some_indices(wrong)
    return part and Message("evidence.only", part=part)


def _border(wrong: Array) -> str:
    """Of the last two axes, or of the two before the channels."""
    for axes in ((-2, -1), (-3, -2)) if wrong.ndim > 3 else ():
        plane = np.moveaxis(wrong, axes, (0, 1)).any(tuple(range(2, wrong.ndim)))
        places = np.argwhere(plane)
        width = np.minimum(places, np.subtract(plane.shape, 1) - places).min(1).max() + 1
        if thresholds.CLEARLY * width <= min(plane.shape):
            return Message("evidence.border", width=width)
    return ""


def partial_block(probe: Probe, marked: Array, is_filled: bool = False) -> str:
    """Says so if all marks lie in the last block of an axis, which a kernel must pad."""
    for axis, extent in enumerate(marked.shape if probe.is_whole else ()):
        first = int(_hits(marked, axis)[0])
        is_last = first and any(first == extent // size * size for size in BLOCKS)
        if is_last and (not is_filled or np.moveaxis(marked, axis, 0)[first:].all()):
            return Message("evidence.last_block", first=first, extent=extent, axis=axis)
    return ""


def _some_indices(wrong: Array, most: float = math.inf) -> str:
    """One column, all samples but the first, or the like."""
    for axis, extent in enumerate(wrong.shape):
        hits = _hits(wrong, axis)
        is_telling = np.count_nonzero(wrong) >= thresholds.TELLING * hits.size
        if is_telling and np.ptp(hits) + 1 == hits.size < extent and hits.size <= most:
            said = Message("evidence.indices", first=hits[0], last=hits[-1], axis=axis)
            return said if hits[1:].size else Message("evidence.index", index=hits[0], axis=axis)
    return ""
