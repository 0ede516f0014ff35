"""The ways in which a replay can be varied, to find what the device computed instead."""

import numpy as np

from opdiff.core.dtypes import FLOAT16, Array
from opdiff.replay.protocol import Knob

RESIZE_MODES = ("half_pixel", "align_corners", "asymmetric")
OVERFLOW = Knob("hidden_overflow", "overflow", None, ("saturate", "inf"))
NODE_KNOBS = {
    "Resize": Knob("resize_mode", "coordinate_transformation_mode", "half_pixel", RESIZE_MODES),
    "Gelu": Knob("gelu_form", "approximate", "none", ("none", "tanh")),
    **{
        f"{kind}Normalization": Knob("epsilon", "epsilon", 1e-5)
        for kind in ("Batch", "Group", "Instance", "Layer")
    },
}


def narrowed(values: Array, overflow: str | None) -> Array:
    """Values within float16's range, as a chip that gives "inf" or one that "saturates"."""
    if not overflow or values.dtype.kind != "f":
        return values
    if overflow == "saturate":
        return np.asarray(np.clip(values, -FLOAT16.largest, FLOAT16.largest))
    return np.where(np.abs(values) > FLOAT16.largest, values * np.inf, values)
