"""What was measured on one pair of tensors. An undefined number is None, never NaN."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from opdiff.core.compact import also_dataclass


@also_dataclass
class Side(NamedTuple):
    """One tensor's values, over the positions where both sides are finite."""

    mean: float
    std: float
    min: float
    max: float
    nan: int
    inf: int

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)

    @property
    def peak(self) -> float:
        return max(self.max, -self.min)


@also_dataclass
class Element(NamedTuple):
    index: tuple[int, ...]  # type: ignore[assignment]
    actual: float
    reference: float


@also_dataclass
class Slice(NamedTuple):
    """The `count` elements at one `index` of one `axis`: a channel, a row or a column."""

    axis: int
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    error_rms: float
    reference_rms: float


@dataclass(frozen=True)
class Stats:
    count: int
    finite: int  # positions that the numbers below cover
    differing: int
    nonfinite_mismatches: int  # positions where a NaN or inf on one side is not on the other
    first_nonfinite_mismatch: tuple[int, ...] | None
    saturated: int  # actual values at their dtype's limit, where the reference lies beyond it
    actual: Side
    reference: Side

    cosine: float | None
    max_abs_error: float
    accumulated_relative_error: float
    relative_error: float | None  # Euclidean; None against an all-zero reference
    kl_divergence: float | None
    mean_abs_error: float
    rms_error: float
    max_relative_error: float
    mean_relative_error: float

    gain: float | None  # the g that brings g * reference closest to actual
    # Each element's error over |reference| + the reference's rms: the largest, and the mean
    # per non-zero reference element.
    peak_error: float
    typical_error: float
    lost_rms: float  # the part of `rms_error` from where actual is exactly zero
    lost_max: float
    worst_element: Element | None
    worst_slice: Slice | None  # the most wrong of those that carry weight in the tensor
    worst_dense_slice: Slice | None  # the most wrong for its own size, however faint
    # The same without the huge negative values of an attention mask, which drown the rest.
    unmasked: Stats | None = None
    # From two summaries, not from the values: each error is an estimate, and `count` is the
    # least number of elements that carry the norm.
    summarised: bool = False

    @property
    def is_void(self) -> bool:
        """Whether both sides are broken alike, which leaves nothing to compare."""
        return not (self.finite or self.differing) and bool(self.actual.nan)

    def unpacked(self) -> Stats:
        """As results show it. What was just measured is a `PackedStats`."""
        return self
