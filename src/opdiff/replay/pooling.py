"""Evidence that many operators of one type give together: they all err to one side."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from opdiff.core import thresholds
from opdiff.core.graph import Port

if TYPE_CHECKING:
    from opdiff.replay.own_error import OwnError


def leaning_together(
    peers: Mapping[Port, OwnError], closer: Callable[[Port], OwnError | None]
) -> dict[Port, OwnError]:
    """The operators of one type that are wrong once their common sign counts as evidence.

    `closer` examines one of them again, under the lower limit for an error of one sign.
    """
    leanings = np.array([own.weight.leaning for own in peers.values()])
    if len(peers) < thresholds.FEWEST_PEERS:
        return {}
    by_chance = thresholds.PEERS_STANDARD_ERRORS * leanings.std(0, ddof=1) / math.sqrt(len(peers))
    if not np.any(np.abs(leanings.mean(0)) > np.maximum(by_chance, thresholds.POOLED_FLOORS)):
        return {}
    again = {port: own if own.weight.is_wrong else closer(port) for port, own in peers.items()}
    wrong = {port: own for port, own in again.items() if own and own.weight.is_wrong}
    return wrong if len(wrong) > thresholds.WRONG_PEERS_SHARE * len(peers) else {}
