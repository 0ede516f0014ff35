"""An original model, of any framework. All that it must do is run some nodes on given inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from opdiff.core.dtypes import Array
from opdiff.core.graph import Port


class Node(NamedTuple):
    name: str
    type: str
    inputs: tuple[str, ...]  # values, by slot; "" for one that is left out
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]
    captured: tuple[str, ...] = ()  # what its branches or its loop's body read

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (*self.inputs, *self.captured))))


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


def outside_values(nodes: Sequence[Node]) -> list[str]:
    """What `nodes` read and do not produce, in order of first use."""
    made = {value for node in nodes for value in node.outputs}
    return list(dict.fromkeys(v for node in nodes for v in node.reads if v not in made))
