"""Runs a model's own nodes in their framework."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.core.view import View
from opdiff.metrics.widening import widened
from opdiff.replay import reading
from opdiff.replay.checks import (
    require,
    reshaped,
)
from opdiff.replay.contracts import Ranking, Suppression
from opdiff.replay.program import Node, Program, Reads, Runner, Values, outside_values
from opdiff.replay.protocol import Contract, Declined, Dumped
from opdiff.replay.rounding import EXACT, Rounding

if TYPE_CHECKING:
    from opdiff.replay.runners.network import Network
    from opdiff.replay.sources.model import Model

_WHOLE = 1 << 20  # elements of a result that is always replayed whole
_WHOLE_IN_LARGE_RUN = 1 << 17


@dataclass(frozen=True)
class Nodes(Runner):
    model: Model
    is_in_large_run: bool = False
    held: Callable[[Array, Node, Rounding], Array] | None = None  # constants, by a device's habit
    run_node: Callable[[Node, Values], Values] | None = None  # in place of the framework

    def sample(self, program: Program, centre: Sequence[int]) -> Box:
        """Some items of the batch. Whether the nodes treat each alone shows when they run."""
        shape = program.shape
        whole, count = boxes.whole(shape), math.prod(shape)
        most = _WHOLE_IN_LARGE_RUN if self.is_in_large_run else _WHOLE
        if count <= most or len(shape) < 2:
            return whole
        items = max(most // 4 * shape[0] // count, 1)
        start = min(centre[0], shape[0] - items)
        return (slice(start, start + items), *whole[1:])

    def parts(self, program: Program) -> Iterator[Box]:
        yield boxes.whole(program.shape)

    def run(self, program: Program, box: Box, rounding: Rounding) -> Array:
        target, shape = program.target, program.shape
        if box != boxes.whole(shape) and box == self.sample(program, [x.start for x in box]):
            result = self._values(program, [target], program.nodes, rounding, box[0])[target]
            return _shaped(result, boxes.extents(box))
        result = self._values(program, [target], program.nodes, rounding)[target]
        return np.asarray(_shaped(result, shape)[box])

    def contract(self, program: Program, rounding: Rounding) -> Contract | None:
        value, makers = program.target, {x: node for node in program.nodes for x in node.outputs}
        while (node := makers.get(value)) and traits(node.type) & Trait.RESHAPES:
            value = node.inputs[0]
        if not node or node.type not in _CONTRACTS:
            return None
        if (holds_values := value != node.outputs[-1]) and node.attrs.get("sorted", True):
            return None
        before = program.nodes[: program.nodes.index(node)]
        values = self._values(program, node.reads, before, rounding)
        given = [rounding(values[x], Trait.THRESHOLD) if x else None for x in node.inputs]
        found = _CONTRACTS[node.type](node, given)
        return found._replace(holds_values=holds_values) if isinstance(found, Ranking) else found

    def on_reference(self, program: Program) -> Program | None:
        whole = self.model.reference(program.target)
        feeds = {k: x._replace(actual=x.reference) for k, x in program.feeds.items() if x.reference}
        if whole is None or len(feeds) < len(program.feeds):
            return None
        is_recounted = whole.size != math.prod(program.shape)
        shape = whole.shape if is_recounted else program.shape
        return program._replace(runner=replace(self, held=None), feeds=feeds, shape=shape)

    def inputs(self, program: Program) -> Mapping[str, Dumped]:
        weights = {x: self.model.network.constant(x) for x in outside_values(program.nodes)}
        views = {
            k: View.of(x) for k, x in weights.items() if x is not None and x.dtype.kind in "biuf"
        }
        return {**{k: Dumped(x, x, None, True) for k, x in views.items()}, **program.feeds}

    def is_fixed(self, program: Program, value: str) -> bool:
        return value not in self.model.varying

    def feeds(self, program: Program, items: slice | None = None) -> dict[str, Array]:
        """The program's feeds as the model holds them, perhaps only some items of the batch."""
        model, feeds = self.model, {}
        for value, (view, *_) in program.feeds.items():
            tensor, box = model.reference(value), boxes.whole(view.shape)
            is_batch = len(view.shape) > 1 and view.shape[:1] == program.shape[:1]
            is_batch &= not model.network.is_constant(value)
            if items and is_batch and not (tensor and tensor.shape != view.shape):
                box = (items, *box[1:])
            feeds[value] = reading.once([view], box, partial(self._held, value, view, box), value)
        return feeds

    def _held(self, value: str, view: View, box: Box) -> Array:
        stored = view.read(boxes.origin(box), boxes.extents(box), widened)
        held = self.model.holding(value, stored)
        is_cast = stored.dtype.kind == "f" and held.dtype.kind in "iu"
        if is_cast and not np.array_equal(held.ravel(), stored.ravel()):
            raise Declined(Message("declined.fractions"))
        return held

    def _values(
        self,
        program: Program,
        wanted: Sequence[str],
        nodes: Sequence[Node],
        rounding: Rounding,
        items: slice | None = None,
    ) -> dict[str, Array]:
        """Node by node, so that each can round what it reads."""
        network, values = self.model.network, self.feeds(program, items)
        run = self.run_node or partial(self.model.trial, items=items)

        def given(value: str) -> Array:
            if value in values:
                return values[value]
            return reading.once([network], (), partial(_weight, network, value), value)

        def read(value: str, node: Node) -> Array:
            found, is_fixed = given(value), self.is_fixed(program, value)
            feed = program.feeds.get(value)
            if self.held and is_fixed and (not feed or feed.is_constant):
                found = self.held(found, node, rounding)
            return rounding(found, traits(node.type), is_fixed)

        def compute(node: Node, reads: Reads) -> Array:
            feeds = {x: reads(x, read(x, node)) for x in node.reads}
            if rounding is not EXACT or len(node.outputs) > 1:
                values.update(run(node, feeds))
                return values[node.result]
            # Variants share the nodes before the one that they change.
            sources = [self, node, *feeds.values()]
            made = reading.once(sources, (), lambda: run(node, feeds)[node.result])
            return copy(made) if node.name in program.edits else made

        last_reader = {value: node for node in nodes for value in node.reads}
        try:
            for node in nodes:
                values[node.result] = program.computed(node, partial(compute, node))
                for value in node.reads:
                    if last_reader[value] is node and value not in wanted:
                        values.pop(value, None)
            return {value: given(value) for value in wanted}
        except OpdiffError as error:
            raise Declined(Message("declined.framework")) from error


