"""The ways in which a kernel misreads one of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message

Misreading = Callable[[Array], Array]


def misreadings(
    name: str, shape: Shape, kind: str, result: Shape
) -> Iterator[tuple[str, Misreading]]:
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
    if len(shape) > 1 and shape[-1] == shape[-2] > 1:
        yield Message("variant.transposed", name=name), lambda x: x.swapaxes(-1, -2)
        yield Message("variant.mirrored", name=name), lambda x: x[..., ::-1, ::-1]
    for axis in (axis for axis, extent in enumerate(shape) if extent > 1):
        yield (
            Message("variant.first_only", name=name, axis=axis),
            lambda x, axis=axis: np.broadcast_to(x.take([0], axis), x.shape),  # type: ignore[misc]
        )
    for axis in range(1, len(shape)) if len(shape) == len(result) else ():
        if shape[axis] == 1 < min(shape[axis - 1], result[axis]):
            said = Message("variant.tiled", name=name, axis=axis - 1)
            yield said, partial(_tiled, axis, result[axis])


def _tiled(axis: int, count: int, values: Array) -> Array:
    """Groups that share a value, as attention's heads share keys, get them in turn instead."""
    shape = (*values.shape[:axis], count, *values.shape[axis + 1 :])
    return np.concatenate([values] * count, axis - 1).reshape(shape)


def misread(values: Array, misreading: Misreading) -> Array:
    return np.array(misreading(values), values.dtype, order="C")
