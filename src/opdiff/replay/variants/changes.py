"""The variants of a program: the same program, with one thing changed in one node."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opdiff.core.boxes import Box
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.replay import narrow
from opdiff.replay.checks import require
from opdiff.replay.program import Edit, Node, Program, Values, outside_values
from opdiff.replay.variants import arithmetic, operands, vocabulary

Change = tuple[str, str, Program]  # the cause, the words, and the changed program
# The work of a replay is counted in elements. To start one node costs as much as this many.
_STEP_WORK = 1 << 15
_WINDOWS = ("AveragePool", "Conv", "MaxPool")
_GATES = {"GRU": 3, "LSTM": 4}


class Variant(NamedTuple):
    cause: str
    change: str  # completes "Replaying it with ..."
    program: Program
    node: str | None = None  # the model's node that was changed, if it was only one


class Dial(NamedTuple):
    """A number that may have any other value. The value is found by fitting."""

    cause: str
    name: str
    stated: float
    turned_to: Callable[[float], Program]
    node: str | None


class Variants:
    def __init__(self, program: Program, box: Box, step: float) -> None:
        self.program, self.step, self.seen = program, step, program.watched(box)
        self.work = sum(_STEP_WORK + x.size for x in self.seen.values())
        # Last first: across a gap in the dump, the operator's own nodes come before the rest.
        self.nodes = [
            x for x in reversed(program.nodes) if x.result in self.seen and self._reads(x)
        ]
        self.settings = {x.name: program.runner.settings(program, x, box) for x in self.nodes}

    def of_range(self) -> Iterator[Variant]:
        """Inner values leave a float's range."""
        for chip in narrow.OVERFLOWS if len(self.program.nodes) > 1 else ():
            held = self._everywhere(partial(narrow.narrowed, overflow=chip))
            yield Variant("hidden_overflow", Message("variant.range"), held)
        yield from self._of_each(partial(self._edits, "hidden_overflow", arithmetic.overflows))
        for least in (FLOAT16.smallest / 2, FLOAT16.least_normal):
            held = self._everywhere(partial(narrow.flushed, least=least))
            yield Variant("underflow", Message("variant.flushed", least=least), held)

    def of_meaning(self) -> Iterator[Variant | Dial]:
        """The likelier and the cheaper come first."""
        for changes in (
            self._attributes,
            self._functions,
            self._inputs,
            self._borders,
            self._gates,
        ):
            yield from self._of_each(changes)
        yield from self._exchanged()
        yield from self._other_pairing()
        yield from (dial for node in self.nodes for dial in self._dials(node))
        yield from (dial for node in self.nodes for dial in self._unstated(node))
        yield from self.of_sums()

    def of_sums(self) -> Iterator[Variant]:
        """Sums are kept in 16 bits."""
        sums = partial(arithmetic.narrow_sums, step=max(self.step, FLOAT16.roundoff))
        return self._of_each(partial(self._edits, "accumulator", sums))

    def _of_each(self, changes: Callable[[Node], Iterator[Change]]) -> Iterator[Variant]:
        is_alone = len(self.program.nodes) == 1
        for node in self.nodes:
            for cause, said, program in changes(node):
                said = said if is_alone else Message("variant.in_node", change=said, node=node.name)
                yield Variant(cause, said, program, self._in_model(node))

    def _in_model(self, node: Node) -> str | None:
        return None if self.program.basis == "operator" else node.name

    def _reads(self, node: Node) -> list[str]:
        """The numbers that a node was seen to read."""
        return [name for name in node.reads if name in self.seen]

    def _everywhere(self, change: Callable[[Array], Array]) -> Program:
        edit = Edit(lambda _, x: change(x))
        return self.program._replace(edits={node.name: edit for node in self.program.nodes})

    def _giving(self, node: Node, gives: Callable[[Values, Array], Array]) -> Program:
        return self.program.edited(node.name, Edit(gives=gives))

    def _edits(self, cause: str, find: arithmetic.Finder, node: Node) -> Iterator[Change]:
        is_seen = all(name in self.seen for name in (*node.inputs[:1], *node.reads))
        if is_seen and self.seen[node.result].dtype.kind == "f":
            for said, gives in find(node._replace(attrs=self.settings[node.name]), self.seen):
                yield cause, said, self._giving(node, gives)

    def _setting(self, node: Node, changed: Mapping[str, Any]) -> Program:
        return self.program.with_node(node._replace(attrs={**node.attrs, **changed}))

    def _reading(self, node: Node, name: str, value: Any) -> Program:
        return self.program.changing(
            node.name, name, lambda x: np.array(value, x.dtype, ndmin=x.ndim)
        )

    def _attributes(self, node: Node) -> Iterator[Change]:
        rank = max(self.seen[x].ndim for x in self._reads(node))
        for cause, said, changed in vocabulary.other_attributes(self.settings[node.name], rank):
            yield cause, said, self._setting(node, changed)
        for name in self._reads(node)[1:]:  # newer versions of an operator take axes as an input
            given = self.seen[name]
            if given.dtype.kind == "i" and given.ndim < 2 and 0 < given.size <= 2 * rank:
                role = "axes" if given.size <= rank and np.all(np.abs(given) <= rank) else "pads"
                for value in vocabulary.other_values(role, given.tolist(), rank):
                    said = Message(
                        "variant.value", name=name, value=str(value), stated=str(given.tolist())
                    )
                    yield "variant", said, self._reading(node, name, value)

    def _functions(self, node: Node) -> Iterator[Change]:
        names, result = self._reads(node), self.seen[node.result]
        for cause, other, function, arity in vocabulary.stand_ins(node.type):
            if len(names) >= arity and self.seen[names[0]].dtype.kind != "b":
                said = Message("variant.function", other=other, stated=node.type)
                yield cause, said, self._giving(node, partial(_applied, function, names[:arity]))
        stated = {
            k: v for k, v in node.attrs.items() if not np.array_equal(v, node.defaults.get(k, ()))
        }
        for kind in vocabulary.siblings(node.type):
            said = Message("variant.function", other=kind, stated=node.type)
            yield "variant", said, self.program.with_node(node._replace(type=kind, attrs=stated))
        for name in names:
            if (self.seen[name].shape, self.seen[name].dtype) == (result.shape, result.dtype):
                said = Message("variant.passed_on", name=name, stated=node.type)
                yield "variant", said, self._giving(node, partial(_applied, np.asarray, [name]))

    def _inputs(self, node: Node) -> Iterator[Change]:
        for name in self._reads(node):
            given = self.seen[name]
            for said, misreading in operands.misreadings(name, given.dtype.kind):
                if given.size:
                    wrongly = partial(operands.misread, misreading=misreading)
                    yield "variant", said, self.program.changing(node.name, name, wrongly)

    def _borders(self, node: Node) -> Iterator[Change]:
        """A window's input is padded first, so that the padding counts as values."""
        for mode in ("constant", "edge", "reflect", "wrap") if self._is_padded(node) else ():
            said = Message("variant.padded_as", mode=mode)
            said = Message("variant.padded") if mode == "constant" else said
            yield "variant", said, self._padding(node, partial(np.pad, mode=mode))
        if self._is_padded(node):
            yield "variant", Message("variant.rows_run_on"), self._padding(node, _running_on)

    def _is_padded(self, node: Node) -> bool:
        is_window = node.type in _WINDOWS and self.program.basis != "operator"
        return is_window and any(node.attrs.get("pads", ()))

    def _padding(self, node: Node, pad: Callable[[Array, Any], Array]) -> Program:
        pads = node.attrs["pads"]
        widths = [(0, 0), (0, 0), *np.reshape(pads, (2, -1)).T]
        bare = self._setting(node, {"pads": [0] * len(pads)})
        return bare.changing(node.name, node.inputs[0], lambda x: pad(x, widths))

    def _gates(self, node: Node) -> Iterator[Change]:
        """Frameworks stack a recurrent layer's gates in different orders."""
        names, count = node.inputs[1:4], _GATES.get(node.type, 0)
        for order in list(itertools.permutations(range(count)))[1:]:
            edit = Edit(partial(_regated, names, order, node.attrs.get("hidden_size", 1)))
            said = Message("variant.gates", order=order)
            yield "variant", said, self.program.edited(node.name, edit)

    def _exchanged(self) -> Iterator[Variant]:
        """Two inputs of the whole operator, then two of one node."""
        nodes = self.program.nodes
        outer = [x for x in outside_values(nodes) if x in self.seen]
        pairs = ((None, pair) for pair in itertools.combinations(outer, 2) if len(nodes) > 1)
        inner = (
            (x, pair) for x in self.nodes for pair in itertools.combinations(self._reads(x), 2)
        )
        for node, names in itertools.chain(pairs, inner):
            one, other = (self.seen[name] for name in names)
            fits = (
                _are_operands(one, other, self.seen[node.result])
                if node
                else one.shape == other.shape
            )
            if fits and one.dtype == other.dtype:
                edited = [_exchanging(x, names) if node is None or x is node else x for x in nodes]
                said = Message("variant.exchanged", names=names)
                yield Variant("inputs_swapped", said, self.program._replace(nodes=edited))

    def _other_pairing(self) -> Iterator[Variant]:
        """Rotary embeddings pair either neighbours or the two halves of the last axis."""
        program, result = self.program, self.seen.get(self.program.target)
        if len(program.nodes) < 2 or result is None or not result.ndim or result.shape[-1] % 2:
            return
        floats = [x for x in outside_values(program.nodes) if x in self.seen]
        floats = [x for x in floats if self.seen[x].dtype.kind == "f"]
        rows = [x for x in floats if self.seen[x].shape[-1:] == result.shape[-1:]]
        data = [x for x in rows if self.seen[x].size == result.size]
        halves = np.arange(result.shape[-1]).reshape(2, -1).T.ravel()
        for names in dict.fromkeys(map(tuple, (data[:1], rows))):  # without the tables, then with
            for order, said in (
                (halves, Message("variant.pairs_halves")),
                (np.argsort(halves), Message("variant.pairs_neighbours")),
            ):
                yield Variant("variant", said, _reordered(program, order, names))

    def _dials(self, node: Node) -> Iterator[Dial]:
        for name, value in self.settings[node.name].items():
            if isinstance(value, float):
                turned = partial(lambda key, x: self._setting(node, {key: x}), name)
                yield Dial(vocabulary.cause_of(name), name, value, turned, self._in_model(node))
        roots = {x.inputs[0] for x in self.program.nodes if x.type in ("Sqrt", "Rsqrt")}
        is_epsilon = node.type in ("Add", "AddV2") and node.result in roots
        for name in self._reads(node):
            given = self.seen[name]
            is_number = given.shape in ((), (1,)) and given.dtype.kind == "f"
            if is_number and self.program.runner.is_fixed(self.program, name):
                cause, said = ("epsilon", "epsilon") if is_epsilon else ("variant", name)
                turned = partial(self._reading, node, name)
                yield Dial(cause, said, given.item(), turned, self._in_model(node))

    def _unstated(self, node: Node) -> Iterator[Dial]:
        """Numbers that no attribute holds: a Softmax's temperature, and what pads a window."""
        name = self._reads(node)[0]

        def scaled(factor: float) -> Program:
            return self.program.changing(node.name, name, lambda x: (factor * x).astype(x.dtype))

        def filled(value: float) -> Program:
            return self._padding(node, partial(np.pad, constant_values=value))

        if traits(node.type) & Trait.IGNORES_MASK and self.seen[node.result].dtype.kind == "f":
            said = Message("variant.factor", name=name)
            yield Dial("variant", said, 1.0, scaled, self._in_model(node))
        if self._is_padded(node) and self.seen[name].dtype.kind == "f":
            yield Dial("variant", Message("variant.fill"), 0.0, filled, node.name)


