"""Which inputs of an ONNX node steer its kernel, and are not just data.

A kernel trusts its divisors, indices, counts and sizes. With others than the reference's, it may
crash, hang or fill the memory. Other data only gives other results.
"""

from __future__ import annotations

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.optypes import Trait, traits
from opdiff.replay.program import Node

_BY_ALL_INPUTS = frozenset(
    """BlackmanWindow ConstantOfShape HammingWindow HannWindow MelWeightMatrix OneHot
    Range""".split()  # noqa: SIM905
)
# Their later inputs are floats that say where to read, or how much to make.
_BY_FLOATS = frozenset(
    "DeformConv GridSample MaxRoiPool Resize RoiAlign Upsample".split()  # noqa: SIM905
)
_DIVIDING = ("Div", "Mod")  # the least integer over -1 crashes too


def steers(node: Node, value: str, array: Array) -> bool:
    if not isinstance(array, np.ndarray | np.generic):  # a sequence
        return True
    if node.type in _BY_ALL_INPUTS or traits(node.type) & Trait.NESTS:
        return True
    is_whole = array.dtype.kind in "iu"
    if is_whole and node.type in _DIVIDING:
        return True
    # Integers of one byte are a quantised model's codes.
    is_count = is_whole and array.itemsize > 1
    return value in node.inputs[1:] and (is_count or node.type in _BY_FLOATS)
