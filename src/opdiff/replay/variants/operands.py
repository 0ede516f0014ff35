"""The ways in which a kernel misreads the values of one of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.messages import Message

Misreading = Callable[[Array], Array]


def misreadings(name: str, kind: str) -> Iterator[tuple[str, Misreading]]:
    """The words and the function of each. `kind` is that of the input's NumPy dtype."""
    yield Message("variant.ignored", name=name, value=0), np.zeros_like
    yield Message("variant.ignored", name=name, value=1), np.ones_like
    if kind == "f":
        yield Message("variant.negated", name=name), np.negative
    if kind == "b":
        yield Message("variant.inverted", name=name), np.logical_not
    if kind == "i":
        yield Message("variant.not_negative", name=name), lambda x: np.maximum(x, 0)
        yield Message("variant.held_in", name=name, dtype="int32"), lambda x: x.astype(np.int32)
        yield Message("variant.held_in", name=name, dtype="float16"), lambda x: x.astype("f2")
        yield Message("variant.held_in", name=name, dtype="float32"), lambda x: x.astype("f4")
        for shift in (-1, 1):
            yield Message("variant.shifted", name=name, shift=shift), partial(np.add, shift)


def misread(values: Array, misreading: Misreading) -> Array:
    return np.array(misreading(values), values.dtype, order="C")
