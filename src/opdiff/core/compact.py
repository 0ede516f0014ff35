"""Small forms of what a run holds once for each operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

T = TypeVar("T")

# `make(Kind, values)` is a NamedTuple of all its values, in half the time of `Kind(*values)`.
make = tuple.__new__


def also_dataclass(kind: type[T]) -> type[T]:
    """A NamedTuple that `dataclasses.asdict`, `replace` and orjson take for a frozen dataclass."""
    return dataclass(frozen=True, init=False, repr=False, eq=False, match_args=False)(kind)


class Slotted:
    """For frozen dataclasses with slots, which otherwise pickle one field at a time."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        kind: type = type(self)
        return kind, _fields_getter(kind)(self)


@cache
def _fields_getter(kind: Any) -> Callable[[Any], tuple[Any, ...]]:
    return attrgetter(*kind.__dataclass_fields__)


class _OnlySlotZero(Mapping[int, T]):
    """A fifth of the size of the dict that it equals."""

    __slots__ = ("_item",)

    def __init__(self, item: T) -> None:
        self._item = item

    def __getitem__(self, slot: int) -> T:
        if slot != 0:
            raise KeyError(slot)
        return self._item

    def __iter__(self) -> Iterator[int]:
        return iter((0,))

    def __len__(self) -> int:
        return 1

    def __repr__(self) -> str:
        return repr({0: self._item})

    def __reduce__(self) -> tuple[Any, ...]:
        return _OnlySlotZero, (self._item,)

    # Mapping's own forms of these take ten times as long.
    def get(self, slot: int, default: Any = None) -> Any:
        return self._item if slot == 0 else default

    def items(self) -> Any:
        return {0: self._item}.items()

    def values(self) -> Any:
        return (self._item,)


NO_SLOTS: Mapping[int, Any] = {}


def with_slot(slots: Mapping[int, T], slot: int, item: T) -> Mapping[int, T]:
    """Add to what began as NO_SLOTS. The result replaces `slots`, which may have been changed."""
    if slots is NO_SLOTS and slot == 0:
        return _OnlySlotZero(item)
    grown = slots if slots and isinstance(slots, dict) else dict(slots.items())
    grown[slot] = item
    return grown
