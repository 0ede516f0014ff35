"""Where no cause fits: what is known of where the error lies."""

import numpy as np

from opdiff.causes.probe import Probe, partial_block
from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message


def whereabouts(probe: Probe) -> str:
    wrong = ~(probe.local_error <= probe.noise.peak)
    if np.count_nonzero(wrong) < thresholds.TELLING or not probe.is_whole:
        return ""
    part = _border(wrong) or partial_block(probe, wrong) or _some_indices(wrong)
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


def _some_indices(wrong: Array) -> str:
    """One sample, all samples but the first, or the like."""
    for axis, extent in enumerate(wrong.shape):
        hits = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(extent, -1).any(1))
        is_telling = np.count_nonzero(wrong) >= thresholds.TELLING * hits.size
        if is_telling and np.ptp(hits) + 1 == hits.size < extent:
            return Message("evidence.indices", first=hits[0], last=hits[-1], axis=axis)
    return ""
