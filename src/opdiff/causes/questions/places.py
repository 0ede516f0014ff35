"""Where did each value go? The values are right, and an index map says where they lie."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opdiff.causes.probe import Guess, Probe, tiling
from opdiff.core import thresholds
from opdiff.core.dtypes import BY_NAME, Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait

# These bound the cost of the search. They decide nothing.
_MOST_SLICES = 128
_MOST_ORDERS = 120  # all those of five axes
_MOST_LOOPS = 24  # that are tried, in one search for strides
_GLANCE = 256  # elements: enough to reject a wrong arrangement
_MATCHED = 32  # elements, that find a stride

_HOST_TYPES = ("float32", "float16", "float64", "int64", "int32", "uint8")

Loops = tuple[tuple[int, int], ...]  # the count and the stride of each, innermost first


def _is_gross(probe: Probe) -> bool:
    return probe.actual.size > thresholds.FIT_BY_CHANCE and not probe.is_near(*probe.sample)


def _glance(values: Array) -> Array:
    return np.asarray(
        values.flat[np.linspace(0, values.size - 1, min(values.size, _GLANCE), dtype=int)]
    )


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
        actual, expected = (
            np.stack([_glance(each) for each in np.moveaxis(x, axis, 0)])
            for x in (probe.actual, probe.expected)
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


def strides(probe: Probe) -> Iterator[Guess]:
    """One side is the other, read in nested loops. What lies beside those reads is unknown."""
    if not _is_gross(probe) or any(part.start for part in probe.box):
        return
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
