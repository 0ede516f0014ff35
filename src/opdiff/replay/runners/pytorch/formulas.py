"""A recorded tensor as a function of other recorded tensors, which either run can feed."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.metrics.updates import STATE_KEYS, due_update
from opdiff.replay import reading
from opdiff.replay.checks import require
from opdiff.replay.program import Node, Program, Reads, Runner, unchanged
from opdiff.replay.protocol import Declined, Dumped
from opdiff.replay.rounding import EXACT, Rounding
from opdiff.replay.runners.compiled.attributes import misfit
from opdiff.replay.runners.pytorch.layers import INPUT, Embedding, Layer, Linear, Norm

_ALL = slice(None)
_ROWS_IN_A_READ = 64  # of a table, that take as long to copy as one more read takes


class Key(NamedTuple):
    op: str
    slot: int = 0
    direction: Literal["inputs", "outputs"] = "outputs"

    def tensor(self, run: Run) -> Tensor | None:
        record = run.find(self.op)
        found = getattr(record, self.direction).get(self.slot) if record else None
        return found if isinstance(found, Tensor) else None

    def view(self, run: Run) -> View | None:
        tensor = self.tensor(run)
        return tensor and View(tensor, tensor.recipe())

    @property
    def name(self) -> str:
        is_plain = self == Key(self.op)
        return self.op if is_plain else f"{self.op}.{self.direction[:-1]}.{self.slot}"


class Reader(NamedTuple):
    find: Callable[[Key], View | None]
    held: Callable[[Key, Array], Array] = unchanged  # rounds or edits each part that is read
    settings: Mapping[str, Any] = MappingProxyType({})  # in place of the layer's own
    rounding: Rounding = EXACT  # for the values that a formula keeps inside

    @staticmethod
    def of(run: Run) -> Reader:
        return Reader(lambda key: key.view(run))

    def __call__(self, key: Key, cuts: Sequence[slice] = (), shape: Shape | None = None) -> Array:
        """`cuts` are of the first axes, once the tensor has that `shape`."""
        view = self.view(key)
        require(shape is None or math.prod(shape) == math.prod(view.shape))
        view = view if shape is None else view.reshaped(shape)
        box = tuple(
            slice(*cut.indices(n)[:2])
            for cut, n in zip((*cuts, *[_ALL] * len(view.shape)), view.shape, strict=False)
        )
        return self.held(key, boxes.read(view, box))

    def view(self, key: Key) -> View:
        if (view := self.find(key)) is None:
            raise Declined(Message("declined.input"))
        return view


@dataclass(frozen=True)
class Formula(Runner):
    """It runs a program of one node, which reads its `keys`."""

    compute: Callable[[Reader, Box], Array]
    keys: Sequence[Key]
    traits: Trait = Trait.NONE
    type: str = ""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    weights: Collection[Key] = ()
    sample_size, part_size = 1 << 14, 1 << 22

    def program(self, result: Key, shape: Shape, side: Run, reference: Run) -> Program:
        inputs = tuple(key.name for key in self.keys)
        node = Node(result.op, self.type, inputs, (result.name,), self.attrs)
        feeds = {
            key.name: Dumped(view, key.view(reference), None, key in self.weights)
            for key in self.keys
            if (view := key.view(side))
        }
        return Program(self, [node], feeds, result.name, shape, self.traits, is_guess=True)

    def run(self, program: Program, box: Box, rounding: Rounding) -> Array:
        (node,) = program.nodes
        require(node.type == self.type)
        names = dict(zip(self.keys, node.inputs, strict=True))
        views = {key: program.feeds[x].actual for key, x in names.items() if x in program.feeds}

        def compute(reads: Reads) -> Array:
            def held(key: Key, part: Array) -> Array:
                changed = reads(names[key], rounding(part, self.traits))
                require(changed.shape == part.shape)
                return changed

            return np.asarray(self.compute(Reader(views.get, held, node.attrs, rounding), box))

        run = partial(program.computed, node, compute)
        is_shared = rounding is EXACT and not program.edits  # a guess is fitted, and then weighed
        how = repr(node.attrs)
        result = reading.once([self, *views.values()], box, run, how) if is_shared else run()
        require(result.shape == boxes.extents(box))
        return result

    def on_reference(self, program: Program) -> Program:
        feeds = {k: x._replace(actual=x.reference) for k, x in program.feeds.items() if x.reference}
        return program._replace(feeds=feeds)


class LayerCall(NamedTuple):
    """One call of a known layer."""

    layer: Layer
    x: Key
    weights: Mapping[str, Key]
    gradient: Key  # of its result

    def formula(self, of: str | None = None) -> Formula:
        """Its result or, with `of`, the gradient of its input or of a weight."""

        def compute(read: Reader, box: Box) -> Array:
            _require_inside(box, self._shape(read, of))
            if isinstance(self.layer, Linear):
                return self._product(read, box, of, self.layer.is_transposed)
            if isinstance(self.layer, Embedding) and of in (None, "weight"):
                return self._lookup(read, box, of, self.layer)
            is_cut = self.layer.is_itemwise and of in (None, INPUT) and len(box) > 1
            items = box[:is_cut]
            x, weights = read(self.x, items), {k: read(x) for k, x in self.weights.items()}
            layer = (
                replace(self.layer, **read.settings) if isinstance(self.layer, Norm) else self.layer
            )
            if of is None:
                return layer.forward(x, weights)[(_ALL,) * is_cut + box[is_cut:]]
            whole = layer.backward(of, read(self.gradient, items), x, weights)
            return whole[(_ALL,) * is_cut + box[is_cut:]]

        layer, weights, is_backward = self.layer, [*self.weights.values()], of is not None
        # The weight comes before the bias, as in every framework.
        keys = [self.x, *(self.weights[x] for x in sorted(self.weights, reverse=True))]
        return Formula(
            compute,
            keys + [self.gradient] * is_backward,
            layer.traits(is_backward),
            layer.type + "Backward" * is_backward,
            {"epsilon": layer.epsilon} if isinstance(layer, Norm) else {},
            weights,
        )

    def _shape(self, read: Reader, of: str | None) -> Shape:
        """The shape of what `formula` computes. Raises Declined if a tensor does not fit."""
        x, weights = read.view(self.x), {k: read.view(key).shape for k, key in self.weights.items()}
        require(all(read.view(key).tensor.dtype.kind != "complex" for key in self.weights.values()))
        kind = x.tensor.dtype.kind
        require(0 not in x.shape and (kind == "float") != isinstance(self.layer, Embedding))
        result = self.layer.result_shape(x.shape, weights)
        if of is None:
            return result
        gradient = read.view(self.gradient)
        require(gradient.shape == result and gradient.tensor.dtype.kind == "float")
        return x.shape if of == INPUT else weights[of]

    def _product(self, read: Reader, box: Box, of: str | None, is_transposed: bool) -> Array:
        """Only the rows and columns that the box needs, as these weights can be very large."""
        order, leading = -1 if is_transposed else 1, (_ALL,) * (len(read.view(self.x).shape) - 1)
        weight = self.weights["weight"]
        if of is None:
            weights = {"weight": read(weight, (box[-1], _ALL)[::order])}
            if "bias" in self.weights:
                weights["bias"] = read(self.weights["bias"], box[-1:])
            return self.layer.forward(read(self.x, box[:-1]), weights)
        if of == INPUT:
            weights = {"weight": read(weight, (_ALL, box[-1])[::order])}
            return self.layer.backward(of, read(self.gradient, box[:-1]), np.empty(0), weights)
        require(len(box) == (1 if of == "bias" else 2))
        results, sources = (*box, slice(0, 1)) if of == "bias" else box[::order]
        gradient, x = read(self.gradient, (*leading, results)), read(self.x, (*leading, sources))
        return self.layer.backward(of, gradient, x, {})

    def _lookup(self, read: Reader, box: Box, of: str | None, layer: Embedding) -> Array:
        """Only the rows of the table that the box needs, as it can be very large."""
        weight, leading = self.weights["weight"], (_ALL,) * len(read.view(self.x).shape)
        rows, ids = read.view(weight).shape[0], read(self.x, () if of else box[:-1])
        require(ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < rows)
        if of:
            gradient, first = read(self.gradient, (*leading, box[1])), box[0].start
            inside = (ids >= first) & (ids < box[0].stop) & (ids != layer.padding)
            part = {of: np.empty(boxes.extents(box))}
            return Embedding().backward(of, gradient[inside], ids[inside] - first, part)
        used, places = np.unique(ids, return_inverse=True)
        if len(used) * _ROWS_IN_A_READ > rows:
            return layer.forward(ids, {"weight": read(weight, (_ALL, box[-1]))})
        table = np.concatenate([read(weight, (slice(x, x + 1), box[-1])) for x in used.tolist()])
        return layer.forward(places.reshape(ids.shape), {"weight": table})


def _require_inside(box: Box, shape: Shape) -> None:
    require(len(box) == len(shape))
    require(all(x.start < x.stop <= n for x, n in zip(box, shape, strict=True)))


def combined(keys: Sequence[Key], shape: Shape, join: Callable[[Array, Array], Array]) -> Formula:
    return Formula(lambda read, box: reduce(join, (read(x, box, shape) for x in keys)), keys)


def by_rows(
    shape: Shape, width: int, block: Callable[[Reader, Array, Array], Array]
) -> Callable[[Reader, Box], Array]:
    """A formula's `compute`, from one that gives any rising rows and columns of that `width`."""
    cut = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) <= width)

    def numbers(box: Box, extents: Shape) -> Array:
        return np.arange(math.prod(extents)).reshape(extents)[box].ravel()

    def compute(read: Reader, box: Box) -> Array:
        rows, columns = numbers(box[:cut], shape[:cut]), numbers(box[cut:], shape[cut:])
        return block(read, rows, columns).reshape(boxes.extents(box))

    return compute


