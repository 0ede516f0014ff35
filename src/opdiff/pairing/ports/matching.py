"""The counterpart of each stream: proposed by names or by an earlier layer, decided by values.

A fault must never make a tensor lose its counterpart. So values overrule a proposal only where
what follows the tensor is right.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.pairing.ports.nearest import bridged, finite, located, typical_distance
from opdiff.pairing.ports.proposals import Proposals, Strip, Strips, is_same_code, is_whole, whole
from opdiff.pairing.ports.streams import Stream
from opdiff.pairing.ports.tokens import TokenOrder, Tokens

_BEHIND, _AHEAD = 12, 24  # streams of the reference around the last match, that are searched
_BLOCK = 8  # columns that are looked for together
_MOST_MISSES = 2  # layers in which a search may fail, before the others are spared it
_FOLLOWED = 32  # streams after one, among which its readers are
_NEXT = 2  # readers of a partial sum: a norm gives the sum with the residual second


class Counterpart(NamedTuple):
    strips: Strips
    order: TokenOrder
    distance: float
    is_share: bool = False  # it is the sum of this tensor over the ranks
    is_accused: bool = False  # a proposal holds, though noise does not explain its distance


class _Prospects(NamedTuple):
    best: Counterpart | None
    proposed: Counterpart | None
    limit: float  # the distance that the noise before it explains
    is_sure: bool


class StreamMatcher:
    def __init__(
        self, ours: Sequence[Stream], theirs: Sequence[Stream], proposals: Proposals
    ) -> None:
        self.tokens, self._ours, self._proposals = Tokens(ours, theirs), ours, proposals
        firsts: dict[object, Stream] = {}
        for stream in theirs:
            firsts.setdefault(stream.content, stream)
        self.originals, self._pool = firsts, [x for x in firsts.values() if x.is_float]
        self._places = {x: place for place, x in enumerate(self._pool)}
        self._peers: dict[object, list[Stream]] = {}
        for stream in ours:
            self._peers.setdefault(_on_any_rank(stream), []).append(stream)
        # A rank may hold only a share of what its module's name suggests.
        self._is_split = any(x.outlet.rank for x in (*ours, *theirs))
        self._first = theirs[0]
        step = max((x.parts[0].dtype.roundoff for x in (*ours, *theirs)), default=0)
        self._rounding = thresholds.OWN_ROUNDINGS * max(step, thresholds.FLOAT32_STEP)
        self._cursor, self._recent = 0, deque([0.0], 3)
        self._began: dict[int, int] = {}  # the cursor at each rank's first stream
        self._learned: dict[object, tuple[Stream, Counterpart]] = {}  # by family
        self._misses = Counter[object]()  # by family
        self._repeated: set[Stream] = set()  # whose form a later layer has too
        self._answered: set[object] = set()  # the reference's contents that each rank has matched
        self._options: dict[Stream, _Prospects] = {}
        self._made: dict[object, Stream] = {}  # the first of ours with each content
        self._sample = lru_cache(maxsize=4 * (_BEHIND + _AHEAD))(_sample)

    def matched(self, results: dict[object, Stream]) -> dict[Stream, Counterpart]:
        """`results`, by our content, must be compared whatever their values are."""
        for stream in self._ours:
            if stream.is_float:
                self._add(stream, results.get(stream.content))
        found = self._decided()
        for stream in self._ours:
            if stream not in found and (same := found.get(self._made.get(stream.content, stream))):
                found[stream] = same
            elif not stream.is_float and (same := self._of_integers(stream, results)):
                found[stream] = same
                self._made.setdefault(stream.content, stream)
        self.tokens.settle()
        return found

    def unreduced(self, found: dict[Stream, Counterpart]) -> Iterator[Stream]:
        """Partial sums after which the ranks still differ from each other."""
        for stream, options in self._options.items():
            is_first = stream is self._peers[_on_any_rank(stream)][0]
            if not (is_first and stream in found and found[stream].is_share):
                continue
            after = (x for x in self._readers(stream) if x in found and not found[x].is_share)
            readers = list(islice(after, _NEXT)) if found[stream].distance <= options.limit else []
            is_kept = any(self._keeps_shares(x, stream, found[stream].order) for x in readers)
            if is_kept or (readers and self._least_apart(readers[0], found) > options.limit):
                yield stream

    def _keeps_shares(self, reader: Stream, share: Stream, order: TokenOrder) -> bool:
        """Whether its ranks differ as the shares do. The error that all have gathered cancels."""
        if (reader.width, reader.leading) != (share.width, share.leading):
            return False
        ranks = (self._peers[_on_any_rank(x)] for x in (reader, share))
        gaps = [self._sample(x[0], order, True) - self._sample(x[-1], order, True) for x in ranks]
        return bool(gaps[1].any()) and typical_distance(*gaps) < thresholds.MAJORITY

    def _least_apart(self, stream: Stream, found: dict[Stream, Counterpart]) -> float:
        """Of its ranks from each other, and of each from the reference."""
        peers = [x for x in self._peers[_on_any_rank(stream)] if x in found]
        own = [self._sample(x, found[stream].order, True) for x in peers]
        return min(typical_distance(own[0], own[-1]), *(found[x].distance for x in peers))

    def _add(self, stream: Stream, result: Stream | None) -> None:
        began = self._began.setdefault(stream.outlet.rank, self._cursor)
        first = self._made.setdefault(stream.content, stream)
        named = whole(result) if result else self._proposals.by_name(stream)
        if named and not result and self._place(named) < began - _BEHIND // 2:
            named = ()  # each stage of a pipeline may count its layers from 0
        is_firm = bool(result) or (is_same_code(stream, named) and not self._is_split)
        earlier = self._options.get(first)
        if earlier and not (is_firm and named):  # a copy has the counterpart of its original
            if not earlier.best and (proposed := self._tried(stream, named)):
                self._options[first] = earlier._replace(best=proposed, proposed=proposed)
            return
        noise = thresholds.CLEARLY * statistics.median(self._recent)
        limit = min(max(noise, self._rounding), thresholds.GROSS)
        proposed = self._tried(stream, named)
        if proposed and is_firm:
            options = _Prospects(proposed, proposed, limit, True)
        elif earlier:
            return
        else:
            options = self._weighed(stream, proposed, limit)
        self._options[stream] = options
        if not (best := options.best):
            return
        if not earlier:
            self._recent.append(best.distance)
            self._cursor = max(self._place(best.strips), self._cursor - _BEHIND // 2)
        self._answered.update((stream.outlet.rank, x.content) for x, _ in best.strips)
        if best.distance <= limit:
            if options.is_sure or stream.family not in self._learned:
                self._learned[stream.family] = stream, best
            is_plain = is_whole(best.strips) and not (best.is_share or earlier)
            if is_plain and self.tokens.bear_out(best.order, stream, best.strips[0].stream):
                self._sample.cache_clear()

    def _as_in_other_layers(self, stream: Stream) -> Counterpart | None:
        if stream.family not in self._learned:
            return None
        peer, known = self._learned[stream.family]
        strips = self._proposals.shifted(known.strips, stream.outlet.layer - peer.outlet.layer)
        return self._tried(stream, strips, known.is_share)

    def _weighed(self, stream: Stream, proposed: Counterpart | None, limit: float) -> _Prospects:
        usual = self._as_in_other_layers(stream)
        if usual and not (proposed and proposed.distance <= min(limit, usual.distance)):
            proposed = usual
            if usual.distance <= thresholds.GROSS:
                self._repeated.add(self._learned[stream.family][0])
        if proposed and proposed.distance <= limit:
            return _Prospects(proposed, proposed, limit, True)
        is_hopeless = self._misses[stream.family] >= _MOST_MISSES
        best = None if is_hopeless else self._searched(stream, limit)
        self._misses[stream.family] += not (best or proposed)
        if proposed and not (best and thresholds.CLEARLY * best.distance < proposed.distance):
            return _Prospects(proposed, proposed, limit, proposed.distance <= thresholds.GROSS)
        if not best:
            return _Prospects(None, None, limit, False)
        is_new = all((stream.outlet.rank, x.content) not in self._answered for x, _ in best.strips)
        if best.distance > limit:  # a wrong tensor may well resemble an earlier one
            return _Prospects(best if is_new else proposed, proposed, limit, False)
        # No fault gives just the values of a tensor that is yet to be computed.
        return _Prospects(best, proposed, limit, (is_new and is_whole(best.strips)) or not proposed)

    def _tried(self, stream: Stream, strips: Strips, is_share: bool = False) -> Counterpart | None:
        """A proposal, with its distance. None if the rows of the two cannot be paired."""
        if not strips:
            return None
        other = strips[0].stream
        order = self.tokens.found(stream, other) or self.tokens.assumed(stream, other)
        return self._measured(stream, strips, order, is_share) if order else None

    def _measured(
        self, stream: Stream, strips: Strips, order: TokenOrder, is_share: bool = False
    ) -> Counterpart:
        theirs = np.hstack([self._sample(x, order, False)[:, columns] for x, columns in strips])
        distance = typical_distance(self._sample(stream, order, True), theirs)
        if len(peers := self._peers[_on_any_rank(stream)]) > 1:
            summed = typical_distance(
                np.sum([self._sample(x, order, True) for x in peers], 0), theirs
            )
            is_clear = thresholds.CLEARLY * summed < distance and summed <= thresholds.GROSS
            if is_share or is_clear:
                return Counterpart(strips, order, summed, True)
        return Counterpart(strips, order, distance)

    def _searched(self, stream: Stream, limit: float) -> Counterpart | None:
        """The nearest of the reference's streams around here, whole or in strips."""
        near = self._pool[max(self._cursor - _BEHIND, 0) : self._cursor + _AHEAD]
        near = [x for x in near if x.outlet.phase == stream.outlet.phase]
        by_order: dict[TokenOrder, list[Stream]] = {}
        for other in near:
            if order := self.tokens.known(stream, other):
                by_order.setdefault(order, []).append(other)
        for other in () if by_order else near:
            if order := self.tokens.found(stream, other):
                by_order.setdefault(order, []).append(other)
        found = [
            self._measured(stream, whole(other), order)
            for order, others in by_order.items()
            for other in others
            if other.width == stream.width
        ]
        if not any(each.distance <= limit for each in found):
            cut = ((self._in_strips(stream, order, x), order) for order, x in by_order.items())
            found += [self._measured(stream, strips, order) for strips, order in cut if strips]
        best = min(found, key=lambda each: each.distance, default=None)
        return best if best and best.distance <= thresholds.GROSS else None

    def _in_strips(self, stream: Stream, order: TokenOrder, others: list[Stream]) -> Strips:
        """Columns are found as rows are, so fused, interleaved and cut tensors need no rule."""
        size = math.gcd(stream.width, _BLOCK)
        others = [x for x in others if not x.width % size]
        if not others or size * len(order.sampled) < thresholds.TELLING:
            return ()
        theirs = np.hstack([self._sample(x, order, False) for x in others])
        own, other = (
            x.reshape(-1, size * len(order.sampled))
            for x in (y.T for y in _by_rows(self._sample(stream, order, True), theirs))
        )
        found = located(own, other)
        if (found >= 0).mean() > thresholds.MAJORITY:
            found = bridged(found, np.ones(len(other), bool))
        if found.min() < 0:
            return ()
        columns = (size * found[:, None] + np.arange(size)).ravel()
        starts = np.cumsum([0, *(x.width for x in others)])
        owners = np.searchsorted(starts, columns, "right") - 1
        ends = np.flatnonzero(np.diff(owners)) + 1
        return tuple(
            Strip(others[owner[0]], part - starts[owner[0]])
            for owner, part in zip(np.split(owners, ends), np.split(columns, ends), strict=True)
        )

    def _decided(self) -> dict[Stream, Counterpart]:
        """Where values and proposal disagree, what follows decides, and then the other layers."""
        after: dict[Stream, float] = {}  # for the doubtful streams: the distance of what follows
        families: dict[object, list[Stream]] = {}
        for stream, options in reversed(self._options.items()):
            families.setdefault(stream.family, []).append(stream)
            if not options.is_sure:
                after[stream] = self._distance_after(stream, after)
            if not options.best and after[stream] > options.limit:
                # A fault may have spoiled it before any layer had shown its form.
                usual = self._as_in_other_layers(stream)
                self._options[stream] = options._replace(best=usual, proposed=usual)
        found: dict[Stream, Counterpart] = {}
        for members in families.values():
            found.update(self._of_family(members, after))
        return found

    def _distance_after(self, stream: Stream, known: dict[Stream, float]) -> float:
        """At the next call that reads it. `known` has the answers for later streams."""
        readers = ((x, self._options[x].best) for x in self._readers(stream) if x in self._options)
        compared = ((x, best.distance) for x, best in readers if best)
        for _, of_call in groupby(compared, lambda x: (x[0].call.name, x[0].outlet.way)):
            return max(known.get(x, distance) for x, distance in of_call)
        return math.inf

    def _of_family(
        self, members: list[Stream], after: dict[Stream, float]
    ) -> Iterator[tuple[Stream, Counterpart]]:
        options = {x: (each.best, *each[1:]) for x in members if (each := self._options[x]).best}
        nearest = min((x[0].distance for x in options.values()), default=math.inf)
        cleared = {x for x, each in options.items() if after.get(x, math.inf) <= each[2]}
        is_unlike = any(
            options[x][0].distance > max(options[x][2], thresholds.CLEARLY * after[x])
            for x in cleared
        )
        for stream, (best, proposed, limit, is_sure) in options.items():
            stands_out = best.distance > thresholds.CLEARLY * nearest
            if is_unlike and not (stands_out or best.distance <= self._rounding):
                continue  # in every layer it only resembles a tensor of the reference
            is_right = (stream in cleared and best.distance <= limit) or stream in self._repeated
            chosen = best if is_sure or is_right else proposed or best
            yield stream, chosen._replace(is_accused=chosen is proposed and chosen.distance > limit)

    def _readers(self, stream: Stream) -> Iterator[Stream]:
        """The next new values that may depend on it: not those of a module beside it."""
        reached, fed = {stream.content}, set[str]()
        later = self._ours[stream.place : stream.place + _FOLLOWED * len(self._began)]
        for other in (x for x in later if x.outlet.rank == stream.outlet.rank):
            is_new = self._made.get(other.content) is other and other is not stream
            own, outer = stream.outlet.module, other.outlet.module
            is_around = own.startswith(f"{outer}.") if outer else bool(own)
            if is_new and (other.outlet.way == "inputs" or is_around or other.call.name in fed):
                reached.add(other.content)
                yield other
            if other.outlet.way == "inputs" and other.content in reached:
                fed.add(other.call.name)

    def _of_integers(self, stream: Stream, results: dict[object, Stream]) -> Counterpart | None:
        """Ids and positions are too alike to be searched for, so only names pair them."""
        result = results.get(stream.content)
        strips = whole(result) if result else self._proposals.by_name(stream)
        if not strips and stream.place < len(self._began) and not self._first.is_float:
            strips = whole(self._first)  # both models are given their tokens first
        if not (found := self._tried(stream, strips)):
            return None
        is_firm = result or is_same_code(stream, strips) or not stream.outlet.label.isdigit()
        return found if is_firm or not found.distance else None  # most are equal

    def _place(self, strips: Strips) -> int:
        return max(self._places.get(self.originals[x.content], 0) for x, _ in strips)


def _on_any_rank(stream: Stream) -> object:
    """Equal for one stream on all the ranks of a pipeline's stage."""
    return stream.outlet[1:], stream.call.timestamp, stream.width, stream.leading


def _sample(stream: Stream, order: TokenOrder, is_ours: bool) -> Array:
    return finite(stream.take(order.sampled if is_ours else order.rows[order.sampled]))


def _by_rows(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """Both, with each token at one size: the first can be far larger than the others."""
    sizes = np.abs(ours).mean(1, keepdims=True)
    sizes[sizes == 0] = 1
    return ours / sizes, theirs / sizes