def _applied(function: Callable[..., Array], names: list[str], read: Values, made: Array) -> Array:
    result = function(*(read[name] for name in names))
    return np.array(np.broadcast_to(result, made.shape), made.dtype)


def _running_on(x: Array, widths: Any) -> Array:
    """With no check of the last index, a row's border holds the rows before and after it."""
    (before, after), width = widths[-1], x.shape[-1]
    x = np.pad(x, [*widths[:-1], (0, 0)])
    starts = np.arange(0, x.size, width).reshape(*x.shape[:-1], 1)
    return np.pad(x.ravel(), (before, after))[starts + np.arange(before + width + after)]


def _regated(names: Sequence[str], order: Sequence[int], size: int, name: str, x: Array) -> Array:
    if name not in names:
        return x
    return x.reshape(len(x), -1, len(order), size, *x.shape[2:]).take(order, 2).reshape(x.shape)


def _reordered(program: Program, order: Array, names: tuple[str, ...]) -> Program:
    """These inputs are read in another order of the last axis, and the result is written in it."""

    def taken(x: Array, places: Array) -> Array:
        require(x.shape[-1:] == places.shape)
        return x.take(places, -1)

    reading = Edit(lambda name, x: taken(x, order) if name in names else x)
    writing = reading._replace(gives=lambda _, x: taken(x, np.argsort(order)))
    edits = {x.name: writing if x.result == program.target else reading for x in program.nodes}
    return program._replace(edits=edits)


def _are_operands(one: Array, other: Array, result: Array) -> bool:
    """Not data beside a setting, such as Resize's scales."""
    with suppress(ValueError):
        return one.ndim == other.ndim or np.broadcast(one, other).shape == result.shape
    return False


def _exchanging(node: Node, names: tuple[str, str]) -> Node:
    other = dict((names, names[::-1]))
    if other.keys().isdisjoint(node.inputs):
        return node
    return node._replace(inputs=tuple(other.get(name, name) for name in node.inputs))
