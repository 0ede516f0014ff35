"""Which terms does a sum or a Softmax see, and which tensor did a node read? A replay tests it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from opdiff.causes.probe import BLOCKS, LARGEST_WHOLE, Guess, Probe
from opdiff.core import boxes
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.replay.program import Node, Program
from opdiff.replay.rounding import SOFTMAX

# These bound the cost. They decide nothing.
_MOST_WORK = 1 << 27  # elements that are read and written, in all trials of one operator
_NODE_WORK = 1 << 15  # to start a node costs as much
_MOST_TENSORS = 8  # that are tried in place of one input


class _OtherSum(NamedTuple):
    change: str  # completes "Replaying it with ..."
    program: Program
    node: str | None = None


def other_terms(probe: Probe) -> Iterator[Guess]:
    if not (probe.own and probe.wrong.any()):
        return
    program = probe.own.replay.found()
    box = program.sample(probe.own.weight.worst)
    if not program.nodes:  # the user's own PyTorch code
        return
    seen, actual = program.watched(box), boxes.read(probe.view, box)
    work = sum(_NODE_WORK + x.size for x in seen.values())
    trials = itertools.chain(
        *(_masked(probe, program, node, seen) for node in reversed(program.nodes)),
        _other_tensors(probe, program),
    )
    for change, changed, node in itertools.islice(trials, _MOST_WORK // (work or 1)):
        if (result := changed.trial(box)) is not None and probe.is_near(actual, 1.0 * result):
            if node and len(program.nodes) > 1:
                change = Message("variant.in_node", change=change, node=node)
            if (predicted := changed.trial(probe.box)) is not None:
                undoing = Message("evidence.replaying", change=change)
                yield Guess("variant", undoing, predicted, node=node)


def _masked(
    probe: Probe, program: Program, node: Node, seen: dict[str, Array]
) -> Iterator[_OtherSum]:
    kind, name = traits(node.type), next(iter(node.reads), "")
    if name not in seen or not (shape := seen[name].shape):
        return
    masks: Iterator[tuple[str, Array]] = iter(())
    if kind & SOFTMAX == SOFTMAX:
        masks = itertools.chain(_bands(probe, *(1, *shape)[-2:]), _parts(shape, len(shape) - 1))
    elif kind & Trait.MATRIX:
        masks = _parts(shape, 1 if kind & Trait.SLIDES else len(shape) - 1)
    elif kind & Trait.SUMS or (node.result in seen and seen[node.result].size < math.prod(shape)):
        masks = (x for axis in range(len(shape)) for x in _parts(shape, axis))
    fill = -np.inf if kind & SOFTMAX == SOFTMAX else 0
    for said, mask in masks if not kind & Trait.MOVES else ():
        yield _OtherSum(
            said, program.changing(node.name, name, partial(_only, mask, fill)), node.name
        )


def _only(mask: Array, fill: float, values: Array) -> Array:
    return np.where(mask, values, values.dtype.type(fill))


def _bands(probe: Probe, rows: int, columns: int) -> Iterator[tuple[str, Array]]:
    """Of attention's scores. A window's width shows in the first row that is wrong."""
    ahead = np.arange(columns) - np.arange(rows)[:, None]
    wrong = np.atleast_2d(probe.wrong)
    width = int(np.moveaxis(wrong, -2, 0).reshape(wrong.shape[-2], -1).any(1).argmax())
    bands = [(-rows, 0), (-rows, columns - rows), (0, columns), (-rows, 1), (1 - width, columns)]
    bands += [(-size, size) for size in (2, 4, 8, *BLOCKS)] + [
        (1 - size, 0) for size in (2, 4, 8, *BLOCKS)
    ]
    for low, high in dict.fromkeys(bands) if rows > 1 else ():
        if not (mask := (ahead >= low) & (ahead <= high)).all():
            said = Message("evidence.band", low=max(low, 1 - rows), high=min(high, columns - 1))
            yield Message("evidence.causal") if (low, high) == (-rows, 0) else said, mask


def _parts(shape: tuple[int, ...], axis: int) -> Iterator[tuple[str, Array]]:
    """The terms that a kernel is left with if it loses its last block, its first, or some lanes."""
    count = shape[axis]
    sizes = (1, 2, 4, 8, *BLOCKS, 256, 512, 1024)
    stops = [*((count - 1) // size * size for size in sizes), count // 2, *sizes]
    kept = [range(stop) for stop in stops] + [range(start, count) for start in (1, count // 2)]
    for each in dict.fromkeys([*kept, *(range(0, count, step) for step in sizes[1:5])]):
        if 0 < len(each) < count:
            said = Message(
                "evidence.some_terms",
                first=each[0],
                last=each[-1],
                step=each.step,
                axis=axis,
                count=count,
            )
            yield said, np.isin(np.arange(count), each).reshape(-1, *[1] * (len(shape) - axis - 1))


def _other_tensors(probe: Probe, program: Program) -> Iterator[_OtherSum]:
    inputs = {k: x.actual for k, x in program.inputs().items() if not x.is_constant}
    for name, view in inputs.items() if len(inputs) <= _MOST_TENSORS else ():
        others = {k: x for k, x in inputs.items() if k != name and x.shape == view.shape}
        for other, values in itertools.islice(
            {**others, **probe.earlier(view.shape)}.items(), _MOST_TENSORS
        ):
            if view.tensor.size <= LARGEST_WHOLE and values.tensor.dtype is view.tensor.dtype:
                said = Message("evidence.other_tensor", other=other, name=name)
                yield _OtherSum(said, program.fed({name: values.read()}))


def applied_twice(probe: Probe) -> Iterator[Guess]:
    """An operator that works in place read its own result, in one stretch of it."""
    if not (probe.own and probe.is_whole and probe.wrong.any() and probe.actual[probe.wrong].any()):
        return
    program, places = probe.own.replay.found(), np.flatnonzero(probe.wrong)
    within = np.zeros(probe.wrong.shape, bool)
    within.flat[places[0] : places[-1] + 1] = True
    for name, each in itertools.islice(program.inputs().items(), _MOST_TENSORS):
        if each.actual.shape == probe.view.shape and not each.is_constant:
            again = program.fed({name: probe.expected.reshape(probe.view.shape)}).trial(probe.box)
            if again is not None:
                undoing = Message("evidence.twice", first=places[0], last=places[-1])
                yield Guess("variant", undoing, np.where(within, again, probe.expected))
