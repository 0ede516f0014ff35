"""A very long list of NamedTuples, kept by column in pages, at a tenth of the size of its objects.

Its items are made again when they are read. So they are equal to those given, but not the same
objects: never tell them apart with `is` or `id`.
"""

from __future__ import annotations

import marshal
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, count, islice, repeat
from operator import is_, methodcaller
from typing import Any, TypeVar

from opdiff.core.compact import make

T = TypeVar("T")
_Column = tuple[Any, ...]  # a function that yields the column's values, and its arguments

LONG = 25_000  # items. A shorter list stays as it is, which is faster to read
_PAGE = 256  # items
_OPEN_PAGES = 8
_TEXTS = ("path", "name")  # fields that are long and alike, and that nothing else refers to


def compacted(items: Iterable[T], kinds: Collection[type]) -> Sequence[T]:
    """A list or, if there are very many, a packed one."""
    if isinstance(items, PackedList) and len(items) > LONG:
        return items
    packed = PackedList(kinds, items)
    return packed if len(packed) > LONG else list(packed)


def mapped(function: Callable[..., T], items: Sequence[T], *more: Iterable[Any]) -> Sequence[T]:
    """As `map`, for a function that returns most items as they are. A packed list stays packed."""
    if isinstance(items, PackedList):
        return items.mapped(function, *more)
    return list(map(function, items, *more))


class PackedList(Sequence[T]):
    """NamedTuples of `kinds`, and mappings, are taken apart. Other objects stay shared.

    Nothing is packed until it has more than LONG items. Then only its last few are left whole.
    """

    def __init__(self, kinds: Collection[type], items: Iterable[T] = ()) -> None:
        self._kinds, self._pack = kinds, _Packer(kinds)
        self._pages: list[_Column] = []
        self._tail: list[T] = []
        self._page = lru_cache(_OPEN_PAGES)(partial(_opened, self._pages))
        rest = iter(items)
        while part := list(islice(rest, _PAGE)):
            self.extend(part)

    def extend(self, items: Iterable[T]) -> None:
        self._tail += items
        if self._pages or len(self._tail) > LONG:
            while len(self._tail) >= _PAGE:
                self._pages.append(self._pack(self._tail[:_PAGE]))
                del self._tail[:_PAGE]

    def __len__(self) -> int:
        return len(self._pages) * _PAGE + len(self._tail)

    def __getitem__(self, place: Any) -> Any:
        if not self._pages:
            return self._tail[place]
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        page, within = divmod(range(len(self))[place] if place < 0 else place, _PAGE)
        if page < len(self._pages):
            return self._page(page)[within]
        return self._tail[(page - len(self._pages)) * _PAGE + within]

    def __iter__(self) -> Iterator[T]:
        return chain(chain.from_iterable(map(self._page, range(len(self._pages)))), self._tail)

    def __reduce__(self) -> tuple[Any, ...]:
        """In columns, it passes between processes in a fifth of the time."""
        tail = _Packer(self._kinds, compress=False)(self._tail)
        return PackedList, (self._kinds,), (self._pages, tail)

    def __setstate__(self, state: tuple[list[_Column], _Column]) -> None:
        self._pages[:], self._tail = state[0], list(_values(state[1]))

    def field(self, name: str) -> PackedList[Any]:
        """One field of each item, which is read without making the others."""
        result = PackedList[Any](self._kinds)
        for page in self._pages:
            if page[0] is _tuples:
                result._pages.append(page[2 + page[1]._fields.index(name)])
            else:
                result._pages.append((iter, [getattr(item, name) for item in _values(page)]))
        result._tail = [getattr(item, name) for item in self._tail]
        return result

    def mapped(self, function: Callable[..., T], *more: Iterable[Any]) -> PackedList[T]:
        others, result = [iter(each) for each in more], PackedList[T](self._kinds)
        for number, page in enumerate(self._pages):
            old = self._page(number)
            new = list(map(function, old, *others))
            result._pages.append(page if all(map(is_, old, new)) else result._pack(new))
        result.extend(map(function, self._tail, *others))
        is_same = all(map(is_, [*self._pages, *self._tail], [*result._pages, *result._tail]))
        return self if is_same else result


def _opened(pages: list[_Column], number: int) -> list[Any]:
    return list(_values(pages[number]))


def _values(column: _Column) -> Iterator[Any]:
    values: Iterator[Any] = column[0](*column[1:])
    return values


class _Packer:
    def __init__(self, kinds: Collection[type], compress: bool = True) -> None:
        self._kinds, self._compress = kinds, compress
        # Most columns repeat one value, the same in every page. They share one tuple.
        self._repeats: dict[tuple[int, int], _Column] = {}

    def __call__(self, values: Sequence[Any]) -> _Column:
        """One value repeated, whole objects, mixed types, a column for each field, or mappings."""
        first, length = values[0] if values else None, len(values)
        if all(map(is_, values, repeat(first))):
            return self._repeats.setdefault((id(first), length), (repeat, first, length))
        types = list(dict.fromkeys(map(type, values)))
        if not any(kind in self._kinds or issubclass(kind, Mapping) for kind in types):
            return _packed_whole(values, types) if self._compress else (iter, values)
        if len(types) > 1:
            parts = [self([x for x in values if type(x) is kind]) for kind in types]
            return _mixed, bytes(map(types.index, map(type, values))), *parts
        if types[0] in self._kinds:
            fields = zip(values[0]._fields, zip(*values, strict=True), strict=True)
            texts = _TEXTS if self._compress else ()
            parts = [_packed_texts(x) if name in texts else self(x) for name, x in fields]
            return _tuples, types[0], *parts
        inner = list(chain.from_iterable(map(methodcaller("values"), values)))
        shared: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        keys = [shared.setdefault(each, each) for each in map(tuple, values)]
        return _mappings, self(keys), self(inner)


def _packed_whole(values: Sequence[Any], types: list[type]) -> _Column:
    """Integers in the narrowest array, and objects that recur by a code of one byte."""
    for code in "BIq" if types == [int] else "":
        with suppress(OverflowError):
            return iter, array(code, values)
    distinct = dict(zip(map(id, values), values, strict=True))
    if len(distinct) > min(len(values) // 2, 256):
        return iter, tuple(values)
    codes = dict(zip(distinct, count()))
    return _coded, tuple(distinct.values()), bytes(map(codes.__getitem__, map(id, values)))


def _coded(distinct: Sequence[T], codes: bytes) -> Iterator[T]:
    return map(distinct.__getitem__, codes)


def _packed_texts(texts: tuple[str, ...]) -> _Column:
    return _texts, zlib.compress(marshal.dumps(texts), level=1)


def _texts(compressed: bytes) -> Iterator[str]:
    return iter(marshal.loads(zlib.decompress(compressed)))


def _tuples(kind: Any, *fields: _Column) -> Iterator[Any]:
    return map(make, repeat(kind), zip(*map(_values, fields), strict=True))


def _mixed(choices: bytes, *parts: _Column) -> Iterator[Any]:
    return map(next, map(list(map(_values, parts)).__getitem__, choices))


def _mappings(keys: _Column, inner: _Column) -> Iterator[Any]:
    """`zip` stops at the end of each one's keys, and leaves the other values for the next."""
    return map(dict, map(zip, _values(keys), repeat(_values(inner))))
