"""One change to a replay."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from opdiff.replay.protocol import Replay

# Products that a kernel may add exactly before it rounds. A cube unit takes 16 at a time.
BLOCKS = (16, 1, 8, 32, 64, 128)
# The work of a replay is counted in elements. To start one node costs as much as this many.
STEP_WORK = 1 << 15


class Variant(NamedTuple):
    cause: str
    change: str  # completes "Replaying it with ..."
    replay: Replay


class Dial(NamedTuple):
    """A number that may have any other value. The value is found by fitting."""

    cause: str
    name: str
    stated: float
    turned_to: Callable[[float], Replay]
