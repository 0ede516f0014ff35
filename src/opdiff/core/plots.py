"""What the report draws of one wrong tensor. Errors are rms, over the reference's rms."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Bins:
    """The indices `start` to `stop` of one axis, taken `width` at a time."""

    axis: int
    letter: str  # what the axis means, where known
    start: int
    stop: int
    width: int


@dataclass(frozen=True, slots=True)
class ErrorMap:
    """The error along one or two axes, over all the others."""

    axes: tuple[Bins, ...]
    errors: tuple[float | None, ...]  # row by row; None where one side alone has NaN or inf
    nonfinite: tuple[float, ...] = ()  # the share of such elements in each bin, if there are any


@dataclass(frozen=True, slots=True)
class Histogram:
    """Counts of sampled finite values, in equal bins from `low` to `high`."""

    low: float
    high: float
    actual: tuple[int, ...]
    reference: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Scatter:
    actual: tuple[float, ...]
    reference: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class WrongElement:
    """Its values are text, because JSON has no NaN, inf or complex numbers."""

    index: tuple[int, ...]
    actual: str
    reference: str


@dataclass(frozen=True, slots=True)
class Plots:
    """Of the box from `starts` to `stops`: the whole tensor, or a part with its worst element."""

    tensor: str  # the `TensorResult.name`
    starts: tuple[int, ...]
    stops: tuple[int, ...]
    heat_map: ErrorMap | None
    channels: ErrorMap | None
    histogram: Histogram | None
    scatter: Scatter
    worst: tuple[WrongElement, ...]
