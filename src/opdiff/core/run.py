"""The tensors that one step of one model left behind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from opdiff.core.calls import Call
from opdiff.core.graph import Graph
from opdiff.core.tensor import Tensor, Unreadable

Slots = Mapping[int, Tensor | Unreadable]


def mangle(name: str) -> str:
    """An operator's name as file names spell it."""
    return name.replace("/", "_").replace(".", "_").replace(" ", "_").replace("\\", "_")


class OpRecord(NamedTuple):
    """One operator's tensors, from one file or several."""

    name: str
    type: str  # empty where the files do not say
    path: str
    timestamp: int
    inputs: Slots
    outputs: Slots
    exact_name: bool = False  # the name is the true one, not a file name's spelling of it
    damage: str | None = None  # why not even the header could be read
    parent: str | None = None  # the operator of the module call that this one ran within
    source: str | None = None  # the line of the user's code, as "file.py:12"
    call: Call | None = None  # for an entry of msprobe's


class ModelFiles(NamedTuple):
    """Where the model that made a reference lies."""

    path: str
    weights: str | None = None  # Caffe's
    checksums: Mapping[str, str] = {}  # of each file that it needs, by path, as they were then


@dataclass(frozen=True)
class Run:
    path: str
    ops: Sequence[OpRecord]  # oldest first, one per operator
    is_device: bool  # dump containers of compiled operators, not a framework's arrays
    graph: Graph | None = None  # the dataflow, where the recording holds it
    inputs_from_device: bool = False  # captured from the inputs in a device's dump
    is_quantised: bool = False  # .quant files
    notes: tuple[str, ...] = ()  # what a reader of any comparison with this run must be told
    model: ModelFiles | None = None
    framework: str = ""  # that made the tensors, where the files say: "pytorch", "onnx", ...

    def find(self, name: str) -> OpRecord | None:
        """The record of the operator whose true name is `name`."""
        return self._exact.get(name) or self._spelled.get(mangle(name))

    def counterpart(self, record: OpRecord) -> OpRecord | None:
        """This run's record of another run's operator, whose name may be only a file's."""
        found = self.find(record.name)
        if found or record.exact_name:
            return found
        alike = self._exact_by_spelling.get(mangle(record.name), [])
        return alike[0] if len(alike) == 1 else None

    @cached_property
    def _exact_by_spelling(self) -> dict[str, list[OpRecord]]:
        found: dict[str, list[OpRecord]] = {}
        for name, op in self._exact.items():
            found.setdefault(mangle(name), []).append(op)
        return found

    @cached_property
    def _exact(self) -> dict[str, OpRecord]:
        return {op.name: op for op in self.ops if op.exact_name}

    @cached_property
    def _spelled(self) -> dict[str, OpRecord]:
        return {mangle(op.name): op for op in self.ops if not op.exact_name}
