"""Small forms of what a run holds once for each operator, of which it may have a million."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar, cast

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

    # Mapping's own forms of these take ten times as long.
    def get(self, slot: int, default: Any = None) -> Any:
        return self._item if slot == 0 else default

    def items(self) -> Any:
        return {0: self._item}.items()

    def values(self) -> Any:
        return (self._item,)


class ByNumber(Mapping[int, T]):
    """The places of a list that are not None, at a sixth of the size of the dict that it equals."""

    def __init__(self, items: list[T | None]) -> None:
        self._items = items

    def __getitem__(self, number: int) -> T:
        if number not in self:
            raise KeyError(number)
        return cast(T, self._items[number])

    def __contains__(self, number: Any) -> bool:
        return number is not None and number >= 0 and self._items[number] is not None

    def __iter__(self) -> Iterator[int]:
        return (number for number, item in enumerate(self._items) if item is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, number: Any, default: Any = None) -> Any:
        item = None if number is None or number < 0 else self._items[number]
        return default if item is None else item

    def values(self) -> Any:
        return [item for item in self._items if item is not None]


class Grouped(Mapping[str, Sequence[T]]):
    """Items by a name that few of them share. One that is alone needs no list."""

    def __init__(self, items: Iterable[T], name_of: Callable[[T], str]) -> None:
        self._first: dict[str, T] = {}
        self._several: dict[str, list[T]] = {}
        for item in items:
            first = self._first.setdefault(name := name_of(item), item)
            if first is not item:
                self._several.setdefault(name, [first]).append(item)

    def __getitem__(self, name: str) -> Sequence[T]:
        return self._several.get(name) or (self._first[name],)

    def __contains__(self, name: object) -> bool:
        return name in self._first

    def __iter__(self) -> Iterator[str]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)


NO_SLOTS: Mapping[int, Any] = {}


def with_slot(slots: Mapping[int, T], slot: int, item: T) -> Mapping[int, T]:
    """Add to what began as NO_SLOTS. The result replaces `slots`, which may have been changed."""
    if slots is NO_SLOTS and slot == 0:
        return _OnlySlotZero(item)
    grown = slots if slots and isinstance(slots, dict) else dict(slots.items())
    grown[slot] = item
    return grown
