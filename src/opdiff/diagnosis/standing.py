"""What the reference is still worth at each operator, after the rulings before it."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntFlag, auto
from functools import cache
from typing import TYPE_CHECKING

from opdiff.diagnosis.flow import Flow


class Standing(IntFlag):
    """Test with `&`. Combined, these are plain integers: an enum's operators are far slower."""

    if not TYPE_CHECKING:
        __and__ = __rand__ = int.__and__
        __or__ = __ror__ = int.__or__

    CLEAR = 0
    # These pass along the dataflow.
    AFTER_FAULT = auto()  # a culprit's error reaches it
    AFTER_CHOICE = auto()  # a tie or random numbers before it went another way
    AFTER_DRIFT = auto()  # it depends on weights that earlier steps have moved apart
    UNVOUCHED = auto()  # between that choice and here lies an operator that nothing could check
    IN_WRONG_GAP = auto()  # it reads undumped operators for which another was already blamed
    # These hold for one operator.
    INHERITS = auto()  # an input diverges for a reason other than rounding
    WRONG_REFERENCE = auto()  # one side of an input holds another tensor's values
    WRONG_FORWARD = auto()  # it is the gradient of code that was found wrong


@cache
def names_in(standing: Standing) -> tuple[str, ...]:
    """The flags as `report.json` lists them."""
    return tuple(name.lower() for name, flag in Standing.__members__.items() if standing & flag)


class Standings:
    """The flags that have reached each operator. A flag crosses each edge only once."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._by_op: dict[str, Standing] = {}

    def __getitem__(self, op: str) -> Standing:
        return self._by_op.get(op, _CLEAR)

    def mark(self, ops: Iterable[str], flag: Standing) -> None:
        """Give `flag` to these operators and all that follows. A gap ends at a measured one."""
        pending, flow = list(ops), self._flow
        while pending:
            if not self[name := pending.pop()] & flag:
                self._by_op[name] = self[name] | flag
                if not (flag is Standing.IN_WRONG_GAP and flow.is_measured(name)):
                    pending += flow.followers(name)


_CLEAR = Standing.CLEAR
