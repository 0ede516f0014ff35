"""Compiled operators that rank scores, or suppress boxes."""

from collections.abc import Callable

import numpy as np

from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.optypes import Trait
from opdiff.replay.contracts import Ranking, Suppression
from opdiff.replay.protocol import Contract
from opdiff.replay.rounding import EXACT
from opdiff.replay.runners.compiled.call import Call, Function

_TOP = ("TopK", "TopKD", "TopKV2", "TopKV2D")


def _compared(call: Call, slot: int) -> Array:
    return call.rounding(call._replace(rounding=EXACT).read(slot), Trait.THRESHOLD)


def _extreme(call: Call) -> Ranking:
    axis = call.axis("dimension", len(call.inputs[0].shape), 1)
    return Ranking(_compared(call, 0), axis, "Max" in call.op.type)


def _top(call: Call) -> Ranking | None:
    is_sorted = call.op.attrs.get("sorted", True)
    if call.slot == 0 and is_sorted:
        return None
    axis, is_largest = call.attr("dim"), call.attr("largest")
    return Ranking(_compared(call, 0), axis, is_largest, is_sorted, holds_values=call.slot == 0)


def _top_values(call: Call, box: Box) -> Array:
    axis = call.attr("dim")
    wide, back = call.spanning(box, [axis])
    x = call.read(0, wide)
    if not call.attr("largest"):
        return np.sort(x, axis)[back]
    reverse = np.negative if x.dtype.kind == "f" else np.invert  # NaN stays last
    return np.asarray(reverse(np.sort(reverse(x), axis))[back])


def _suppression(call: Call) -> Suppression:
    given = [_compared(call, slot) for slot in range(len(call.inputs))]
    return Suppression.of(given, bool(call.op.attrs.get("center_point_box")))


CONTRACTS: dict[str, Callable[[Call], Contract | None]] = {
    **dict.fromkeys(("ArgMax", "ArgMaxD", "ArgMaxV2", "ArgMin", "ArgMinD"), _extreme),
    **dict.fromkeys(_TOP, _top),
    **dict.fromkeys(("NonMaxSuppression", "NonMaxSuppressionV6"), _suppression),
}
REPLAYS: dict[str, Function] = dict.fromkeys(_TOP, _top_values)
