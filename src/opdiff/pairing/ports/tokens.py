"""Which row of the reference each of our rows is.

It is found once for all the tensors that count their rows alike. So a module that puts tokens in
the wrong order is wrong, and is not just matched anew.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.pairing.ports.nearest import bridged, distances, finite, levelled, located
from opdiff.pairing.ports.streams import Stream

MASK = "attention_mask"  # the keyword of the input that is 0 for padding
_SAMPLED = 32  # rows that confirm a pair
_SKETCHED = 48  # columns by which a row is recognised
_DEPTHS = 6  # pairs of streams that settle which of two equal tokens is which
_SETTLED_AT = (3, 4, 6, 10)  # pairs, after which an order is found again


@dataclass(eq=False)
class TokenOrder:
    rows: Array  # the reference's for each of ours, or -1
    is_real: tuple[Array, Array]  # on each side: the rows that no mask calls padding
    alike: list[tuple[Stream, Stream]] = field(default_factory=list)  # pairs that bore it out

    @cached_property
    def sampled(self) -> Array:
        """A few of our rows that the reference has."""
        known = np.flatnonzero(self.rows >= 0)
        return known[:: -(-len(known) // _SAMPLED)]

    @property
    def is_plain(self) -> bool:
        """Whether both sides have the same rows, in the same places."""
        return np.array_equal(self.rows, np.arange(len(self.is_real[1])))


class Tokens:
    def __init__(self, ours: Sequence[Stream], theirs: Sequence[Stream]) -> None:
        self._masks = _masks(ours), _masks(theirs)
        self._orders: dict[object, TokenOrder] = {}
        self._assumed: dict[object, TokenOrder] = {}
        self._sketch = lru_cache(maxsize=_SKETCHED)(_sketch)
        self._firsts = [next((x for x in side if x.is_float), None) for side in (ours, theirs)]
        self._first = self._firsts[0]

    @property
    def main(self) -> TokenOrder | None:
        """The first that was found, which is that of the model's tokens."""
        return next(iter(self._orders.values()), None)

    def known(self, ours: Stream, theirs: Stream) -> TokenOrder | None:
        return self._orders.get(self._key(ours, theirs))

    def found(self, ours: Stream, theirs: Stream) -> TokenOrder | None:
        """The known order, or else the one that these two streams show."""
        key = self._key(ours, theirs)
        if key in self._orders or ours.width != theirs.width or not ours.is_float:
            return self._orders.get(key)
        is_real = self._real(ours, theirs)
        rows = _rows(*levelled(self._sketch(ours), self._sketch(theirs)), is_real)
        # Only the model's own tokens may be many more on one side, as padding.
        is_whole = (rows >= 0)[is_real[0]].all() and is_real[0].any()
        if is_whole or (
            self._is_first(ours) and (rows >= 0).sum() >= len(rows) / thresholds.CLEARLY
        ):
            self._orders[key] = TokenOrder(rows, is_real, [(ours, theirs)])
        return self._orders.get(key)

    def assumed(self, ours: Stream, theirs: Stream) -> TokenOrder | None:
        """Rows in their places, for two streams of one shape whose values show no order."""
        is_moved = self.main and np.any(
            (self.main.rows >= 0) & (self.main.rows != np.arange(len(self.main.rows)))
        )
        if np.array_equal(ours.starts, theirs.starts) and not (is_moved and ours.count > 1):
            everything = np.ones(ours.count, bool)
            order = TokenOrder(np.arange(ours.count), (everything, everything))
            return self._assumed.setdefault(self._key(ours, theirs), order)
        return None

    def bear_out(self, order: TokenOrder, ours: Stream, theirs: Stream) -> bool:
        """Note a pair that is alike in this order. Returns whether the order was found again."""
        order.alike.append((ours, theirs))
        is_due = len(order.alike) in _SETTLED_AT and order in self._orders.values()
        return is_due and self._settled(order)

    def settle(self) -> None:
        for order in self._orders.values():
            self._settled(order)

    def _settled(self, order: TokenOrder) -> bool:
        """Find an order again, from all depths: equal tokens differ only by what they follow."""
        if order.is_plain:
            return False
        again = _rows(*self._features(order), order.is_real, is_bridged=False)
        is_kept = (again < 0) & ~np.isin(order.rows, again)  # a fault may have changed the row
        rows = bridged(np.where(is_kept, order.rows, again), order.is_real[1])
        if order is not self.main:  # only there is a lost row reported
            rows = np.where(rows < 0, order.rows, rows)
        order.rows = np.where(order.is_real[0], rows, -1)
        vars(order).pop("sampled", None)
        return True

    def unmatched(self) -> Iterator[str]:
        """Sentences on the tokens that only one side has, unless they are padding."""
        if not (order := self.main) or order.is_plain:
            return
        ours, theirs = order.alike[0]
        is_extra, is_lacking = order.is_real[0] & (order.rows < 0), order.is_real[1].copy()
        for each in self._orders.values():  # ranks may share the tokens out
            if each.alike[0][1].leading == theirs.leading:
                is_lacking[each.rows[each.rows >= 0]] = False
        if is_lacking.any():  # with no cache, the reference computes a token many times
            own, other = self._features(order)
            is_lacking[is_lacking] = located(other[is_lacking], own) < 0
        if is_extra.any() and not self._is_padding(ours, is_extra, self._masks[0]):
            yield Message("ports.extra_tokens", count=int(is_extra.sum()))
        if self._is_padding(theirs, is_lacking, self._masks[1]):
            order.is_real[1][is_lacking] = False
        elif is_lacking.any():
            yield Message("ports.lacking_tokens", count=int(is_lacking.sum()))

    def holds_last_tokens(self, orders: Sequence[TokenOrder], theirs: Stream) -> bool:
        """Whether we have each sequence's last token. An engine may compute no other logits."""
        is_main = self.main and self.main.alike[0][1].leading == theirs.leading
        is_real = (self.main if self.main and is_main else orders[0]).is_real[1]
        rows, shape = np.where(is_real, np.arange(theirs.count), -1), theirs.leading[-1]
        ends = rows[theirs.starts[-2] :].reshape(shape).max(1) if len(shape) == 2 else rows[-1:]
        return bool(np.isin(ends[ends >= 0], np.concatenate([x.rows for x in orders])).all())

    def _is_padding(self, stream: Stream, is_lone: Array, masks: Stream | None) -> bool:
        """With no mask to say so, padding is one token, repeated in a batch of sequences."""
        rows, is_batch = self._sketch(stream)[is_lone], len(stream.leading[0]) > 1
        return is_batch and not masks and len(rows) > 1 and bool(np.all(rows == rows[0]))

    def _is_first(self, ours: Stream) -> bool:
        return all(x.alike[0][0].outlet.rank != ours.outlet.rank for x in self._orders.values())

    def _features(self, order: TokenOrder) -> tuple[Array, Array]:
        pairs = order.alike[:: -(-len(order.alike) // _DEPTHS)]
        sides = zip(*(levelled(*map(self._sketch, pair)) for pair in pairs), strict=True)
        ours, theirs = (np.hstack(side) for side in sides)
        return ours, theirs

    def _key(self, ours: Stream, theirs: Stream) -> object:
        """Two experts that get as many tokens still get other ones."""
        is_all = self._first is None or ours.count == self._first.count
        scope = None if is_all or not ours.outlet.layer else ours.outlet.module.rpartition(".")[0]
        return ours.outlet.rank, ours.leading, theirs.leading, scope

    def _real(self, ours: Stream, theirs: Stream) -> tuple[Array, Array]:
        own, other = map(_unmasked, (ours, theirs), self._masks, self._firsts)
        return own, other


def _rows(
    ours: Array, theirs: Array, is_real: tuple[Array, Array], is_bridged: bool = True
) -> Array:
    own, other = map(np.flatnonzero, is_real)
    rows = np.full(len(ours), -1)
    if len(ours) == len(theirs):
        both = np.flatnonzero(is_real[0] & is_real[1])
        is_nested = len(ours) in (len(own), len(other)) or np.array_equal(own, other)
        if is_bridged and is_nested and np.all(distances(ours, theirs)[both] <= thresholds.GROSS):
            rows[both] = both
            is_real[0][:] = is_real[1][:] = rows >= 0  # one side's mask serves both
            return rows
    if len(own) and len(other):
        found = located(ours[own], theirs[other])
        rows[own] = np.where(found < 0, -1, other[found])
    if is_bridged and (rows >= 0).sum() > thresholds.MAJORITY * len(own):
        rows = np.where(is_real[0], bridged(rows, is_real[1]), -1)
    return rows


def _sketch(stream: Stream) -> Array:
    columns = slice(None, None, -(-stream.width // _SKETCHED))
    return finite(stream.take(np.arange(stream.count), columns))


def _masks(streams: Sequence[Stream]) -> Stream | None:
    return next((x for x in streams if x.outlet.label == MASK and len(x.parts[0].shape) == 2), None)


def _unmasked(stream: Stream, masks: Stream | None, first: Stream | None) -> Array:
    """A mask also covers the tokens in the cache, which come first."""
    if first and len(stream.leading[0]) == 1 and np.array_equal(stream.starts, first.starts):
        stream = first  # a module has flattened the batch
    is_real = [np.ones(math.prod(shape), bool) for shape in stream.leading]
    if masks and len(masks.parts) == len(stream.parts):
        for number, (mask, shape) in enumerate(zip(masks.parts, stream.leading, strict=True)):
            if len(shape) == 2 and shape[0] == mask.shape[0] and shape[1] <= mask.shape[-1]:
                is_real[number] = mask.read().reshape(shape[0], -1)[:, -shape[1] :].ravel() != 0
    return np.concatenate(is_real)
