"""Variants of a model's own nodes, of any framework. One node of a fusion changes at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opdiff.core.boxes import Box
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.replay import narrow
from opdiff.replay.runners.network import Node, outside_values
from opdiff.replay.runners.nodes import Edit, NodesReplay, Run, Values
from opdiff.replay.variants import edits, operands, vocabulary
from opdiff.replay.variants.variant import BLOCKS, STEP_WORK, Dial, Variant

Change = tuple[str, str, Edit]  # the cause, the words, and the edit
_PRODUCTS = ("MatMul", "Gemm", "BatchMatMulV2")
_WINDOWS = ("AveragePool", "Conv", "MaxPool")
_SUMS = ("ReduceSum", "Sum")
_MEANS = ("ReduceMean", "Mean", "GlobalAveragePool")
_MOST_ROUNDINGS = 1 << 23  # of one narrow sum; it bounds the cost


class NodeVariants:
    def __init__(self, replay: NodesReplay, box: Box, step: float) -> None:
        self.replay, self.step = replay, step
        self.seen: dict[str, Array] = {}  # each value's shape and dtype, and a small one's values
        self._everywhere(self._noting).run(box)
        self.work = sum(STEP_WORK + x.size for x in self.seen.values())

    def of_range(self) -> Iterator[Variant]:
        """Inner values leave float16's range."""
        for chip in narrow.OVERFLOWS:
            held = edits.on_inputs(partial(narrow.narrowed, overflow=chip))
            if len(self.replay.nodes) > 1:
                yield Variant("hidden_overflow", Message("variant.range"), self._everywhere(held))
            for node in (x for x in self.replay.nodes if traits(x.type) & Trait.NORMALISES):
                squaring = edits.overflowing_norm(chip)
                yield self._at(node, ("hidden_overflow", Message("variant.range"), squaring))
            for node in (x for x in self.replay.nodes if x.type in _MEANS):
                total = edits.overflowing_mean(chip)
                yield self._at(node, ("hidden_overflow", Message("variant.sum_range"), total))
        for least in (FLOAT16.smallest / 2, FLOAT16.least_normal):
            held = edits.on_inputs(partial(narrow.flushed, least=least))
            said = Message("variant.flushed", least=least)
            yield Variant("underflow", said, self._everywhere(held))

    def of_meaning(self) -> Iterator[Variant | Dial]:
        """The likelier and the cheaper come first."""
        for changes in (self._attributes, self._functions, self._inputs, self._borders):
            yield from (self._at(x, change) for x in self._nodes() for change in changes(x))
        yield from self._exchanged()
        yield from self._other_pairing()
        yield from (dial for node in self._nodes() for dial in self._dials(node))
        yield from self.of_sums()

    def of_sums(self) -> Iterator[Variant]:
        """Sums are kept in 16 bits."""
        return (self._at(x, change) for x in self._nodes() for change in self._sums(x))

    def _noting(self, node: Node, feeds: Values, run: Run) -> Values:
        made = run(node, feeds)
        for name, x in {**feeds, **made}.items():
            if isinstance(x, np.ndarray):
                blank = np.broadcast_to(np.zeros((), x.dtype), x.shape)
                self.seen[name] = x if x.ndim < 2 else blank
        return made

    def _nodes(self) -> Iterator[Node]:
        """Last first: across a gap in the dump, the operator's own nodes come before the rest."""
        for node in reversed(self.replay.nodes):
            if node.reads and all(x in self.seen for x in (*node.reads, node.outputs[0])):
                yield node

    def _at(self, node: Node, change: Change) -> Variant:
        cause, said, edit = change
        return Variant(cause, self._naming(node, said), self._edited(node, edit))

    def _naming(self, node: Node, said: str) -> str:
        is_alone = len(self.replay.nodes) == 1
        return said if is_alone else Message("variant.in_node", change=said, node=node.name)

    def _edited(self, node: Node, edit: Edit) -> NodesReplay:
        return replace(self.replay, edits={node.name: edit})

    def _everywhere(self, edit: Edit) -> NodesReplay:
        return replace(self.replay, edits={node.name: edit for node in self.replay.nodes})

    def _attributes(self, node: Node) -> Iterator[Change]:
        rank = max(self.seen[x].ndim for x in node.reads)
        for cause, said, changed in vocabulary.other_attributes(_all_attributes(node), rank):
            yield cause, said, edits.as_node(node._replace(attrs={**node.attrs, **changed}))
        for name in node.reads[1:]:  # newer versions of an operator take its axes as an input
            given = self.seen[name]
            if given.dtype.kind == "i" and given.ndim < 2 and 0 < given.size <= 2 * rank:
                role = "axes" if given.size <= rank and np.all(np.abs(given) <= rank) else "pads"
                for value in vocabulary.other_values(role, given.tolist(), rank):
                    said = Message(
                        "variant.value", name=name, value=str(value), stated=str(given.tolist())
                    )
                    yield "variant", said, edits.with_value(name, value)

    def _functions(self, node: Node) -> Iterator[Change]:
        for cause, name, function in vocabulary.stand_ins(node.type):
            said = Message("variant.function", other=name, stated=node.type)
            yield cause, said, edits.as_function(function, self.seen[node.outputs[0]].dtype)
        stated = {
            k: v for k, v in node.attrs.items() if not np.array_equal(v, node.defaults.get(k, ()))
        }
        for kind in vocabulary.siblings(node.type):
            said = Message("variant.function", other=kind, stated=node.type)
            yield "variant", said, edits.as_node(node._replace(type=kind, attrs=stated))
        result = self.seen[node.outputs[0]]
        for name in node.reads:
            if (self.seen[name].shape, self.seen[name].dtype) == (result.shape, result.dtype):
                said = Message("variant.passed_on", name=name, stated=node.type)
                yield "variant", said, edits.passing_on(name)

    def _inputs(self, node: Node) -> Iterator[Change]:
        for name in node.reads:
            given, result = self.seen[name], self.seen[node.outputs[0]].shape
            for said, misreading in operands.misreadings(
                name, given.shape, given.dtype.kind, result
            ):
                if given.size:
                    wrongly = partial(operands.misread, misreading=misreading)
                    yield "variant", said, edits.on_inputs(wrongly, [name])

    def _borders(self, node: Node) -> Iterator[Change]:
        if node.type in _WINDOWS and any(node.attrs.get("pads", ())):
            yield "variant", Message("variant.padded"), edits.padded("constant")
            for mode in ("edge", "reflect"):
                yield "variant", Message("variant.padded_as", mode=mode), edits.padded(mode)

    def _exchanged(self) -> Iterator[Variant]:
        """Two inputs of the whole operator, then two of one node."""
        nodes = self.replay.nodes
        outer = [x for x in outside_values(nodes) if x in self.seen]
        pairs = [(None, pair) for pair in itertools.combinations(outer, 2) if len(nodes) > 1]
        inner = ((x, pair) for x in self._nodes() for pair in itertools.combinations(x.reads, 2))
        for node, names in itertools.chain(pairs, inner):
            one, other = (self.seen[name] for name in names)
            fits = (
                _are_operands(one, other, self.seen[node.outputs[0]])
                if node
                else one.shape == other.shape
            )
            if fits and one.dtype == other.dtype:
                edited = [_exchanging(x, names) if node in (None, x) else x for x in nodes]
                said = Message("variant.exchanged", names=names)
                yield Variant("inputs_swapped", said, replace(self.replay, nodes=edited))

    def _other_pairing(self) -> Iterator[Variant]:
        """Rotary embeddings pair either neighbours or the two halves of the last axis."""
        replay, width = self.replay, self.seen[self.replay.target].shape[-1:]
        if len(replay.nodes) < 2 or not width or width[0] % 2:
            return
        floats = [x for x in outside_values(replay.nodes) if x in self.seen]
        floats = [x for x in floats if self.seen[x].dtype.kind == "f"]
        rows = [x for x in floats if self.seen[x].shape[-1:] == width]
        data = [x for x in rows if self.seen[x].size == self.seen[replay.target].size]
        halves = np.arange(width[0]).reshape(2, -1).T.ravel()
        for names in dict.fromkeys(map(tuple, (data[:1], rows))):  # without the tables, then with
            for order, said in (
                (halves, Message("variant.pairs_halves")),
                (np.argsort(halves), Message("variant.pairs_neighbours")),
            ):
                edit = edits.reordered(order, names, replay.target)
                yield Variant("variant", said, self._everywhere(edit))

    def _dials(self, node: Node) -> Iterator[Dial]:
        def dial(cause: str, name: str, stated: float, edit: Callable[[float], Edit]) -> Dial:
            return Dial(cause, name, stated, lambda value: self._edited(node, edit(value)))

        for name, value in _all_attributes(node).items():
            if isinstance(value, float):
                setting = partial(edits.with_attribute, name)
                yield dial(vocabulary.cause_of(name), name, value, setting)
        roots = {x.inputs[0] for x in self.replay.nodes if x.type in ("Sqrt", "Rsqrt")}
        is_epsilon = node.type in ("Add", "AddV2") and node.outputs[0] in roots
        for name in node.reads:
            given = self.seen[name]
            is_number = given.shape in ((), (1,)) and given.dtype.kind == "f"
            if is_number and name not in self.replay.model.varying:
                cause, said = ("epsilon", "epsilon") if is_epsilon else ("variant", name)
                yield dial(cause, said, given.item(), partial(edits.with_value, name))

    def _sums(self, node: Node) -> Iterator[Change]:
        given, result = self.seen[node.reads[0]], self.seen[node.outputs[0]]
        if result.dtype.kind != "f" or not result.size:
            return
        if node.type in _PRODUCTS:
            edit, length = edits.narrow_product, edits.factors(node, self.seen)[0].shape[-1]
        elif node.type in _SUMS + _MEANS:
            edit = partial(edits.narrow_sum, is_mean=node.type in _MEANS)
            length = given.size // result.size
        else:
            return
        for block in BLOCKS:
            if block < length and math.ceil(length / block) * result.size <= _MOST_ROUNDINGS:
                said = Message("variant.accumulator", length=length, block=block)
                yield "accumulator", said, edit(block, max(self.step, FLOAT16.roundoff))


def _all_attributes(node: Node) -> Mapping[str, Any]:
    return {**node.defaults, **node.attrs}


def _are_operands(one: Array, other: Array, result: Array) -> bool:
    """Not data beside a setting, such as Resize's scales: a kernel may trust that to be short."""
    with suppress(ValueError):
        return one.ndim == other.ndim or np.broadcast(one, other).shape == result.shape
    return False


def _exchanging(node: Node, names: tuple[str, str]) -> Node:
    other = dict((names, names[::-1]))
    if other.keys().isdisjoint(node.inputs):
        return node
    return node._replace(inputs=tuple(other.get(name, name) for name in node.inputs))
