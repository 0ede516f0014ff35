"""Boxes: parts of a tensor, read one at a time so that memory does not grow with its size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from opdiff.core import cancel
from opdiff.core.dtypes import Array, widened
from opdiff.core.layouts import Recipe, Shape
from opdiff.core.view import View, block, covering_dims, last_cut

Box = tuple[slice, ...]
BOX_ELEMENTS = 1 << 20  # fits the cache


def whole(shape: Shape) -> Box:
    return tuple(slice(0, extent) for extent in shape)


def origin(box: Box) -> Shape:
    return tuple(part.start for part in box)


def extents(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def read(view: View, box: Box) -> Array:
    """Narrow floats are widened, so that arithmetic on them does not round."""
    return widened(view.read(origin(box), extents(box)))


def sample(shape: Shape, centre: Sequence[int], budget: int) -> Box:
    """A compact box around `centre`. The last axis is cut last, as that makes reads short."""
    return _aligned(shape, _sample_sizes(tuple(shape), budget), centre)


@lru_cache(maxsize=1024)
def _sample_sizes(shape: Shape, budget: int) -> Shape:
    sizes = list(shape)
    while math.prod(sizes) > budget:
        weights = [n * (1 if i < len(sizes) - 1 else 1 / 16) for i, n in enumerate(sizes)]
        axis = 0 if len(sizes) > 2 and sizes[0] > 1 else weights.index(max(weights))
        axis = axis if sizes[axis] > 1 else len(sizes) - 1
        sizes[axis] = -(-sizes[axis] // 2)
    return tuple(sizes)


def slab(shape: Shape, centre: Sequence[int], budget: int) -> Box:
    """The box around `centre` that cuts only the leading axes, so that its order is the whole's."""
    return _aligned(shape, _slab_sizes(shape, budget), centre)


def slabs(shape: Shape, budget: int) -> Iterator[Box]:
    """Boxes that cover the tensor in its logical order."""
    return _grid(shape, _slab_sizes(shape, budget))


def read_boxes(view: View, target: Recipe | None = None) -> Iterator[tuple[Shape, Array]]:
    """Each box's start and values. Boxes lie in long runs in both `view` and `target`."""
    shape, recipes = view.shape, (view.recipe, target or view.recipe)
    if 0 in shape:
        return
    at_once = view.tensor.fetch or any(recipe.fold for recipe in recipes)
    box = shape if at_once else _long_runs(recipes, BOX_ELEMENTS)
    for part in _grid(shape, box):
        cancel.check()
        yield origin(part), view.read(origin(part), extents(part))


@lru_cache(maxsize=1024)
def _long_runs(recipes: tuple[Recipe, ...], budget: int) -> Shape:
    """Halve, again and again, the axis that keeps the shortest run longest."""
    box = recipes[0].shape
    blocks = [math.lcm(*(block(r.dims, axis) for r in recipes)) for axis in range(len(box))]
    while math.prod(box) > budget:
        halves = [
            (*box[:axis], -(-extent // (2 * step)) * step, *box[axis + 1 :])
            for axis, (extent, step) in enumerate(zip(box, blocks, strict=True))
            if extent > step
        ]
        if not halves:
            break
        box = max(halves, key=lambda half: min(_run_length(r, half) for r in recipes))
    return box


def _run_length(recipe: Recipe, box: Shape) -> int:
    covering = covering_dims(recipe.dims, box)
    return math.prod(dim.extent for dim in covering[last_cut(recipe.dims, covering) :])


def _grid(shape: Shape, sizes: Sequence[int]) -> Iterator[Box]:
    for corner in itertools.product(*map(range, itertools.repeat(0), shape, sizes)):
        yield _aligned(shape, sizes, corner)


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
