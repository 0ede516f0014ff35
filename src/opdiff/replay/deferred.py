"""A sound operator's replay is seldom run again, so it is dropped, and found again if it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.replay.program import Program
from opdiff.replay.protocol import Contract, Declined, Replay
from opdiff.replay.rounding import EXACT, Rounding

if TYPE_CHECKING:
    from opdiff.core.result import Basis
    from opdiff.replay.own_error import OwnError


class Deferred(NamedTuple):
    basis: Basis
    traits: Trait
    is_guess: bool
    examine: Callable[[], OwnError | Message] | None = None  # None between processes

    @staticmethod
    def of(replay: Replay) -> Deferred:
        return Deferred(replay.basis, replay.traits, replay.is_guess)

    def found(self) -> Program:
        assert self.examine
        if isinstance(own := self.examine(), Message):
            raise Declined(own)
        return own.replay.found()

    def sample(self, centre: Sequence[int]) -> Box:
        return self.found().sample(centre)

    def parts(self) -> Iterator[Box]:
        return self.found().parts()

    def run(self, box: Box, rounding: Rounding = EXACT) -> Array:
        return self.found().run(box, rounding)

    def contract(self, rounding: Rounding = EXACT) -> Contract | None:
        return self.found().contract(rounding)

    def on_reference(self) -> Replay | None:
        return self.found().on_reference()