def summed(parts: Sequence[Formula]) -> Formula:
    return Formula(
        lambda read, box: reduce(np.add, (part.compute(read, box) for part in parts)),
        list(dict.fromkeys(key for part in parts for key in part.keys)),
        reduce(Trait.__or__, (part.traits for part in parts)),
    )


def updates(
    weight: Key, gradient: Key, state: Mapping[str, Key], settings: Mapping[str, Any]
) -> Iterator[Formula]:
    """A weight after Adam, AdamW or SGD, from the optimiser's state after that step."""

    keys = [weight, gradient, *state.values()]
    used = {name: key for name, key in state.items() if name in STATE_KEYS}

    def compute(read: Reader, box: Box) -> Array:
        for key in (weight, gradient, *used.values()):
            _require_inside(box, read.view(key).shape)
        before, held = read(weight, box), {name: read(key, box) for name, key in used.items()}
        if (due := due_update(settings, before, read(gradient, box), held)) is None:
            raise misfit("optimizer")
        return np.asarray(before + due)

    yield Formula(compute, keys)


def distance(values: Array, expected: Array) -> float:
    """The relative error, which is infinite in place of NaN."""
    error, size = (
        float(np.linalg.norm(x.astype(np.float64))) for x in (values - expected, expected)
    )
    found = error / size if size else math.inf if error else 0.0
    return math.inf if math.isnan(found) else found


def misfit_of(program: Program, result: View) -> float:
    """How far a program is from a result, in its last rows."""
    box = program.sample([n - 1 for n in program.shape])
    values = program.trial(box)
    return math.inf if values is None else distance(values, boxes.read(result, box))
