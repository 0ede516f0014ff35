"""An original model, of any framework. All that it must do is run some nodes on given inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.frameworks.inputs import Input
from opdiff.replay.program import Node, outside_values

# Whether an array has the shape that a value had in the reference and, if asked, its values too.
IsUsual = Callable[[str, Array, bool], bool]


class Network(Protocol):
    @property
    def nodes(self) -> Mapping[str, Node]:
        """By name, producers first."""

    @property
    def inputs(self) -> Mapping[str, Port]:
        """The values that are fed, and the reference's name for each."""

    @property
    def outputs(self) -> Sequence[str]: ...

    def is_constant(self, value: str) -> bool: ...

    def constant(self, value: str) -> Array | None: ...

    def run(
        self, nodes: Sequence[Node], feeds: Mapping[str, Array], outputs: Sequence[str]
    ) -> Mapping[str, Array]:
        """`nodes` may be edited copies. What `feeds` lacks is a constant. Raises OpdiffError."""

    def trial(
        self, node: Node, feeds: Mapping[str, Array], is_usual: IsUsual
    ) -> Mapping[str, Array]:
        """One node's outputs, where it or its inputs may be anything. Raises OpdiffError."""
        return self.run([node], feeds, [value for value in node.outputs if value])


class Foreign(Network, Protocol):
    """A model that is not ONNX, with what it takes to run the whole of it."""

    framework: str
    path: Path

    @property
    def declared(self) -> Sequence[Input]: ...

    @property
    def recorded_inputs(self) -> Mapping[str, Array]:
        """What a recorded step was fed."""


def run_in_order(
    network: Foreign,
    run_node: Callable[[Node, Sequence[Array], Sequence[int]], Sequence[Array]],
    nodes: Sequence[Node],
    feeds: Mapping[str, Array],
    outputs: Sequence[str],
) -> dict[str, Array]:
    """`Network.run`, for a framework that gives some outputs of one node, by slot."""
    values = {}
    for name in outside_values(nodes):
        if (value := feeds[name] if name in feeds else network.constant(name)) is None:
            raise OpdiffError(Message("frameworks.no_value_given", path=network.path, name=name))
        values[name] = value
    wanted = {*outputs, *(name for node in nodes for name in node.reads)}
    for node in nodes:
        slots = [slot for slot, name in enumerate(node.outputs) if name in wanted]
        results = run_node(node, [values[name] for name in node.inputs], slots)
        values |= {node.outputs[slot]: x for slot, x in zip(slots, results, strict=True)}
    return {name: values[name] for name in outputs}
