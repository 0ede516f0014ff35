"""Where did each value go? The values are right, and an index map says where they lie."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opdiff.causes.probe import RARE, Guess, Probe, tiling
from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import BY_NAME, Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.replay.rounding import nearest

# These bound the cost of the search. They decide nothing.
_MOST_SLICES = 128
_MOST_ORDERS = 120  # all those of five axes
_MOST_LOOPS = 24  # that are tried, in one search for strides
_MOST_PICKED = 1 << 18  # elements of the operands, among which values are looked up
_MOST_SORTED = 1 << 15  # elements
_GLANCE = 256  # elements: enough to reject a wrong arrangement
_MATCHED = 32  # elements, that find a stride

_HOST_TYPES = ("float32", "float16", "float64", "int64", "int32", "uint8")

Loops = tuple[tuple[int, int], ...]  # the count and the stride of each, innermost first


def _is_gross(probe: Probe) -> bool:
    return probe.actual.size > thresholds.FIT_BY_CHANCE and not probe.is_near(*probe.sample)


def _evenly(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most, _GLANCE), dtype=int)


def _glance(values: Array) -> Array:
    return np.asarray(values.flat[_evenly(values.size, _GLANCE)])


def known_layouts(probe: Probe) -> Iterator[Guess]:
    """The maps that the shape and the layouts suggest. They need no distinct values."""
    if not _is_gross(probe):
        return
    for undoing, predicted in itertools.chain(_transposed(probe), _unconverted(probe)):
        if probe.is_near(*(_glance(x) for x in (probe.actual, predicted))):
            yield Guess("layout", undoing, predicted.reshape(probe.actual.shape))


def _transposed(probe: Probe) -> Iterator[tuple[str, Array]]:
    shape = probe.actual.shape
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    for moved in itertools.islice(itertools.permutations(axes), 1, _MOST_ORDERS):
        order = [dict(zip(axes, moved, strict=True)).get(i, i) for i in range(len(shape))]
        written = probe.expected.transpose(order)
        yield Message("evidence.stored_in_order", order=order), written
        misread = probe.expected.reshape(written.shape).transpose(np.argsort(order))
        yield Message("evidence.read_in_order", order=order), misread


def _unconverted(probe: Probe) -> Iterator[tuple[str, Array]]:
    """The bytes are in one layout, and labelled as another."""
    if any(part.start for part in probe.box):
        return
    shape = probe.actual.shape
    for source, *_ in probe.inputs[:1]:
        if source.shape == probe.view.shape and (part := tiling(source.recipe, shape)):
            stored = part.pack(probe.expected).reshape(-1)[: probe.actual.size]
            yield Message("evidence.still_tiled", layout=source.tensor.layout), stored
    if part := tiling(probe.view.recipe, shape):
        stored = np.zeros(np.prod(part.stored_shape), probe.expected.dtype)
        stored[: probe.expected.size] = probe.expected.reshape(-1)
        yield Message("evidence.not_tiled", layout=probe.view.tensor.layout), part.unpack(stored)


def slices(probe: Probe) -> Iterator[Guess]:
    """Each index of one axis holds the values of some index."""
    for axis, count in enumerate(probe.actual.shape if _is_gross(probe) else ()):
        if not 1 < count <= _MOST_SLICES or probe.actual.size <= count * thresholds.FIT_BY_CHANCE:
            continue
        rest = np.delete(probe.actual.shape, axis)
        places = np.unravel_index(_evenly(rest.prod(), 2 * _MATCHED * _MOST_SLICES // count), rest)
        actual, expected = (
            np.moveaxis(x, axis, -1)[places].T for x in (probe.actual, probe.expected)
        )
        distances = np.abs(actual[:, None] - expected).sum(-1)
        order = np.where(
            distances.diagonal() <= distances.min(1), range(count), distances.argmin(1)
        )
        moved = np.flatnonzero(order != np.arange(count))
        # A lost channel looks like any dead one.
        if not (np.ptp(actual[moved], axis=1).any() and probe.is_near(actual, expected[order])):
            continue
        cause = "channel_order" if probe.is_model_input else "layout"
        undoing = Message("evidence.reordering", axis=axis, order=_in_runs(order))
        if np.unique(order).size < count:
            cause = "resize_mode" if probe.traits & Trait.RESAMPLES else "variant"
            undoing = Message("evidence.repeated", indices=moved, axis=axis, sources=order[moved])
        elif moved.size == 2:
            undoing = Message("evidence.swapping", channels=moved, axis=axis)
        yield Guess(cause, undoing, probe.expected.take(order, axis))


def shifted(probe: Probe) -> Iterator[Guess]:
    """The right values lie a place or two aside. What moves in at the border is unknown."""
    rank, shape = probe.actual.ndim, probe.actual.shape
    planes = dict.fromkeys(
        [*((a,) for a in range(rank)), (*range(2, rank),), (*range(1, rank - 1),)]
    )
    for axes, shift in itertools.product(planes if probe.has_other_values else (), (1, -1, 2, -2)):
        if not axes or min(shape[a] for a in axes) <= thresholds.CLEARLY * abs(shift):
            continue
        ours, theirs = (
            tuple(
                slice(max(n, 0), min(n, 0) or None) if a in axes else slice(None)
                for a in range(rank)
            )
            for n in (shift, -shift)
        )
        seen = _glance(probe.actual[ours])
        if np.unique(seen).size >= thresholds.TELLING and probe.is_near(
            seen, _glance(probe.expected[theirs])
        ):
            predicted = probe.actual.copy()
            predicted[ours] = probe.expected[theirs]
            yield Guess("variant", Message("evidence.shifted", shift=shift, axes=axes), predicted)


def strides(probe: Probe) -> Iterator[Guess]:
    """One side is the other, read in nested loops. What lies beside those reads is unknown."""
    if not probe.has_other_values or any(part.start for part in probe.box):
        return
    if probe.wrong.argmax() > thresholds.MAJORITY * probe.wrong.size:
        return  # loops that go astray do so by their second round
    actual, expected = probe.actual.reshape(-1), probe.expected.reshape(-1)
    for is_read, sides in ((True, (actual, expected)), (False, (expected, actual))):
        if not (found := _LoopFinder(probe, *sides).whole()):
            continue
        loops, places = found
        seen = np.flatnonzero((places >= 0) & (places < places.size))
        is_pitch = (
            len(loops) == 2 and loops[0][1] == 1 < loops[0][0] < loops[1][1] and not places[0]
        )
        repeats = any(stride == 0 for _, stride in loops)
        # Equal values fit any map, and so does a map that leaves the tensor.
        shown = sides[0][seen][probe.wrong.reshape(-1)[seen]]
        if shown.size < thresholds.TELLING or not np.ptp(shown) or (repeats and not is_read):
            continue
        ours, theirs = (seen, places[seen]) if is_read else (places[seen], seen)
        predicted = actual.copy()
        predicted[ours] = expected[theirs]
        counts, steps = zip(*loops[::-1], strict=True)
        way = "read" if is_read else "written"
        if is_pitch:
            undoing = Message(f"evidence.rows_{way}", width=counts[1], pitch=steps[0])
            yield Guess("row_stride", undoing, predicted.reshape(probe.actual.shape))
        elif seen.size > thresholds.MAJORITY * places.size:
            undoing = Message(
                f"evidence.loops_{way}", counts=counts, strides=steps, start=places[0]
            )
            yield Guess(
                "variant" if repeats else "layout", undoing, predicted.reshape(probe.actual.shape)
            )


@dataclass
class _LoopFinder:
    """Finds the loops that read `ours` from `theirs`, from the innermost outwards."""

    probe: Probe
    ours: Array
    theirs: Array
    tries: int = _MOST_LOOPS

    def whole(self) -> tuple[Loops, Array] | None:
        """The loops, and the place in `theirs` of each element."""
        first = np.arange(min(_MATCHED, self.ours.size))
        start = (
            0 if self._fits(first[:1], first[:1])[0] else self._shift(first, first * 0 + 1, first)
        )
        return None if start is None else self._around((), np.array([start]))

    def _around(self, loops: Loops, block: Array) -> tuple[Loops, Array] | None:
        if (most := self.ours.size // block.size) == 1:
            return loops, block
        self.tries -= 1
        ahead = np.arange(block.size, min(block.size + _MATCHED, self.ours.size))
        if block.size > _MATCHED:  # the next block's largest values are the most distinct
            sizes = np.abs(self.ours[block.size : 2 * block.size])
            ahead = block.size + np.argpartition(sizes, -_MATCHED)[-_MATCHED:]
        stride = self._shift(ahead, ahead // block.size, block[ahead % block.size])
        if stride is None or self.tries < 0:
            return None
        places = (block + stride * np.arange(most)[:, None]).reshape(-1)
        is_outside = (places < 0) | (places >= places.size)
        fits = is_outside | self._fits(slice(None), places)
        reach = most if fits.all() else int(fits.argmin()) // block.size
        counts = np.arange(reach, 1, -1)
        # The values after a loop's end can fit by chance, as zeros do.
        for count in map(int, counts[most % counts == 0][:3]):
            if found := self._around((*loops, (count, stride)), places[: count * block.size]):
                return found
        return None

    def _shift(self, elements: Array, times: Array, places: Array) -> int | None:
        """The shift that matches the most `elements` in a row, each at `places + times * shift`."""
        shifts = np.arange(self.theirs.size) - places[0]
        errors = np.zeros(shifts.size, self.ours.dtype)
        # The first block must match whole. Its largest values rule out most shifts, and zeros few.
        order = np.argsort(-np.abs(self.ours[elements]) * (times == times[0]), kind="stable")
        for element, each, place in zip(elements[order], times[order], places[order], strict=True):
            at = place + each * shifts
            error = self.probe.distance(self.ours[element], self.theirs.take(at, mode="clip"))
            kept = (error <= self.probe.noise.peak) & (at >= 0) & (at < self.theirs.size)
            if not kept.any():
                if each == times[0]:
                    return None
                break
            shifts, errors = shifts[kept], (errors + error)[kept]
        best = shifts[errors == errors.min()]
        return int(best[np.abs(best - 1).argmin()])

    def _fits(self, elements: Array | slice, places: Array) -> Array:
        theirs = self.theirs.take(places, mode="clip")
        return self.probe.distance(self.ours[elements], theirs) <= self.probe.noise.peak


def any_order(probe: Probe) -> Iterator[Guess]:
    """Both sides hold the same values, in an order that follows no rule that was tried."""
    is_small = probe.is_whole and thresholds.TELLING <= probe.actual.size <= _MOST_SORTED
    if not (is_small and probe.has_other_values):
        return
    ours, theirs = (np.argsort(x, None) for x in (probe.actual, probe.expected))
    predicted = np.empty_like(probe.expected)
    predicted.flat[ours] = probe.expected.flat[theirs]
    # Other values of the same kind would be as far off as one half of these is from the other.
    halves = np.random.default_rng(0).permuted(probe.expected.ravel()[: ours.size // 2 * 2])
    by_chance = np.linalg.norm(np.subtract(*np.sort(halves.reshape(2, -1))))
    left = np.linalg.norm(predicted - probe.actual)
    if thresholds.TELLING * left < by_chance * np.sqrt(probe.wrong.mean()):
        rank = np.where(probe.wrong.flat[ours], np.abs(probe.actual.flat[ours]), -1).argmax()
        index, source = (np.unravel_index(x[rank], predicted.shape) for x in (ours, theirs))
        yield Guess("layout", Message("evidence.any_order", index=index, source=source), predicted)


def other_elements(probe: Probe) -> Iterator[Guess]:
    """It only picks among its operands' values, and the device picks others."""
    dtype, views = probe.view.tensor.dtype, probe.operands
    views = {k: x for k, x in views.items() if x.tensor.dtype.kind == dtype.kind}
    if not (probe.wrong.any() and 0 < sum(x.tensor.size for x in views.values()) <= _MOST_PICKED):
        return
    step = dtype.roundoff if probe.is_float else 0

    def stored(values: Array) -> Array:
        return nearest(values, step) if step else values

    given = {k: stored(boxes.read(x, boxes.whole(x.shape))) for k, x in views.items()}
    known = np.concatenate([[0], *(x.ravel() for x in given.values())])
    ours = np.unique(probe.actual[probe.wrong])
    if not np.isin(np.concatenate([ours, stored(_glance(probe.expected))]), known).all():
        return
    # A large operand holds nearly every value. The values next to the device's show how nearly.
    chance = np.isin(stored(ours * (1 + 2 * step) if step else ours + 1), known).mean()
    if ours.size > thresholds.FIT_BY_CHANCE and chance**ours.size < RARE:
        worst = np.abs(np.where(probe.wrong, probe.actual, 0))
        value, index = probe.actual.flat[worst.argmax()], probe.first(worst == worst.max())
        name = next(k for k, x in given.items() if value in x)
        source = np.argwhere(given[name] == value)[0]
        undoing = Message("evidence.picked", index=index, name=name, source=source)
        yield Guess("variant", undoing, probe.setting_aside(probe.wrong))


def other_dtype(probe: Probe) -> Iterator[Guess]:
    """The host wrote one dtype, and the model reads another."""
    dtype, count = probe.view.tensor.dtype, probe.actual.size
    if not (probe.is_model_input and probe.is_whole and probe.view.recipe.is_plain):
        return
    for name in (x for x in _HOST_TYPES if x != dtype.name):
        raw = BY_NAME[name].encode(probe.expected)
        known = min(count, raw.size * 8 // dtype.bits)
        misread, start = dtype.decode(raw, known), probe.actual.reshape(-1)[:known]
        if known > thresholds.FIT_BY_CHANCE and np.array_equal(misread, start, equal_nan=True):
            yield Guess(
                "input_dtype",
                Message("evidence.other_dtype", written=name, read=dtype),
                probe.actual,
            )


def _in_runs(order: Array) -> str:
    """As in 64..127,0..63, which shows that two halves are swapped."""
    runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    return ",".join(f"{x[0]}..{x[-1]}" if len(x) > 2 else ",".join(map(str, x)) for x in runs)
