"""Arguments that are no tensors: an epsilon, a scale, an axis or a dtype."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from opdiff.core import thresholds
from opdiff.core.calls import Scalar
from opdiff.core.dtypes import BY_NAME
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor
from opdiff.metrics.measure import MASK_LEVEL
from opdiff.pairing.calls.records import call_of, tensors

# These say how or where a result is computed, and not what it is.
_MANNER = frozenset(
    """async_op copy device dst inplace layout memory_format non_blocking pin_memory requires_grad
    src tag _stacklevel""".split()  # noqa: SIM905
)
_DEVICE = re.compile(r"(?:cpu|cuda|npu)(?::\d+)?")
Dtypes = tuple[str, str]  # in which each of the two runs mostly computes


def differing(
    ours: OpRecord, theirs: OpRecord, usual: Dtypes
) -> Iterator[tuple[str, Scalar, Scalar]]:
    """Each argument that both calls state, and differently: its name or place, and both values."""
    call, other = call_of(ours), call_of(theirs).arguments
    if call.arguments == other:
        return
    firsts = [next((x for _, x in tensors(side.inputs)), None) for side in (ours, theirs)]
    for key, value in call.arguments.items():
        if (expected := other.get(key, value)) == value or key in _MANNER:
            continue
        if isinstance(value, float) or isinstance(expected, float):
            is_same = _is_same_number(value, expected, usual)
        elif call.module is not None:
            is_same = True  # a module's flags and counts are mostly its framework's bookkeeping
        elif isinstance(value, str) or isinstance(expected, str):
            is_same = _is_same_word(str(value), str(expected), usual)
        else:
            is_same = _is_same_axis(value, expected, *firsts)
        if not is_same:
            yield key, value, expected


def _is_same_number(one: Scalar, other: Scalar, usual: Dtypes) -> bool:
    """A number may come from a tensor, with its rounding. Any very low one fills a mask."""
    if isinstance(one, str) or isinstance(other, str):
        return False
    step = max(thresholds.FLOAT32_STEP, *(BY_NAME[name].roundoff for name in usual))
    is_undefined = math.isnan(one) and math.isnan(other)
    is_near = math.isclose(one, other, rel_tol=thresholds.FLOORS * step)
    return is_near or is_undefined or max(one, other) <= MASK_LEVEL


def _is_same_word(one: str, other: str, usual: Dtypes) -> bool:
    if _DEVICE.fullmatch(one) and _DEVICE.fullmatch(other):
        return True
    return (one.removeprefix("torch."), other.removeprefix("torch.")) == usual


def _is_same_axis(one: int, other: int, ours: Tensor | None, theirs: Tensor | None) -> bool:
    if ours is None or theirs is None:
        return False
    if ours.shape != theirs.shape:
        return True  # in another order of axes, numbers mean other things
    return min(one, other) < 0 <= max(one, other) and abs(one - other) == len(ours.shape)
