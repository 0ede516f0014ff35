"""One tensor against its reference, element by element."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.stats import Stats

if TYPE_CHECKING:
    from opdiff.core.result import Verdict


class Elements(NamedTuple):
    """Equally long columns."""

    position: Array  # in the flattened logical tensor
    actual: Array
    reference: Array
    absolute: Array
    relative: Array  # NaN where the reference is 0

    def take(self, which: Array | slice) -> Elements:
        return Elements(*(column[which] for column in self))


class Range(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class TensorComparison:
    verdict: Verdict
    reason: str  # why it diverges; a remark, or nothing, if it agrees
    name: str
    shape: Shape
    stats: Stats
    files: Mapping[str, str] = field(default_factory=dict, compare=False)  # written, by kind


@dataclass(frozen=True)
class ElementComparison:
    tensor: TensorComparison
    ops: tuple[str, ...]  # the operator's group
    originals: tuple[str, ...]
    axes: str  # the names of the coordinates, such as "N C H W"
    absolute: Range | None  # None where no element has one
    relative: Range | None
    worst_absolute: Elements | None
    worst_relative: Elements | None
    notes: tuple[str, ...] = ()  # what a reader must know
