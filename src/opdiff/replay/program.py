"""A replay as data: nodes, what they are fed, and the runner that computes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.view import View
from opdiff.replay.checks import require
from opdiff.replay.protocol import Contract, Declined, Dumped
from opdiff.replay.rounding import EXACT, Rounding

if TYPE_CHECKING:
    from opdiff.core.result import Basis

Values = Mapping[str, Array]
Reads = Callable[[str, Array], Array]  # from an input's name and a part of it, what a node gets


class Node(NamedTuple):
    name: str
    type: str
    inputs: tuple[str, ...]  # values, by slot; "" for one that is left out
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]
    captured: tuple[str, ...] = ()  # what its branches or its loop's body read
    defaults: Mapping[str, Any] = MappingProxyType({})  # what holds where `attrs` is silent
    scratch: tuple[str, ...] = ()  # outputs whose meaning is each kernel's own
    is_opaque: bool = False  # it gives the right values, but not as a device's operator would

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (*self.inputs, *self.captured))))

    @property
    def result(self) -> str:
        return next(filter(None, self.outputs))

    @property
    def cost(self) -> int:
        return len(self.inputs) + len(self.outputs)


def outside_values(nodes: Sequence[Node]) -> list[str]:
    """What `nodes` read and do not produce, in order of first use."""
    made = {value for node in nodes for value in node.outputs}
    return list(dict.fromkeys(v for node in nodes for v in node.reads if v not in made))


def unchanged(_: object, values: Array) -> Array:
    return values


class Edit(NamedTuple):
    """What one node does wrongly. It sees only the parts that its runner reads and computes."""

    reads: Reads = unchanged
    gives: Callable[[Values, Array], Array] = unchanged  # from what it read, and the right result


class Runner:
    """What computes a program. It holds no values between calls."""

    sample_size, part_size = 1 << 12, 1 << 20  # elements

    def run(self, program: Program, box: Box, rounding: Rounding) -> Array:
        """Puts each node through `Program.computed`."""
        raise NotImplementedError

    def sample(self, program: Program, centre: Sequence[int]) -> Box:
        return boxes.sample(program.shape, centre, self.sample_size)

    def parts(self, program: Program) -> Iterator[Box]:
        return boxes.slabs(program.shape, self.part_size)

    def contract(self, program: Program, rounding: Rounding) -> Contract | None:
        return None

    def on_reference(self, program: Program) -> Program | None:
        return None

    def inputs(self, program: Program) -> Mapping[str, Dumped]:
        """The feeds, and the weights that the runner itself holds."""
        return program.feeds

    def is_fixed(self, program: Program, value: str) -> bool:
        """Whether a value is the same for every input of the model."""
        return value in program.feeds and program.feeds[value].is_constant

    def settings(self, program: Program, node: Node, box: Box) -> Mapping[str, Any]:
        """The attributes that a node's result may depend on."""
        return {**node.defaults, **node.attrs}


class Program(NamedTuple):
    """The one kind of `Replay`, whichever source it came from."""

    runner: Runner
    nodes: Sequence[Node]  # producers first
    feeds: Mapping[str, Dumped]
    target: str
    shape: Shape
    traits: Trait
    basis: Basis = "operator"
    is_guess: bool = False
    edits: Mapping[str, Edit] = MappingProxyType({})  # by node

    def found(self) -> Program:
        return self

    def sample(self, centre: Sequence[int]) -> Box:
        return self.runner.sample(self, centre)

    def parts(self) -> Iterator[Box]:
        return self.runner.parts(self)

    def run(self, box: Box, rounding: Rounding = EXACT) -> Array:
        return self.runner.run(self, box, rounding)

    def trial(self, box: Box) -> Array | None:
        """As `run`, or None if what was changed does not fit the nodes."""
        with suppress(Declined), np.errstate(all="ignore"):
            return self.run(box)
        return None

    def contract(self, rounding: Rounding = EXACT) -> Contract | None:
        return self.runner.contract(self, rounding)

    def on_reference(self) -> Program | None:
        return self.runner.on_reference(self)

    def inputs(self) -> Mapping[str, Dumped]:
        """All that the nodes read from outside, weights too."""
        return self.runner.inputs(self)

    def fed(self, values: Values) -> Program:
        """With these inputs or weights in place of its own."""
        feeds = dict(self.feeds)
        for name, array in values.items():
            view, old = View.of(array), self.feeds.get(name)
            if old and old.actual.shape == view.shape:  # kernels find axes by their letters
                view = View(view.tensor, view.recipe._replace(letters=old.actual.recipe.letters))
            is_fixed = self.runner.is_fixed(self, name)
            feeds[name] = old._replace(actual=view) if old else Dumped(view, view, None, is_fixed)
        return self._replace(feeds=feeds)

    def with_node(self, node: Node) -> Program:
        """With `node` in place of the one of its name."""
        return self._replace(nodes=[node if x.name == node.name else x for x in self.nodes])

    def edited(self, node: str, edit: Edit) -> Program:
        return self._replace(edits={**self.edits, node: edit})

    def changing(self, node: str, value: str, change: Callable[[Array], Array]) -> Program:
        """With one node reading `change` of each part of one input."""
        return self.edited(node, Edit(lambda name, x: change(x) if name == value else x))

    def watched(self, box: Box) -> dict[str, Array]:
        """What each node reads and gives for `box`. Of a matrix, only shape and dtype are kept."""
        seen: dict[str, Array] = {}

        def noting(node: Node) -> Edit:
            def gives(read: Values, made: Array) -> Array:
                for name, x in {**read, node.result: made}.items():
                    blank = np.broadcast_to(np.zeros((), x.dtype), x.shape)
                    seen[name] = x if x.ndim < 2 else blank
                return made

            return Edit(gives=gives)

        self._replace(edits={node.name: noting(node) for node in self.nodes}).run(box)
        return seen

    def computed(self, node: Node, compute: Callable[[Reads], Array]) -> Array:
        """A node's result, with its edit. `compute` passes what it reads through its argument."""
        if not (edit := self.edits.get(node.name)):
            return compute(unchanged)
        read: dict[str, Array] = {}

        def reads(name: str, part: Array) -> Array:
            if not _is_tensor(part):
                return part
            changed = _fitting(edit.reads, name, part)
            # A framework checks what it is given. Our kernels did so before they read it.
            require(self.basis != "operator" or changed.shape == part.shape)
            read.setdefault(name, changed)
            return changed

        made = compute(reads)
        return _fitting(edit.gives, read, made) if _is_tensor(made) else made


def _is_tensor(value: object) -> bool:
    """Whether it is numbers, and not text or a sequence, which no edit is meant for."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def _fitting(change: Callable[[Any, Array], Array], about: object, values: Array) -> Array:
    """An edit is a deliberate mistake, and need not fit the shapes. NumPy then says so."""
    try:
        return np.asarray(change(about, values))
    except ValueError as error:
        raise Declined(Message("declined.shapes")) from error
