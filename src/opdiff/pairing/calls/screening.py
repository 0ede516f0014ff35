"""The calls of a very long statistics dump that can matter to its diagnosis.

A summary is judged against the worst one before it, and its norm against the worst of the same call
in the earlier layers. One that stays below both is never at fault. Leaving those out changes no
culprit, and keeps the reports small enough to open.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

from opdiff.core import thresholds
from opdiff.core.calls import EARLIER, NEARBY, is_gradient, unnumbered
from opdiff.core.dtypes import FLOAT16
from opdiff.core.optypes import Trait, traits
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor
from opdiff.metrics.summarised import even_change, gap_between
from opdiff.pairing.calls.alignment import Alignment

LISTED = 10_000  # calls up to which every one is in the reports
_NEAR = 0.75  # of the worst error so far: the least bound that `growth` gives


def quiet_calls(found: Alignment, named: Collection[str], is_alone: bool) -> set[str]:
    """Never the last, the `named`, those with no twin, or those around or just before these."""
    if len(found.ours) <= LISTED:
        return set()
    screen, parents = _Screen(is_alone), {record.name: record.parent for record in found.ours}
    quiet, named = set(parents), {*named, found.ours[-1].name}
    for place, record in enumerate(found.ours):
        twin, screen.needed = found.twins.get(record.name), EARLIER
        if twin and record.name not in named and screen.passes(record, twin):
            continue
        for each in found.ours[max(place - screen.needed * bool(twin), 0) : place + 1]:
            name: str | None = each.name
            while name in quiet:
                quiet.remove(name)
                name = parents[name]
    return quiet


class _Screen:
    def __init__(self, is_alone: bool) -> None:
        self._is_alone = is_alone
        self.needed = EARLIER  # of the calls before this one, to judge it
        self._limit = 0.0
        self._seen: set[object] = set()  # pairs of dtypes, and of summaries
        self._has_other_bits = False
        self._shifts: dict[object, float] = {}

    def passes(self, record: OpRecord, twin: OpRecord) -> bool:
        """A call that may not be compared as it stands must not raise the limit."""
        if len(record.inputs) != len(twin.inputs) or len(record.outputs) != len(twin.outputs):
            return False
        ours = [*record.inputs.values(), *record.outputs.values()]
        pairs = [
            (one, other)
            for one, other in zip(
                ours, (*twin.inputs.values(), *twin.outputs.values()), strict=True
            )
            if isinstance(one, Tensor) and isinstance(other, Tensor)
            if one.shape == other.shape or one.size == other.size
        ]
        if len(pairs) < len(ours) or _holds_anything(record.type):
            return False
        is_quiet = True
        for place, (one, other) in enumerate(pairs):  # each may raise a limit
            is_quiet &= self._is_quiet(record, place, one, other)
        return is_quiet

    def _is_quiet(self, record: OpRecord, place: int, one: Tensor, other: Tensor) -> bool:
        ours, theirs = one.summary, other.summary
        if not (ours and theirs) or one.has_values or other.has_values:
            return False
        if (key := (ours, theirs)) in self._seen:
            return True
        self._seen.add(key)
        # The first tensor of a dtype sets the precision, and the first other checksum is an answer.
        is_first = (dtypes := (one.dtype, other.dtype)) not in self._seen
        self._seen.add(dtypes)
        if ours.checksum != theirs.checksum and not self._has_other_bits:
            is_first = self._has_other_bits = True
        gap = gap_between(ours, theirs, one.size or 1, other.dtype.largest)
        if not gap or gap.error is None or one.dtype.kind != "float":
            return bool(gap) and ours == theirs and not is_first
        # With no reference, what matters is any value that may be out of range.
        largest = min(one.dtype.largest, FLOAT16.largest)
        is_wild = self._is_alone and not max(ours.max or 0, -(ours.min or 0)) < largest
        is_void = any(gap.theirs[4:])  # NaN or inf on both sides: it counts as not compared
        is_quiet = gap.error <= self._limit and not (is_first or is_wild or is_void)
        if gap.carriers >= thresholds.TELLING:
            self._limit = max(self._limit, _NEAR * gap.error)
        if (change := abs(gap.gain - 1)) > FLOAT16.roundoff and theirs.norm:
            step = max(one.dtype.roundoff, FLOAT16.roundoff)
            even = even_change(change, gap.apart / theirs.norm, step)
            peers = unnumbered(f"{record.parent} {record.name}"), place, one.shape
            if even > (usual := self._shifts.get(peers, 0.0)):
                self._shifts[peers], is_quiet = even, False
                if even > thresholds.FLOORS * (step + usual) and not is_gradient(record.name):
                    self.needed = NEARBY + EARLIER
        return is_quiet


@cache
def _holds_anything(kind: str) -> bool:
    return bool(traits(kind) & (Trait.EMPTY | Trait.FILLS))
