"""Inputs for a model that was given none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from opdiff.core import limits
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.frameworks.inputs import Given, Input

_OPEN_EXTENT = 32  # for a dynamic axis other than the first


def random_inputs(
    declared: Sequence[Input], given: Given, shapes: Mapping[str, Shape], seed: int
) -> dict[str, Array]:
    """Normal floats. Integers are 0 or 1, which any embedding table and any mask accepts."""
    rng = np.random.default_rng(seed)
    arrays = {}
    for each in declared:
        spellings = (each.name, f"{each.name}:0", "")
        if any(name in given for name in spellings):
            continue
        stated = next((shapes[name] for name in spellings if name in shapes), each.shape)
        if stated is None:
            raise OpdiffError(Message("emulate.no_shape", name=each.name))
        shape = [
            extent if isinstance(extent, int) else _OPEN_EXTENT if axis else 1
            for axis, extent in enumerate(stated)
        ]
        if not 0 < np.prod(shape, dtype=float) <= limits.ELEMENTS:
            raise OpdiffError(Message("emulate.bad_shape", name=each.name, shape=str(shape)))
        values = (
            rng.standard_normal(shape) if each.dtype.kind == "f" else rng.integers(2, size=shape)
        )
        arrays[each.name] = np.asarray(values, each.dtype)
    return arrays