def _weight(network: Network, value: str) -> Array:
    if (found := network.constant(value)) is None:
        raise Declined(Message("declined.weights"))
    return found


def _shaped(result: Array, shape: Shape) -> Array:
    require(isinstance(result, np.ndarray) and result.dtype.kind in "biufc")  # a Cast can give text
    return reshaped(result, shape)


def _extreme(node: Node, given: list[Any]) -> Ranking:
    """TensorFlow gives the axis as an input."""
    axis = given[1].item() if given[1:] else node.attrs.get("axis", 0)
    takes_last = bool(node.attrs.get("select_last_index"))
    return Ranking(given[0], axis, node.type == "ArgMax", takes_last=takes_last)


def _top(node: Node, given: list[Any]) -> Ranking:
    """Only integers must keep their order. Floats and codes may have been unequal at first."""
    is_largest, is_sorted = (bool(node.attrs.get(name, True)) for name in ("largest", "sorted"))
    is_exact = given[0].dtype.kind in "iu" and given[0].itemsize >= 4
    is_stable = is_exact and is_sorted and node.type == "TopK"
    return Ranking(given[0], node.attrs.get("axis", -1), is_largest, is_sorted, is_stable=is_stable)


def _suppression(node: Node, given: list[Any]) -> Suppression:
    return Suppression.of(given, bool(node.attrs.get("center_point_box")))


_CONTRACTS: dict[str, Callable[[Node, list[Any]], Contract]] = {
    "ArgMax": _extreme,
    "ArgMin": _extreme,
    "NonMaxSuppression": _suppression,
    "TopK": _top,
    "TopKV2": _top,
}
