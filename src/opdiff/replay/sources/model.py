"""The original model beside its reference run: which nodes lie between two dumped tensors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.graph import Op, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits, traits_of_any
from opdiff.core.run import Run, mangle
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.replay.program import Node, Program, Values, outside_values
from opdiff.replay.protocol import Declined, Dumped, Site
from opdiff.replay.runners.network import Network
from opdiff.replay.runners.nodes import Nodes


class Model:
    def __init__(self, network: Network, reference: Run) -> None:
        self.network, self._reference = network, reference
        self.ports = dict(network.inputs)
        for node in network.nodes.values():
            self.ports |= {x: Port(node.name, slot) for slot, x in enumerate(node.outputs) if x}
        self.values = {port: value for value, port in self.ports.items()}
        self._scratch = {value for node in network.nodes.values() for value in node.scratch}
        # Without a manifest, a run knows a node only by its file's spelling of the name.
        spelled = {Port(mangle(x.op), x.slot): value for value, x in self.ports.items()}
        shared = Counter(map(mangle, {port.op for port in self.ports.values()}))
        self.values = {x: value for x, value in spelled.items() if shared[x.op] == 1} | self.values
        self._position = {name: place for place, name in enumerate(network.nodes)}

    @property
    def is_onnx(self) -> bool:
        return hasattr(self.network, "second_reading")  # to ask its class would import onnx

    @cached_property
    def varying(self) -> set[str]:
        """The values that depend on the inputs' values, not only on their shapes."""
        found = set(self.network.inputs)
        for node in self.network.nodes.values():
            kind = traits(node.type)
            if kind & Trait.SOURCE or not (kind & Trait.MEASURES or found.isdisjoint(node.reads)):
                found.update(node.outputs)
        return found

    def traits_of(self, op: Op) -> Trait:
        """Those of the nodes behind a compiled operator."""
        return traits_of_any(node.type for node in self.nodes_of(op))

    def node(self, name: str) -> Node | None:
        """By its name, or by a file's spelling of it."""
        port = self.ports.get(self.values.get(Port(name, 0), ""))
        return self.network.nodes.get(port.op if port else name)

    def nodes_of(self, op: Op) -> list[Node]:
        """A compiled operator's originals, but for the constants that were folded into it."""
        nodes = filter(None, map(self.node, op.original_names))
        return [node for node in nodes if not self.varying.isdisjoint(node.outputs)]

    def reference(self, value: str) -> Tensor | None:
        port = self.ports.get(value)
        record = self._reference.find(port.op) if port else None
        tensor = record.outputs.get(port.slot) if port and record else None
        return tensor if isinstance(tensor, Tensor) and not self._reference.is_device else None

    def replays(self, site: Site) -> Iterator[Program]:
        yield self.replay(site)

    def replay(self, site: Site) -> Program:
        """The nodes that lead from dumped tensors to this output. Raises Declined."""
        target = self.values.get(site.result.origin or Port("", 0))
        if target is None or any(x and x.origin == site.result.origin for x in site.inputs):
            raise Declined(Message("declined.no_node"))  # such as a conversion
        dumped: dict[str, View] = {}

        def is_given(value: str) -> bool:
            if value == target or value in self._scratch:
                return False
            name, slot = self.ports.get(value, Port("", 0))
            ports = (x for x in (Port(name, slot), Port(mangle(name), slot)) if x in site.sources)
            if source := next(
                (site.sources[x] for x in ports if self.values.get(x) == value), None
            ):
                dumped[value] = source.actual
                return True
            is_assumed = site.assumes_inputs and value in self.network.inputs
            return (is_assumed or value not in self.varying) and self.reference(value) is not None

        nodes = self._nodes_for([target], is_given, site.ration)
        if not nodes:
            raise Declined(Message("declined.no_node"))
        if any(node.is_opaque or self._draws(node) for node in nodes):
            raise Declined(Message("declined.opaque"))
        feeds = {
            value: self._feed(value, dumped.get(value))
            for value in outside_values(nodes)
            if not self.network.is_constant(value)
        }
        kind = traits_of_any(node.type for node in nodes)
        only_moves = all(traits(node.type) & Trait.MOVES for node in nodes)
        return Program(
            Nodes(self, site.is_in_large_run),
            nodes,
            feeds,
            target,
            site.result.actual.shape,
            kind if only_moves else kind & ~Trait.MOVES,
            "span" if site.has_span else "model",
            is_guess=target in self._scratch,  # a device may keep something else there
        )

    def _draws(self, node: Node) -> bool:
        """Whether its inputs leave its result open. ONNX's Dropout has a flag for that."""
        if node.type == "Dropout" and (flag := "".join(node.inputs[2:3])):
            value = x.read() if (x := self.reference(flag)) else self.network.constant(flag)
            return value is not None and bool(value.any())
        return bool(traits(node.type) & Trait.SOURCE)

    def _feed(self, value: str, dumped: View | None) -> Dumped:
        """The device's tensor, or else the reference's."""
        tensor = self.reference(value)
        reference = tensor and View(tensor, tensor.recipe())
        actual = dumped or reference
        assert actual
        is_constant = not dumped and value not in self.varying
        return Dumped(actual, reference, self.ports[value], is_constant)

    def outputs_given(self, changed: Mapping[Port, Array]) -> dict[Port, Array]:
        """The model's results, had these tensors held these values. Raises OpdiffError."""
        feeds = {self.values[x]: self.holding(self.values[x], changed[x]) for x in changed}
        reached = set(feeds)
        for node in self.network.nodes.values():
            if not reached.isdisjoint(node.reads):
                reached.update(node.outputs)

        def is_given(value: str) -> bool:
            if value not in reached and (tensor := self.reference(value)):
                feeds[value] = tensor.read()
            return value in feeds

        outputs = [value for value in self.network.outputs if value in reached]
        nodes = self._nodes_for(outputs, is_given)
        unread = Counter(value for node in nodes for value in node.reads)
        for node in nodes:  # one at a time, so that nothing is kept long
            read = {value: feeds[value] for value in node.reads if value in feeds}
            feeds |= {k: x for k, x in self.trial(node, read).items() if k not in feeds}
            unread.subtract(node.reads)
            for value in node.reads:
                if not unread[value] and value not in outputs:
                    feeds.pop(value, None)
        return {self.ports[value]: feeds[value] for value in outputs}

    def trial(self, node: Node, feeds: Values, items: slice | None = None) -> Values:
        """One node's outputs, on any values. They may hold only some `items` of the batch."""

        def is_usual(value: str, array: Array, in_values: bool) -> bool:
            if (weight := self.network.constant(value) if in_values else None) is not None:
                return np.array_equal(array, weight)
            if not (
                isinstance(array, np.ndarray | np.generic) and (tensor := self.reference(value))
            ):
                return not in_values and 0 not in np.shape(array)
            shape = tensor.shape
            part = items if items and shape and array.shape != shape else ...
            if array.shape != np.broadcast_to(0, shape)[part].shape:
                return False
            return not in_values or np.array_equal(array, tensor.read()[part])

        return self.network.trial(node, feeds, is_usual)

    def holding(self, value: str, array: Array) -> Array:
        """A device's array in the model's dtype and, if it has as many elements, its shape."""
        if (weight := self.network.constant(value)) is not None:
            return np.asarray(array, weight.dtype, order="C")
        like = self.reference(value)
        wide = np.float32 if array.dtype.kind == "f" and array.itemsize < 8 else None
        array = np.asarray(array, like.dtype.decoded if like else wide, order="C")
        return array.reshape(like.shape) if like and like.size == array.size else array

    def _nodes_for(
        self, targets: list[str], is_given: Callable[[str], bool], ration: float = math.inf
    ) -> list[Node]:
        chosen: dict[str, Node] = {}
        pending, seen = list(targets), set(targets)
        while pending:
            value = pending.pop()
            if self.network.is_constant(value) or is_given(value):
                continue
            if value in self.network.inputs or value not in self.ports:
                raise Declined(Message("declined.input"))
            node = chosen[self.ports[value].op] = self.network.nodes[self.ports[value].op]
            if (ration := ration - node.cost) < 0:
                raise Declined(Message("declined.budget"))
            pending += [each for each in node.reads if each not in seen]
            seen.update(node.reads)
        return sorted(chosen.values(), key=lambda node: self._position[node.name])
