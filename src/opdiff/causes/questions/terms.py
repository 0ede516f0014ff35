"""Which terms does a node see, and which tensor did it read? A replay tests it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opdiff.causes.probe import BLOCKS, LARGEST_WHOLE, Guess, Probe, sampled, with_kept_axes
from opdiff.causes.questions import sums
from opdiff.causes.questions.sums import Stretch
from opdiff.causes.reruns import Rerun, Reruns, first_match
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.replay.program import Node, Program, Values
from opdiff.replay.rounding import SOFTMAX

# These bound the cost. They decide nothing.
_GROUPS, _LANES = 16, 32  # of terms, that are left out in turn
_MOST_TENSORS = 8  # that are tried in place of one input


def other_terms(probe: Probe) -> Iterator[Guess]:
    return first_match(probe, _proposed)


def _proposed(reruns: Reruns) -> Iterator[Rerun]:
    yield from _other_tensors(reruns.probe, reruns.program)
    for node in reversed(reruns.nodes):
        yield from _bands(reruns, node)
        for name, axes in _summed(node, reruns.seen):
            yield from _weighed(reruns, node, name, axes)


def _summed(node: Node, seen: Values) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each input whose terms the node may add up, and the axes that count them."""
    kind, name, made = traits(node.type), node.reads[0], seen[node.result]
    shape = seen[name].shape
    if kind & Trait.MOVES or seen[name].dtype.kind == "b" or not shape:
        return
    if kind & Trait.MATRIX and kind & Trait.SLIDES:  # channels, and the taps of its filters
        yield name, (1 % len(shape),)
        yield from ((x, tuple(range(2, seen[x].ndim))) for x in node.reads[1:2] if seen[x].ndim > 2)
    elif kind & (Trait.MATRIX | Trait.IGNORES_MASK):
        yield name, (len(shape) - 1,)
    elif made.size < math.prod(shape) and (kept := with_kept_axes(made.shape, shape)):
        axes = tuple(np.flatnonzero(np.not_equal(kept, shape)).tolist())
        yield from ((name, x) for x in dict.fromkeys([axes, *zip(axes, strict=True)]))


def _weighed(reruns: Reruns, node: Node, name: str, axes: tuple[int, ...]) -> Iterator[Rerun]:
    """The stretches of terms that the device may have lost, kept alone, or added twice."""
    shape = [n if axis in axes else 1 for axis, n in enumerate(reruns.seen[name].shape)]
    is_largest = traits(node.type) & (Trait.IGNORES_MASK | Trait.HIDES_EXP | Trait.KEEPS_VALUES)

    def weighed(weights: Array) -> Program:
        change = partial(_times, weights.reshape(shape), -np.inf if is_largest else 0)
        return reruns.program.changing(node.name, name, change)

    for stretch in _likeliest(reruns, weighed, count := math.prod(shape)):
        for weights in ((0, 1), (1, 0), (2, 1)):
            words = stretch.weighed(count, *weights)
            said = Message("evidence.some_terms", weights=words, axes=axes, name=name)
            yield Rerun(said, weighed(np.where(stretch.marks(count), *weights)), node.name)


def _likeliest(
    reruns: Reruns, weighed: Callable[[Array], Program], count: int
) -> Iterator[Stretch]:
    """Blocks of terms, and then lanes, are left out in turn. Their effects show where the error is.

    After a ReLU or a root the effects add up only roughly, so a replay must bear the answer out.
    """
    if count < 2 or (right := reruns.run(reruns.program)) is None:
        return

    def effects(groups: list[Stretch]) -> Array | None:
        results = (reruns.run(weighed(~x.marks(count))) for x in groups)
        columns = [sampled(right - x) for x in results if x is not None]
        if len(columns) < len(groups):
            return None
        return np.nan_to_num(np.stack(columns, 1), posinf=0, neginf=0)

    error, cuts = sampled(reruns.actual - right), sums.edges(count, _GROUPS).tolist()
    blocks = [Stretch(start, stop, count) for start, stop in itertools.pairwise(cuts)]
    if len(blocks) > reruns.runs_left or not np.isfinite(error).all():
        return
    if (found := effects(blocks)) is not None and count > _GROUPS:
        start, stop = sums.best_groups(found, error)
        yield Stretch(cuts[start], cuts[stop], count)
        lanes = [Stretch(n, n + 1, _LANES) for n in range(min(count, _LANES))]
        found = effects(lanes) if len(lanes) < reruns.runs_left else None
    if found is not None:
        yield from sums.stretches(found, error)


def _times(weights: Array, nothing: float, values: Array) -> Array:
    return np.where(weights, weights * values, nothing).astype(values.dtype)


def _bands(reruns: Reruns, node: Node) -> Iterator[Rerun]:
    """Of attention's scores. A window's width shows in the first row that is wrong."""
    rows, columns = (1, 1, *reruns.seen[node.reads[0]].shape)[-2:]
    if traits(node.type) & SOFTMAX != SOFTMAX or rows < 2:
        return
    ahead, sizes = np.arange(columns) - np.arange(rows)[:, None], (2, 4, 8, *BLOCKS)
    wrong = np.atleast_2d(reruns.probe.wrong)
    width = int(np.moveaxis(wrong, -2, 0).reshape(wrong.shape[-2], -1).any(1).argmax())
    bands = [(-rows, 0), (-rows, columns - rows), (0, columns), (-rows, 1), (1 - width, columns)]
    bands += [(-size, size) for size in sizes] + [(1 - size, 0) for size in sizes]
    for low, high in dict.fromkeys(bands):
        if not (mask := (ahead >= low) & (ahead <= high)).all():
            said = Message("evidence.band", low=max(low, 1 - rows), high=min(high, columns - 1))
            said = Message("evidence.causal") if (low, high) == (-rows, 0) else said
            masked = partial(_times, mask, -np.inf)
            yield Rerun(said, reruns.program.changing(node.name, node.reads[0], masked), node.name)


def _other_tensors(probe: Probe, program: Program) -> Iterator[Rerun]:
    inputs = {k: x.actual for k, x in program.inputs().items() if not x.is_constant}
    for name, view in inputs.items() if len(inputs) <= _MOST_TENSORS else ():
        others = {k: x for k, x in inputs.items() if k != name and x.shape == view.shape}
        for other, values in itertools.islice(
            {**others, **probe.earlier(view.shape)}.items(), _MOST_TENSORS
        ):
            if view.tensor.size <= LARGEST_WHOLE and values.tensor.dtype is view.tensor.dtype:
                said = Message("evidence.other_tensor", other=other, name=name)
                yield Rerun(said, program.fed({name: values.read()}))


def applied_twice(probe: Probe) -> Iterator[Guess]:
    """An operator that works in place read its own result, in one stretch of it."""
    if not (probe.own and probe.is_whole and probe.wrong.any() and probe.actual[probe.wrong].any()):
        return
    if probe.traits & Trait.MATRIX:  # each result needs many inputs, so none works in place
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
