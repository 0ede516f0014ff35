"""Which index map takes an operand to what the device used? A replay tests each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opdiff.causes.probe import VECTORS, Guess, Probe
from opdiff.causes.questions import places
from opdiff.causes.reruns import Rerun, Reruns, first_match
from opdiff.core import boxes
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait, traits
from opdiff.core.view import View

_MOST_SOLVED, _SECANTS = 1 << 16, 4  # elements, and steps. They bound the cost
IndexMaps = Iterator[tuple[str, Callable[[Array], Array]]]  # the words of each, and what is read


def other_places(probe: Probe) -> Iterator[Guess]:
    if probe.has_other_values and probe.actual[probe.wrong].any():  # no map makes only zeros
        yield from first_match(probe, _proposed)


def solved_places(probe: Probe) -> Iterator[Guess]:
    """Element by element, an operand is solved for. Then its values show where they come from."""
    is_small = probe.is_whole and probe.actual.size <= _MOST_SOLVED and probe.is_float
    if not (probe.own and is_small and len(probe.spread) > 1 and probe.has_other_values):
        return
    program = probe.own.replay.found()
    for name, given in probe.spread.items() if program.nodes else ():
        last, made, solved = given, probe.expected, given * np.float32(1.5) + np.float32(0.1)
        for _ in range(_SECANTS):
            if (now := program.fed({name: solved}).trial(probe.box)) is None:
                return
            step = (probe.actual - now) * (solved - last) / (now - made)
            last, made, solved = solved, now, solved + np.where(np.isfinite(step), step, 0)
        held = Probe(View.of(solved), probe.box, solved, np.array(given), probe.noise)
        for guess in itertools.chain(places.slices(held), places.strides(held)):
            assert guess.predicted is not None
            if (predicted := program.fed({name: guess.predicted}).trial(probe.box)) is not None:
                said = sentences(Message("evidence.misread", name=name), guess.undoing)
                yield Guess("variant", said, predicted)


def _proposed(reruns: Reruns) -> Iterator[Rerun]:
    """The likelier maps come first, and small operands, which are the ones that are broadcast."""
    program, seen = reruns.program, reruns.seen
    read = sorted(
        ((x, name) for x in reruns.nodes for name in x.reads), key=lambda x: seen[x[1]].size
    )
    families = (_spread_otherwise, _other_strides, _other_indices, _other_pitch)
    for family, (node, name) in itertools.product(families, read):
        if not seen[name].size or (
            family is _spread_otherwise and traits(node.type) & Trait.SLIDES
        ):
            continue
        if program.basis != "operator":
            for said, moved in family(name, seen[name].shape, seen[node.result].shape):
                changed = program.changing(node.name, name, partial(_dense, moved))
                yield Rerun(said, changed, node.name)
        elif feed := program.feeds.get(name):  # our own kernels read only a part of it
            whole = boxes.read(feed.actual, boxes.whole(feed.actual.shape))
            for said, moved in family(name, whole.shape, program.shape):
                yield Rerun(said, program.fed({name: _dense(moved, whole)}))


def _dense(moved: Callable[[Array], Array], values: Array) -> Array:
    return np.ascontiguousarray(moved(values))


def _spread_otherwise(name: str, shape: Shape, result: Shape) -> IndexMaps:
    """It is broadcast by its place in memory, or along another axis."""
    if len(shape) > len(result) or (size := math.prod(shape)) < 2:
        return
    full = (1,) * (len(result) - len(shape)) + shape
    wide = tuple(n if extent == 1 else extent for extent, n in zip(full, result, strict=True))
    for axis in range(1, len(full)):
        if full[axis] == 1 < min(full[axis - 1], result[axis]):
            said = Message("variant.tiled", name=name, axis=axis - 1)
            yield said, partial(_tiled, full, axis, result[axis])
    if wide == result != full:
        yield Message("variant.flat", name=name), lambda x: np.resize(x, wide)
    for axis, extent in enumerate(result if size == max(shape) else ()):
        if 1 < extent <= size != full[axis]:
            along = [extent if other == axis else 1 for other in range(len(result))]
            yield (
                Message("variant.spread", name=name, axis=axis),
                partial(np.resize, new_shape=along),
            )


def _tiled(shape: Shape, axis: int, count: int, values: Array) -> Array:
    """Groups that share a value, as attention's heads share keys, get them in turn instead."""
    tiled = np.concatenate([values.reshape(shape)] * count, axis - 1)
    return tiled.reshape(*shape[:axis], count, *shape[axis + 1 :])


def _other_strides(name: str, shape: Shape, result: Shape) -> IndexMaps:
    """Its axes lie in another order than the kernel takes them in, as a transposed view's do."""
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    if len(axes) < 2:
        return
    yield (
        Message("variant.transposed", name=name),
        partial(_stored, [*range(len(shape) - 2), -1, -2]),
    )
    yield Message("variant.mirrored", name=name), lambda x: x[..., ::-1, ::-1]
    orders = [axes[::-1]]
    for one, place in itertools.permutations(range(len(axes)), 2):
        orders.append(np.insert(np.delete(axes, one), place, axes[one]).tolist())
    for moved in dict.fromkeys(map(tuple, orders)):
        order = [dict(zip(axes, moved, strict=True)).get(i, i) for i in range(len(shape))]
        yield Message("variant.stored", name=name, order=order), partial(_stored, order)
        yield Message("variant.read", name=name, order=order), partial(_read, order)


def _stored(order: list[int], values: Array) -> Array:
    return values.transpose(order).reshape(values.shape)


def _read(order: list[int], values: Array) -> Array:
    return values.reshape(values.transpose(order).shape).transpose(np.argsort(order))


def _other_pitch(name: str, shape: Shape, result: Shape) -> IndexMaps:
    """Its rows are padded with zeros to whole blocks, and read as if they were not."""
    for pitch in {-(-shape[-1] // k) * k: k for k in VECTORS} if len(shape) > 1 else ():
        if pitch > shape[-1]:
            yield Message("variant.pitch", name=name, pitch=pitch), partial(_pitched, pitch)


def _pitched(pitch: int, values: Array) -> Array:
    ends = [(0, 0)] * (values.ndim - 1) + [(0, pitch - values.shape[-1])]
    return np.resize(np.pad(values, ends), values.shape)


def _other_indices(name: str, shape: Shape, result: Shape) -> IndexMaps:
    """Along one axis, it reads another index in place of i."""
    for axis, count in enumerate(shape):
        i, half = np.arange(count), max(count // 2, 1)
        maps = {"0": 0 * i, f"{count - 1} - i": i[::-1], "i + 1": i + 1, "i - 1": i - 1}
        maps |= {f"i % {k}": i % k for k in (half, *VECTORS)}
        maps |= {f"i // {k} * {k}": i // k * k for k in (2, 4, 8)}
        maps |= {
            "i // 2": i // 2,
            "i ^ 1": i ^ 1,
            f"i % 2 * {half} + i // 2": i % 2 * half + i // 2,
        }
        maps[f"i % {half} * 2 + i // {half}"] = i % half * 2 + i // half
        tried = {i.tobytes()}
        for formula, indices in maps.items():
            if (key := (indices % count).tobytes()) not in tried:
                tried.add(key)
                said = Message("variant.index", name=name, axis=axis, formula=formula)
                yield said, partial(np.take, indices=indices, axis=axis, mode="wrap")
