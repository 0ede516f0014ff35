"""Boxes: the parts of a tensor that replay and the probes look at."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from opdiff.core.dtypes import Array, widened
from opdiff.core.layouts import Shape
from opdiff.core.view import View

Box = tuple[slice, ...]


def whole(shape: Shape) -> Box:
    return tuple(slice(0, extent) for extent in shape)


def extents(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def read(view: View, box: Box) -> Array:
    """Narrow floats are widened, so that arithmetic on them does not round."""
    return widened(view.read(tuple(part.start for part in box), extents(box)))


def sample(shape: Shape, centre: Sequence[int], budget: int) -> Box:
    """A compact box around `centre`. The last axis is cut last, as that makes reads short."""
    sizes = list(shape)
    while math.prod(sizes) > budget:
        weights = [n * (1 if i < len(sizes) - 1 else 1 / 16) for i, n in enumerate(sizes)]
        axis = 0 if len(sizes) > 2 and sizes[0] > 1 else weights.index(max(weights))
        axis = axis if sizes[axis] > 1 else len(sizes) - 1
        sizes[axis] = -(-sizes[axis] // 2)
    return _aligned(shape, sizes, centre)


def slab(shape: Shape, centre: Sequence[int], budget: int) -> Box:
    """The box around `centre` that cuts only the leading axes, so that its order is the whole's."""
    return _aligned(shape, _slab_sizes(shape, budget), centre)


def slabs(shape: Shape, budget: int) -> Iterator[Box]:
    sizes = _slab_sizes(shape, budget)
    for cell in np.ndindex(*(-(-n // size) for n, size in zip(shape, sizes, strict=True))):
        yield _aligned(shape, sizes, [i * size for i, size in zip(cell, sizes, strict=True)])


def _slab_sizes(shape: Shape, budget: int) -> list[int]:
    sizes = list(shape)
    for axis in range(len(sizes)):
        room = max(budget // math.prod(sizes[axis + 1 :]), 1)
        sizes[axis] = min(sizes[axis], room // 16 * 16 or room)
    return sizes


def _aligned(shape: Shape, sizes: Sequence[int], centre: Sequence[int]) -> Box:
    starts = [index - index % size for index, size in zip(centre, sizes, strict=True)]
    return tuple(
        slice(s, min(s + size, n)) for s, size, n in zip(starts, sizes, shape, strict=True)
    )
