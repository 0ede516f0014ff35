"""`Stats` as one record of bytes, as a run holds one for each of its tensors.

It takes a quarter of the memory of the numbers' objects, and passes quickly between processes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from struct import Struct, calcsize
from typing import Any

from opdiff.core.compact import make
from opdiff.core.stats import Element, Side, Slice, Stats

_Index = tuple[int, ...]

# The record, as `struct` spells it. An index has only its length there, or -1 for None. The numbers
# of the two indices follow the last field.
_CODES = {
    "count": "I", "finite": "I", "differing": "I", "nonfinite_mismatches": "I", "saturated": "I",
    "cosine": "d", "max_abs_error": "d", "accumulated_relative_error": "d", "relative_error": "d",
    "kl_divergence": "d", "mean_abs_error": "d", "rms_error": "d", "max_relative_error": "d",
    "mean_relative_error": "d", "gain": "d", "peak_error": "d", "typical_error": "d",
    "lost_rms": "d", "lost_max": "d",
    "actual": "4d2I", "reference": "4d2I", "worst_slice": "b2I2d", "worst_dense_slice": "b2I2d",
    "worst_element": "2db", "first_nonfinite_mismatch": "b",
}  # fmt: skip
_FIXED = "=" + "".join(_CODES.values())
_INDICES = calcsize(_FIXED)
_OPTIONAL = ("cosine", "relative_error", "kl_divergence", "gain")
_UNDEFINED = -sys.float_info.max  # stands for None in those, which are never so low
_MOST_COUNTED = 2**32 - 1  # elements. A larger tensor has an ordinary `Stats`
_NO_SLICE = (-1, 0, 0, 0.0, 0.0)


class PackedStats(Stats, bytes):  # type: ignore[misc]
    """Each field is unpacked when it is read. Results show `unpacked()`."""

    __hash__ = Stats.__hash__

    def __new__(cls, **fields: Any) -> Any:
        """For `dataclasses.replace`, whose result is an ordinary `Stats`."""
        return Stats(**fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stats) and self.unpacked() == other.unpacked()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __str__(self) -> str:
        return repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_record, (self[:],)

    def unpacked(self) -> Stats:
        stats = object.__new__(Stats)
        vars(stats).update(zip(Stats.__dataclass_fields__, _every_field(self), strict=True))
        return stats

    def as_dict(self) -> dict[str, Any]:
        """What `dataclasses.asdict` gives, spelled out: it is most of a report.json."""
        (
            count, finite, differing, mismatches, saturated, cosine, max_abs, accumulated, relative,
            kl, mean_abs, rms, max_relative, mean_relative, gain, peak, typical, lost_rms, lost_max,
        ) = _read_numbers(self)  # fmt: skip
        worst = self.worst_element
        return {
            "count": count, "finite": finite, "differing": differing,
            "nonfinite_mismatches": mismatches,
            "first_nonfinite_mismatch": self.first_nonfinite_mismatch, "saturated": saturated,
            "actual": _side(*_read_actual(self)), "reference": _side(*_read_reference(self)),
            "cosine": None if cosine == _UNDEFINED else cosine, "max_abs_error": max_abs,
            "accumulated_relative_error": accumulated,
            "relative_error": None if relative == _UNDEFINED else relative,
            "kl_divergence": None if kl == _UNDEFINED else kl, "mean_abs_error": mean_abs,
            "rms_error": rms, "max_relative_error": max_relative,
            "mean_relative_error": mean_relative, "gain": None if gain == _UNDEFINED else gain,
            "peak_error": peak, "typical_error": typical, "lost_rms": lost_rms,
            "lost_max": lost_max,
            "worst_element":
                worst and {"index": worst[0], "actual": worst[1], "reference": worst[2]},
            "worst_slice": _slice(*_read_slice(self)),
            "worst_dense_slice": _slice(*_read_dense_slice(self)),
            "unmasked": None, "summarised": False,
        }  # fmt: skip


def _side(mean: float, std: float, low: float, high: float, nan: int, inf: int) -> object:
    return {"mean": mean, "std": std, "min": low, "max": high, "nan": nan, "inf": inf}


def _slice(axis: int, index: int, count: int, error: float, size: float) -> object:
    if axis < 0:
        return None
    return {"axis": axis, "index": index, "count": count, "error_rms": error, "reference_rms": size}


def packed(
    count: int, finite: int, differing: int, nonfinite_mismatches: int,
    first_nonfinite_mismatch: _Index | None, saturated: int,
    actual: Sequence[float], reference: Sequence[float], cosine: float | None,
    max_abs_error: float, accumulated_relative_error: float, relative_error: float | None,
    kl_divergence: float | None, mean_abs_error: float, rms_error: float,
    max_relative_error: float, mean_relative_error: float, gain: float | None,
    peak_error: float, typical_error: float, lost_rms: float, lost_max: float,
    worst_element: tuple[_Index, float, float] | None,
    worst_slice: Sequence[float] | None, worst_dense_slice: Sequence[float] | None,
) -> Stats:  # fmt: skip
    """The fields of `Stats`. Its parts may be plain tuples."""
    first = first_nonfinite_mismatch
    if count > _MOST_COUNTED:
        return Stats(
            count, finite, differing, nonfinite_mismatches, first, saturated, make(Side, actual),
            make(Side, reference), cosine, max_abs_error, accumulated_relative_error,
            relative_error, kl_divergence, mean_abs_error, rms_error, max_relative_error,
            mean_relative_error, gain, peak_error, typical_error, lost_rms, lost_max,
            make(Element, worst_element) if worst_element else None,
            make(Slice, worst_slice) if worst_slice else None,
            make(Slice, worst_dense_slice) if worst_dense_slice else None,
        )  # fmt: skip
    worst, worst_actual, worst_reference = worst_element or (None, 0.0, 0.0)
    indices = (worst or ()) + (first or ())
    record = _whole(len(indices)).pack(
        count, finite, differing, nonfinite_mismatches, saturated,
        _UNDEFINED if cosine is None else cosine, max_abs_error, accumulated_relative_error,
        _UNDEFINED if relative_error is None else relative_error,
        _UNDEFINED if kl_divergence is None else kl_divergence,
        mean_abs_error, rms_error, max_relative_error, mean_relative_error,
        _UNDEFINED if gain is None else gain, peak_error, typical_error, lost_rms, lost_max,
        *actual, *reference, *(worst_slice or _NO_SLICE), *(worst_dense_slice or _NO_SLICE),
        worst_actual, worst_reference, -1 if worst is None else len(worst),
        -1 if first is None else len(first), *indices,
    )  # fmt: skip
    return _of_record(record)


def _of_record(record: bytes) -> Stats:
    return bytes.__new__(PackedStats, record)


@cache
def _whole(indices: int) -> Struct:
    return Struct(f"{_FIXED}{indices}I")


@cache
def _integers(count: int) -> Struct:
    return Struct(f"={count}I")


def _unpacker(*names: str) -> Callable[[bytes], tuple[Any, ...]]:
    """What reads these fields' numbers from a record, and skips the rest."""
    codes = (x if name in names else f"{calcsize('=' + x)}x" for name, x in _CODES.items())
    return Struct("=" + "".join(codes)).unpack_from


