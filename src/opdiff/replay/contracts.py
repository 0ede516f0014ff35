"""Results that are indices. Where scores are level, several answers are right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opdiff.core import layouts, thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.replay.checks import (
    require,
)
from opdiff.replay.protocol import Declined


class Ranking(NamedTuple):
    """ArgMax, TopK and Sort."""

    scores: Array
    axis: int
    is_largest: bool = True
    is_sorted: bool = True
    holds_values: bool = False  # the result is the best scores themselves, in any order
    takes_last: bool = False  # of equal scores, as the node demands
    is_stable: bool = False  # equal scores come in the order of their indices

    def broken_by(self, indices: Array, slack: Array, step: float) -> str | None:
        shape = list(self.scores.shape)
        require(self.scores.size and -len(shape) <= self.axis < len(shape))
        extent, shape[self.axis] = shape[self.axis], indices.size * shape[self.axis]
        shape[self.axis] //= self.scores.size
        require(indices.size and layouts.squeezed(tuple(shape)) == layouts.squeezed(indices.shape))
        scores, slack, indices = (
            np.moveaxis(x, self.axis, -1) for x in (self.scores, slack, indices.reshape(shape))
        )
        count, sign = indices.shape[-1], 1 if self.is_largest else -1
        scores = sign * scores.astype(slack.dtype, copy=False)
        if self.holds_values:
            require(count <= extent)
            given = sign * indices.astype(slack.dtype)
            picked, best = (np.sort(x)[..., -count:] for x in (given, scores))
            wrong = np.abs(picked - best) > slack.max(-1, keepdims=True) + step * np.abs(best)
            return Message("replay.not_top", wrong=wrong.sum()) if wrong.any() else None
        if outside := _outside(indices, extent):
            return outside
        indices = indices.astype(np.intp)
        if not np.diff(np.sort(indices)).all():
            return Message("replay.index_twice")
        if self.takes_last:
            is_level = scores == np.take_along_axis(scores, indices, -1)
            if (early := (is_level & (np.arange(extent) > indices)).any(-1)).any():
                return Message("replay.not_last", wrong=early.sum(), count=early.size)
        picked = np.take_along_axis(scores + slack, indices, -1)
        picked = picked if self.is_sorted else -np.sort(-picked)
        rivals = slack - scores
        best = rivals.min(-1, keepdims=True) if count == 1 else np.partition(rivals, count - 1)
        beaten = picked < -np.sort(best[..., :count])
        if not beaten.any() and self.is_stable and not slack.any():
            order = np.argsort(self.scores if sign < 0 else ~self.scores, self.axis, "stable")
            if (late := indices != np.moveaxis(order, self.axis, -1)[..., :count]).any():
                return Message("replay.not_first", wrong=late.sum(), count=late.size)
        if not beaten.any():
            return None
        first = np.unravel_index(beaten.argmax(), beaten.shape)
        return Message(
            "replay.not_best", wrong=beaten.sum(), count=beaten.size, index=indices[first]
        )


class Suppression(NamedTuple):
    """Non-maximum suppression. Its result has a row (batch, class, box) for each kept box."""

    boxes: Array  # [batch, box, 4]
    scores: Array  # [batch, class, box]
    limit: int
    overlap: float
    least_score: float = -np.inf
    is_centred: bool = False

    @staticmethod
    def of(inputs: Sequence[Array | None], is_centred: bool) -> Suppression:
        """From ONNX's inputs, of which the last three may be left out."""
        boxes, scores, *rest = [*inputs, None, None, None, None, None][:5]
        if boxes is None or scores is None:
            raise Declined(Message("declined.input"))
        require(all(x is None or (x.size == 1 and not np.isnan(x)) for x in rest))
        limit, overlap, least = (
            default if given is None else given.item()
            for given, default in zip(rest, (0, 0.0, -np.inf), strict=True)
        )
        require(np.isfinite(limit))
        return Suppression(boxes, scores, int(limit), overlap, least, is_centred)

    def broken_by(self, indices: Array, slack: Array, step: float) -> str | None:
        require(self.scores.ndim == 3 and indices.shape[-1:] == (3,))
        require(self.boxes.shape == (*self.scores.shape[::2], 4))
        rows = indices.reshape(-1, 3)
        rows = rows[(rows >= 0).all(1)]  # the rest is padding
        for column, extent in enumerate(self.scores.shape):
            if outside := _outside(rows[:, column], extent):
                return outside
        rows = rows.astype(np.intp)
        for place in np.ndindex(self.scores.shape[:2]):
            kept = rows[(rows[:, :2] == place).all(1), 2]
            margin = slack[place] + step * abs(np.nan_to_num(self.least_score, neginf=0))
            if broken := self._in_class(place, kept, margin, thresholds.OVERLAP_STEPS * step):
                return broken
        return None

    def _in_class(self, place: tuple[int, ...], kept: Array, slack: Array, u: float) -> str | None:
        low, high = self.scores[place] - slack, self.scores[place] + slack
        if len(kept) > self.limit or np.any(high[kept] < self.least_score):
            return Message("replay.box_not_eligible")
        if np.any(low[kept][1:] > high[kept][:-1]):
            return Message("replay.boxes_unsorted")
        is_full = len(kept) == self.limit
        unexplained = low > (high[kept].min(initial=np.inf) if is_full else self.least_score)
        unexplained[kept] = False
        boxes = self.boxes[place[0]].astype(np.float64)
        ends = (boxes[:, :2], boxes[:, 2:])
        if self.is_centred:
            ends = (ends[0] - ends[1] / 2, ends[0] + ends[1] / 2)
        starts, stops = np.minimum(*ends), np.maximum(*ends)
        areas = (stops - starts).prod(1)
        for rank, box in enumerate(kept):
            sides = np.minimum(stops, stops[box]) - np.maximum(starts, starts[box])
            shared = sides.clip(0).prod(1)
            overlaps = np.nan_to_num(shared / (areas + areas[box] - shared))
            if (clashes := kept[:rank][overlaps[kept[:rank]] > self.overlap + u]).size:
                other = clashes[0]
                return Message(
                    "replay.boxes_overlap", box=box, other=other, overlap=overlaps[other],
                    limit=self.overlap,
                )  # fmt: skip
            unexplained &= ~((overlaps > self.overlap - u) & (low <= high[box]))
        return Message("replay.box_lost", box=unexplained.argmax()) if unexplained.any() else None


def _outside(indices: Array, extent: int) -> str | None:
    """Indices that are stored as floats must be whole numbers too."""
    is_valid = (indices >= 0) & (indices < extent) & (indices % 1 == 0)
    if is_valid.all():
        return None
    return Message("replay.index_outside", index=indices[~is_valid][0], last=extent - 1)
