"""Hypotheses under which the values are right, but in the wrong places."""

import itertools
from collections.abc import Iterator

import numpy as np

from opdiff.causes.probe import Guess, Probe, tiling
from opdiff.core import thresholds
from opdiff.core.dtypes import BY_NAME, Array
from opdiff.core.messages import Message

# These bound the cost of the search. They decide nothing.
_MOST_CHANNELS = 64
_MOST_ORDERS = 120  # all those of five axes
_MOST_PADDING = 128
_GLANCE = 256  # elements: enough to reject a wrong arrangement


def _is_gross(probe: Probe) -> bool:
    return probe.actual.size > thresholds.CHANCE and not probe.fits_sample(probe.sample[1])


def _starts_alike(probe: Probe, predicted: Array) -> bool:
    """`predicted` holds the elements in the actual tensor's order, in any shape."""
    places = np.linspace(0, predicted.size - 1, min(predicted.size, _GLANCE), dtype=int)
    ours, theirs = probe.actual.reshape(-1)[places], predicted.flat[places]
    return bool(np.linalg.norm(ours - theirs) <= 2 * probe.noise.error * np.linalg.norm(theirs))


def channel_order(probe: Probe) -> Iterator[Guess]:
    for axis, count in enumerate(probe.actual.shape if _is_gross(probe) else ()):
        if not 1 < count <= min(_MOST_CHANNELS, probe.actual.size // 4):
            continue
        length = probe.actual.size // count
        places = np.linspace(0, length - 1, min(length, _GLANCE), dtype=int)
        actual, expected = (
            np.stack([channel.flat[places] for channel in np.moveaxis(x, axis, 0)])
            for x in (probe.actual, probe.expected)
        )
        order = np.abs(actual[:, None] - expected).sum(-1).argmin(1)
        moved = np.flatnonzero(order != np.arange(count))
        if moved.size and np.unique(order).size == count:
            undoing = Message("evidence.reordering", axis=axis, order=order)
            if moved.size == 2:
                undoing = Message("evidence.swapping", channels=moved, axis=axis)
            yield Guess("channel_order", undoing, probe.expected.take(order, axis))


def transposed(probe: Probe) -> Iterator[Guess]:
    if not _is_gross(probe):
        return
    shape = probe.actual.shape
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    for moved in itertools.islice(itertools.permutations(axes), 1, _MOST_ORDERS):
        order = [dict(zip(axes, moved, strict=True)).get(i, i) for i in range(len(shape))]
        written = probe.expected.transpose(order)
        misread = probe.expected.reshape(written.shape).transpose(np.argsort(order))
        for undoing, predicted in (
            (Message("evidence.stored_in_order", order=order), written),
            (Message("evidence.read_in_order", order=order), misread),
        ):
            if _starts_alike(probe, predicted):
                yield Guess("layout", undoing, predicted.reshape(shape))
                return


def unconverted(probe: Probe) -> Iterator[Guess]:
    """The bytes are in one layout, and labelled as another."""
    if not _is_gross(probe) or any(part.start for part in probe.box):
        return
    shape = probe.actual.shape
    for source in probe.sources[:1]:
        if source.shape == probe.view.shape and (part := tiling(source.recipe, shape)):
            stored = part.pack(probe.expected).reshape(-1)
            undoing = Message("evidence.still_tiled", layout=source.tensor.layout)
            yield Guess("layout", undoing, stored[: probe.actual.size].reshape(shape))
    if part := tiling(probe.view.recipe, shape):
        stored = np.zeros(np.prod(part.stored_shape), probe.expected.dtype)
        stored[: probe.expected.size] = probe.expected.reshape(-1)
        undoing = Message("evidence.not_tiled", layout=probe.view.tensor.layout)
        yield Guess("layout", undoing, part.unpack(stored))


def row_stride(probe: Probe) -> Iterator[Guess]:
    """Rows written at one pitch and read at another. What lay in the padding is unknown."""
    shape = probe.actual.shape
    if len(shape) < 2 or not _is_gross(probe) or any(part.start for part in probe.box):
        return
    actual, expected = probe.actual.reshape(-1), probe.expected.reshape(-1)
    # Channels-last images have rows of width times channels.
    for width in (shape[-1], *[shape[-1] * shape[-2]] * (shape[-1] <= 4)):
        for padding, padded_is_actual in itertools.product(
            range(1, _MOST_PADDING + 1), (True, False)
        ):
            rows = actual.size // (width + padding)
            if rows < 2:
                continue
            padded, dense = (actual, expected) if padded_is_actual else (expected, actual)
            some = slice(1, None, max(rows // 8, 1))
            ours = padded[: rows * (width + padding)].reshape(rows, -1)[:, :width]
            theirs = dense[: rows * width].reshape(rows, width)
            allowed = probe.noise.error * np.linalg.norm(theirs[some])
            if np.linalg.norm(ours[some] - theirs[some]) >= allowed:
                continue
            unmoved = padded[: rows * width].reshape(rows, width)
            if np.linalg.norm(unmoved[some] - theirs[some]) < allowed:
                continue  # rows that are all alike fit any pitch
            predicted = actual.copy()
            if padded_is_actual:
                predicted[: rows * (width + padding)].reshape(rows, -1)[:, :width] = theirs
            else:
                predicted[: rows * width] = ours.reshape(-1)
            undoing = Message("evidence.rows_read", width=width, pitch=width + padding)
            if padded_is_actual:
                undoing = Message("evidence.rows_written", width=width, pitch=width + padding)
            yield Guess("row_stride", undoing, predicted.reshape(shape))
            return


def other_dtype(probe: Probe) -> Iterator[Guess]:
    """The host wrote one dtype, and the model reads another."""
    dtype, count = probe.view.tensor.dtype, probe.actual.size
    if not (probe.is_model_input and probe.is_whole and probe.view.recipe.is_plain):
        return
    for written in (
        BY_NAME[x] for x in ("float32", "float16", "float64", "int64", "int32", "uint8")
    ):
        raw = written.encode(probe.expected)
        known = min(count, raw.size * 8 // dtype.bits)
        misread, start = dtype.decode(raw, known), probe.actual.reshape(-1)[:known]
        if (
            written is not dtype
            and known > thresholds.CHANCE
            and np.array_equal(misread, start, equal_nan=True)
        ):
            undoing = Message("evidence.other_dtype", written=written, read=dtype)
            yield Guess("input_dtype", undoing, probe.actual)