def _reader(name: str) -> Callable[[bytes], Any]:
    read = _unpacker(name)

    def number(record: bytes) -> Any:
        return read(record)[0]

    def optional(record: bytes) -> float | None:
        (value,) = read(record)
        return None if value == _UNDEFINED else value

    def side(record: bytes) -> Side:
        return make(Side, read(record))

    def part(record: bytes) -> Slice | None:
        numbers = read(record)
        return None if numbers[0] < 0 else make(Slice, numbers)

    def element(record: bytes) -> Element | None:
        actual, reference, rank = read(record)
        if rank < 0:
            return None
        return make(Element, (_integers(rank).unpack_from(record, _INDICES), actual, reference))

    def index(record: bytes) -> _Index | None:
        (rank,) = read(record)
        return None if rank < 0 else _integers(rank).unpack_from(record, len(record) - 4 * rank)

    by_code = {"4d2I": side, "b2I2d": part, "2db": element, "b": index}
    return optional if name in _OPTIONAL else by_code.get(_CODES[name], number)


_every_field = attrgetter(*Stats.__dataclass_fields__)
_read_numbers = _unpacker(*(name for name, code in _CODES.items() if code in ("I", "d")))
_read_actual, _read_reference, _read_slice, _read_dense_slice = map(
    _unpacker, ("actual", "reference", "worst_slice", "worst_dense_slice")
)
for _name in _CODES:
    setattr(PackedStats, _name, property(_reader(_name)))
