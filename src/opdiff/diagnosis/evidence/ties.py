"""Without replay: whether selected boxes differ only where the scores were too close to call."""

from __future__ import annotations

import numpy as np

from opdiff.core import layouts, thresholds
from opdiff.core.dtypes import Array
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.steps import Step


def is_valid_selection(flow: Flow, step: Step, result: Reading) -> bool:
    if result.stats.nonfinite_mismatches:
        return False
    if not result.is_float and any(_level_scores(result, x) for x in step.inputs if x.is_float):
        return True
    return _same_detections(result, list(filter(None, map(flow.reading, flow.ports[step.op.name]))))


def _level_scores(result: Reading, scores: Reading) -> bool:
    """Whether the boxes that each side selected have the same scores, within their error.

    Selected boxes, as indices into the scores: (batch, class, box) in ONNX, or the box alone.
    """
    rank = len(scores.shape)
    if not rank or (result.shape[-1:] != (rank,) and rank != 1):
        return False
    ours, theirs = (x.reshape(-1, rank).astype(np.int64) for x in result.sides())
    used = (theirs >= 0).all(1)  # the rest is padding
    if not np.array_equal(used, (ours >= 0).all(1)) or not used.any():
        return False
    ours, theirs = ours[used], theirs[used]
    if (np.maximum(ours, theirs) >= scores.shape).any() or len(np.unique(ours, axis=0)) < len(ours):
        return False
    own = scores.sides()[0].astype(np.float64)
    picked, expected = own[tuple(ours.T)], own[tuple(theirs.T)]
    # Each may have moved by its own error, and by one rounding.
    errors = np.abs(own - scores.sides()[1])
    slack = errors[tuple(ours.T)] + errors[tuple(theirs.T)] + scores.tolerance.step * np.abs(picked)
    return bool(np.all(np.abs(picked - expected) <= slack))


def _same_detections(result: Reading, outputs: list[Reading]) -> bool:
    """Whether the operator's outputs, side by side, hold the same detections in another order."""
    shape = layouts.squeezed(result.shape)
    if not shape:
        return False
    count = max(shape) if max(shape) > thresholds.DETECTION_FIELDS else shape[0]
    tables = [_as_rows(x, count) for x in outputs if count in x.shape]
    ours, theirs = (np.hstack(side) for side in zip(*tables, strict=True))
    scale = np.abs(theirs).max(0).clip(np.finfo(np.float32).tiny)
    ours, theirs = ours / scale, theirs / scale
    allowed = result.tolerance.bias
    # Only rows that are level in the most varied field can be partners, which keeps this linear.
    field = np.argmax([np.unique(column).size for column in theirs.T])
    theirs = theirs[np.argsort(theirs[:, field])]
    is_free = np.ones(len(theirs), bool)
    for row in ours:
        near = slice(*np.searchsorted(theirs[:, field], row[field] + np.array([-1, 1]) * allowed))
        gaps = np.where(is_free[near], np.abs(theirs[near] - row).max(1, initial=0), np.inf)
        if not gaps.min(initial=np.inf) <= allowed:
            return False
        is_free[near.start + gaps.argmin()] = False
    return True


def _as_rows(reading: Reading, count: int) -> tuple[Array, ...]:
    return tuple(
        np.moveaxis(side, side.shape.index(count), 0).reshape(count, -1).astype(np.float64)
        for side in reading.sides()
    )
