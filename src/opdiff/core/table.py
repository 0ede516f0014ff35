"""A long list of dataclasses, kept by column. Its items are made only when they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_NEAR = 1024  # items


class Derived(Generic[T]):
    """A column that takes no memory: a function of other columns, computed whenever it is read."""

    def __init__(self, function: Callable[..., T], *sources: Column) -> None:
        self._function, self._sources = function, sources

    def __len__(self) -> int:
        return len(self._sources[0])

    def __getitem__(self, place: int) -> T:
        return self._function(*[source[place] for source in self._sources])

    def __iter__(self) -> Iterator[T]:
        return map(self._function, *self._sources)


Column = Sequence[Any] | Derived[Any]


def field_of(items: Column, name: str) -> Column:
    return Derived(attrgetter(name), items)


def sparse(values: Mapping[int, T], length: int) -> Derived[T | None]:
    """A column that is None except at these places."""
    return Derived(values.get, range(length))


def map_shared(function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T | None]:
    """As `map`, but None stays None, and an object that recurs nearby is worked on once."""
    known: dict[int, tuple[T, Any]] = {}  # with the object, so that its id stays its own
    for item in items:
        if item is None:
            yield None
            continue
        if (found := known.get(id(item))) is None:
            if len(known) > _NEAR:
                known.clear()
            found = known[id(item)] = function(item), item
        yield found[0]


class Table(Generic[T]):
    def __init__(
        self,
        kind: type[T],
        columns: Mapping[str, Column],
        shown: Mapping[str, Callable[[Any], Any]] | None = None,
    ) -> None:
        """`columns` are all the fields, in order. `shown` turns a column's values into items'."""
        self.kind, self.columns, self._shown = kind, columns, shown or {}

    @staticmethod
    def of(kind: Any, items: Sequence[T]) -> Table[T]:
        return Table(kind, {name: field_of(items, name) for name in kind.__dataclass_fields__})

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, place: int) -> T:
        return next(self._items([column[place]] for column in self.columns.values()))

    def __iter__(self) -> Iterator[T]:
        return self._items(self.columns.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)

    def values(self, *names: str) -> Iterator[tuple[Any, ...]]:
        """These fields of each item."""
        return zip(*map(self.columns.__getitem__, names), strict=True)

    def places(self, name: str, *wanted: object) -> list[int]:
        """Of the items whose field has one of these values."""
        return [place for place, value in enumerate(self.columns[name]) if value in wanted]

    def where(self, name: str, *wanted: object) -> Iterator[T]:
        return map(self.__getitem__, self.places(name, *wanted))

    def _items(self, columns: Iterable[Iterable[Any]]) -> Iterator[T]:
        fields = [
            map_shared(self._shown[name], column) if name in self._shown else column
            for name, column in zip(self.columns, columns, strict=True)
        ]
        return map(self.kind, *fields)


class TupleOnDemand:
    """A dataclass's field that may be given a `Table`, and always reads as a tuple."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        if owner is None:
            return self
        if isinstance(items := vars(owner)[self._name], Table):
            items = vars(owner)[self._name] = tuple(items)
        return items

    def __set__(self, owner: object, items: object) -> None:
        vars(owner)[self._name] = items
