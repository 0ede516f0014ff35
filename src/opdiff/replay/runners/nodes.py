"""Replay of the original nodes behind a compiled operator, on the device's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits, traits_of_any
from opdiff.core.view import View
from opdiff.replay import reading
from opdiff.replay.checks import (
    require,
    reshaped,
)
from opdiff.replay.contracts import Ranking, Suppression
from opdiff.replay.protocol import Contract, Declined
from opdiff.replay.rounding import EXACT, Rounding
from opdiff.replay.runners.network import Node, outside_values

if TYPE_CHECKING:
    from opdiff.core.result import Basis
    from opdiff.replay.sources.model import Model

_WHOLE = 1 << 20  # elements of a result that is always replayed whole
_WHOLE_IN_LARGE_RUN = 1 << 17

Values = Mapping[str, Array]
Run = Callable[[Node, Values], Values]
Edit = Callable[[Node, Values, Run], Values]  # runs one node in some other way


@dataclass(frozen=True)
class NodesReplay:
    model: Model
    nodes: Sequence[Node]
    dumped: Mapping[str, View]  # the rest of what they read is a constant, or the reference's
    target: str
    shape: Shape
    has_span: bool = False
    is_in_large_run: bool = False
    edits: Mapping[str, Edit] = field(default_factory=dict)  # by node: they make it a variant
    held: Callable[[Array, Node, Rounding], Array] | None = None  # constants, by a device's habit
    is_guess = False

    @property
    def basis(self) -> Basis:
        return "span" if self.has_span else "model"

    @cached_property
    def traits(self) -> Trait:
        found = traits_of_any(node.type for node in self.nodes)
        only_moves = all(traits(node.type) & Trait.MOVES for node in self.nodes)
        return found if only_moves else found & ~Trait.MOVES

    def sample(self, centre: Sequence[int]) -> Box:
        """Some items of the batch. Whether the nodes treat each alone shows when they run."""
        whole, count = boxes.whole(self.shape), math.prod(self.shape)
        most = _WHOLE_IN_LARGE_RUN if self.is_in_large_run else _WHOLE
        if count <= most or len(self.shape) < 2:
            return whole
        items = max(most // 4 * self.shape[0] // count, 1)
        start = min(centre[0], self.shape[0] - items)
        return (slice(start, start + items), *whole[1:])

    def parts(self) -> Iterator[Box]:
        yield boxes.whole(self.shape)

    def run(self, box: Box, rounding: Rounding = EXACT) -> Array:
        if box != boxes.whole(self.shape) and box == self.sample([x.start for x in box]):
            result = self._values([self.target], self.nodes, rounding, box[0])[self.target]
            return _shaped(result, boxes.extents(box))
        result = self._values([self.target], self.nodes, rounding)[self.target]
        return np.asarray(_shaped(result, self.shape)[box])

    def contract(self, rounding: Rounding = EXACT) -> Contract | None:
        value, makers = self.target, {x: node for node in self.nodes for x in node.outputs}
        while (node := makers.get(value)) and traits(node.type) & Trait.RESHAPES:
            value = node.inputs[0]
        if not node or node.type not in _CONTRACTS:
            return None
        if (holds_values := value != node.outputs[-1]) and node.attrs.get("sorted", True):
            return None
        before = self.nodes[: self.nodes.index(node)]
        values = self._values(node.reads, before, rounding)
        given = [rounding(values[x], Trait.THRESHOLD) if x else None for x in node.inputs]
        found = _CONTRACTS[node.type](node, given)
        return found._replace(holds_values=holds_values) if isinstance(found, Ranking) else found

    def on_reference(self) -> NodesReplay | None:
        whole = self.model.reference(self.target)
        if whole is None or not all(map(self.model.reference, self.dumped)):
            return None
        is_recounted = whole.size != math.prod(self.shape)
        shape = whole.shape if is_recounted else self.shape
        return replace(self, dumped={}, shape=shape, held=None)

    def feeds(self, items: slice | None = None) -> dict[str, Array]:
        """What the nodes read, but for constants."""
        model, feeds = self.model, {}
        for value in outside_values(self.nodes):
            tensor = model.reference(value)
            view = self.dumped.get(value) or (tensor and View(tensor, tensor.recipe()))
            if not view or model.network.is_constant(value):
                continue
            is_batch = len(view.shape) > 1 and view.shape[:1] == self.shape[:1]
            box = boxes.whole(view.shape)
            if items and is_batch and not (tensor and tensor.shape != view.shape):
                box = (items, *box[1:])
            feeds[value] = model.holding(value, reading.read(view, box))
        return feeds

    def _values(
        self,
        wanted: Sequence[str],
        nodes: Sequence[Node],
        rounding: Rounding,
        items: slice | None = None,
    ) -> dict[str, Array]:
        """Node by node, so that each can round what it reads."""
        network, values = self.model.network, self.feeds(items)

        def given(value: str) -> Array:
            found = values[value] if value in values else network.constant(value)
            if found is None:
                raise Declined(Message("declined.weights"))
            return found

        def read(value: str, node: Node) -> Array:
            found, is_fixed = given(value), self._is_fixed(value)
            if self.held and is_fixed and value not in self.dumped:
                found = self.held(found, node, rounding)
            return rounding(found, traits(node.type), is_fixed)

        last_reader = {value: node for node in nodes for value in node.reads}
        try:
            for node in nodes:
                feeds = {x: read(x, node) for x in node.reads}
                edit = self.edits.get(node.name)
                values |= edit(node, feeds, self._run_one) if edit else self._run_one(node, feeds)
                for value in node.reads:
                    if last_reader[value] is node and value not in wanted:
                        values.pop(value, None)
            return {value: given(value) for value in wanted}
        except OpdiffError as error:
            raise Declined(Message("declined.framework")) from error

    def _run_one(self, node: Node, feeds: Values) -> Values:
        return self.model.network.run([node], feeds, [value for value in node.outputs if value])

    def _is_fixed(self, value: str) -> bool:
        return value not in self.model.varying


def _shaped(result: Array, shape: Shape) -> Array:
    require(isinstance(result, np.ndarray))
    return reshaped(result, shape)


def _extreme(node: Node, given: list[Any]) -> Ranking:
    """TensorFlow gives the axis as an input."""
    axis = given[1].item() if given[1:] else node.attrs.get("axis", 0)
    takes_last = bool(node.attrs.get("select_last_index"))
    return Ranking(given[0], axis, node.type == "ArgMax", takes_last=takes_last)


def _top(node: Node, given: list[Any]) -> Ranking:
    flags = (bool(node.attrs.get(name, True)) for name in ("largest", "sorted"))
    return Ranking(given[0], node.attrs.get("axis", -1), *flags)


def _suppression(node: Node, given: list[Any]) -> Suppression:
    return Suppression.of(given, bool(node.attrs.get("center_point_box")))


_CONTRACTS: dict[str, Callable[[Node, list[Any]], Contract]] = {
    "ArgMax": _extreme,
    "ArgMin": _extreme,
    "NonMaxSuppression": _suppression,
    "TopK": _top,
    "TopKV2": _top,
}
