"""A compiled model's dataflow, and where each operator came from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from opdiff.core.dtypes import DType

if TYPE_CHECKING:
    from opdiff.core.tensor import Tensor

INPUT_TYPES = frozenset({"Data", "AippData", "RefData"})
CONSTANT_TYPES = frozenset({"Const", "Constant", "FileConstant", "Variable", "VariableV2"})
OUTPUT_TYPE = "NetOutput"


class Port(NamedTuple):
    """Output number `slot` of operator `op`."""

    op: str
    slot: int

    def __str__(self) -> str:
        return f"{self.op}:{self.slot}"


class TensorInfo(NamedTuple):
    """What a graph states about one input or output. Negative extents are dynamic."""

    dtype: DType | None = None
    layout: str | None = None
    shape: tuple[int, ...] | None = None
    origin: Port | None = None  # only where the graph names it
    origin_layout: str | None = None
    origin_shape: tuple[int, ...] | None = None


class Op(NamedTuple):
    name: str
    type: str
    id: int = 0
    inputs: tuple[Port, ...] = ()  # data edges only: entry k feeds dumped input k
    outputs: tuple[TensorInfo, ...] = ()
    input_infos: tuple[TensorInfo, ...] = ()  # aligned with `inputs`, or empty
    originals: tuple[str, ...] | None = None  # None: its own original. Empty: inserted
    original_types: tuple[str, ...] = ()  # of those that compute, producers first; "" if unknown
    is_multiop: bool = False
    l1_group: str | None = None
    attrs: Mapping[str, Any] = MappingProxyType({})  # numbers, strings, bools and lists of them
    subgraph: str = ""  # the one that it lies in, unless that is the root
    subgraphs: tuple[str, ...] = ()  # those that it runs
    value: Tensor | None = None  # a constant's, where the graph's file holds it

    @property
    def original_names(self) -> tuple[str, ...]:
        return (self.name,) if self.originals is None else self.originals


@dataclass(frozen=True)
class Graph:
    name: str  # the model's name, which a dump configuration needs
    ops: Mapping[str, Op]  # in file order
    graph_names: tuple[str, ...] = ()
    path: str = ""

    @cached_property
    def consumers(self) -> Mapping[str, list[str]]:
        """For each operator, those that read its outputs."""
        found: dict[str, list[str]] = {name: [] for name in self.ops}
        for op in self.ops.values():
            for producer in dict.fromkeys(port.op for port in op.inputs):
                found.setdefault(producer, []).append(op.name)
        return found

    @cached_property
    def order(self) -> list[Op]:
        """Producers before consumers, otherwise in file order. Loops are cut where first met."""
        seen: set[str] = set()
        ordered = []
        for root in self.ops.values():
            stack = [] if root.name in seen else [(root, iter(root.inputs))]
            seen.add(root.name)
            while stack:
                op, ports = stack[-1]
                for name, _ in ports:
                    if name not in seen and name in self.ops:
                        seen.add(name)
                        stack.append((self.ops[name], iter(self.ops[name].inputs)))
                        break
                else:
                    ordered.append(op)
                    stack.pop()
        return ordered

    def ancestors(self, names: Iterable[str]) -> set[str]:
        """These operators, and all that their results depend on."""
        found = set(names)
        for op in reversed(self.order):
            if op.name in found:
                for name, _ in op.inputs:
                    if name not in found and name in self.ops:
                        found.add(name)
        return found

    @cached_property
    def outputs(self) -> list[Port]:
        """The model's results: what NetOutput reads or, without one, what nothing reads."""
        sinks = [op for op in self.ops.values() if op.type == OUTPUT_TYPE]
        if sinks:
            return [port for op in sinks for port in op.inputs]
        read = {name for op in self.ops.values() for name, _ in op.inputs}
        unread = [op for op in self.ops.values() if op.inputs and op.name not in read]
        return [Port(op.name, slot) for op in unread for slot in range(len(op.outputs))]
