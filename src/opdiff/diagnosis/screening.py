"""The calls of a very long statistics dump that are plainly sound, and need no place in a plan.

`growth` judges a summary against the worst one before it, and `norms` its norm against the same
call in the earlier layers. The screen gives each call the least allowance that either could, and
asks the rules. Leaving the sound ones out changes no culprit, and keeps the reports small.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cache

from opdiff.core import thresholds
from opdiff.core.calls import EARLIER, NEARBY, is_gradient
from opdiff.core.dtypes import FLOAT16, DType
from opdiff.core.graph import Op, Port
from opdiff.core.optypes import Trait, traits
from opdiff.core.precision import precision_of
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor
from opdiff.diagnosis import rules
from opdiff.diagnosis.evidence import growth, norms
from opdiff.diagnosis.ruling import Evidence
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import NEGLIGIBLE
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.metrics.summarised import gap_between
from opdiff.pairing.calls.alignment import Alignment

_UNWEIGHED = math.inf  # the excess of a tensor that only the whole diagnosis can weigh


def quiet_calls(found: Alignment, named: Collection[str], is_alone: bool) -> set[str]:
    """The names of the calls that can be left out.

    Never the last, the `named`, those with no twin, or those around or just before these.
    """
    screen, parents = _Screen(is_alone), {record.name: record.parent for record in found.ours}
    quiet, named = set(parents), {*named, found.ours[-1].name}
    for place, record in enumerate(found.ours):
        twin, screen.needed = found.twins.get(record.name), EARLIER
        excess = screen.excess(record, twin) if twin and record.name not in named else _UNWEIGHED
        if excess < _UNWEIGHED and _is_sound(record.type, math.frexp(excess)[1]):
            continue
        for each in found.ours[max(place - screen.needed * bool(twin), 0) : place + 1]:
            name: str | None = each.name
            while name in quiet:
                quiet.remove(name)
                name = parents[name]
    return quiet


@cache
def _is_sound(kind: str, exponent: int) -> bool:
    """Whether the rules find a call of this type sound.

    The ruling on an excess of 2 ** `exponent`. Rounded up so, one ruling serves many calls.
    """
    step = Step(Op("", kind), Port("", 0), None, (), traits(kind))
    return rules.ruling_on(step, Evidence("summary", 2.0**exponent)).check == "sound"


class _Screen:
    def __init__(self, is_alone: bool) -> None:
        self._is_alone = is_alone
        self.needed = EARLIER  # of the calls before this one, to judge it
        self._allowance = NEGLIGIBLE
        self._least_growth = growth.least_growth()
        self._seen: set[object] = set()  # of summaries, in pairs
        self._steps: dict[tuple[str, str], float] = {}  # by both sides' dtypes
        self._has_other_bits = False
        self._peers = norms.Peers()

    def excess(self, record: OpRecord, twin: OpRecord) -> float:
        """The error of a call's worst tensor, over its allowance.

        A call that may not be compared as it stands must not raise an allowance.
        """
        if len(record.inputs) != len(twin.inputs) or len(record.outputs) != len(twin.outputs):
            return _UNWEIGHED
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
            return _UNWEIGHED
        worst = 0.0
        for place, (one, other) in enumerate(pairs):  # each may raise an allowance
            if (excess := self._of_tensor(record, place, one, other)) > worst:
                worst = excess
        return worst

    def _of_tensor(self, record: OpRecord, place: int, one: Tensor, other: Tensor) -> float:
        ours, theirs = one.summary, other.summary
        if not (ours and theirs) or one.has_values or other.has_values:
            return _UNWEIGHED
        known = len(self._seen)
        self._seen.add((ours, theirs))
        if len(self._seen) == known:
            return 0.0
        # The first tensor of a dtype sets the precision, and the first other checksum is an answer.
        if is_first := (dtypes := (one.dtype.name, other.dtype.name)) not in self._steps:
            self._steps[dtypes] = _least_step(one.dtype)
        if ours.checksum != theirs.checksum and not self._has_other_bits:
            is_first = self._has_other_bits = True
        gap = gap_between(ours, theirs, one.size or 1, other.dtype.largest)
        if not gap or gap.error is None or one.dtype.kind != "float":
            return 0.0 if gap and ours == theirs and not is_first else _UNWEIGHED
        excess = gap.error / self._allowance
        if excess > 1 and gap.carriers >= thresholds.TELLING:
            self._allowance = max(self._allowance, self._least_growth * gap.error)
        if (change := abs(gap.gain - 1)) > (step := self._steps[dtypes]) and theirs.norm:
            port = Port(f"{record.parent} {record.name}", place)
            own, usual = self._peers.add(port, one.shape, change, gap.apart / theirs.norm, step)
            if own > usual:  # it sets the floor of the later layers
                excess = _UNWEIGHED
            if norms.is_unusual(own, step + usual) and not is_gradient(record.name):
                self.needed = NEARBY + EARLIER
        is_void = any(gap.theirs[4:])  # NaN or inf on both sides: it counts as not compared
        is_wild = self._is_alone and _may_be_out_of_range(one)
        return _UNWEIGHED if is_first or is_void or is_wild else excess


def _least_step(dtype: DType) -> float:
    """The least rounding step of this dtype.

    Settings, and coarser tensors before it, can only widen it.
    """
    return Settings().tolerances()[precision_of(dtype)].matrix_step


def _may_be_out_of_range(tensor: Tensor) -> bool:
    """Whether it may overflow its dtype or float16. With no reference, only that can matter."""
    assert tensor.summary
    peak = max(tensor.summary.max or 0, -(tensor.summary.min or 0))
    return not peak < min(tensor.dtype.largest, FLOAT16.largest)


@cache
def _holds_anything(kind: str) -> bool:
    return bool(traits(kind) & (Trait.EMPTY | Trait.FILLS))
