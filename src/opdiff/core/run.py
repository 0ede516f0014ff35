"""The tensors that one step of one model left behind."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from opdiff.core.calls import CallRecord
from opdiff.core.graph import Graph
from opdiff.core.tensor import Tensor, Unreadable

Slots = Mapping[int, Tensor | Unreadable]


def mangle(name: str) -> str:
    """An operator's name as file names spell it."""
    return name.replace("/", "_").replace(".", "_").replace(" ", "_").replace("\\", "_")


def spellings(names: Iterable[str]) -> set[str]:
    """`mangle` of each, in one call."""
    return set(mangle("\0".join(names)).split("\0"))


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
    call: CallRecord | None = None  # for an entry of msprobe's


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
    is_later: bool = False  # it is a step of a series, and not the first

    def find(self, name: str) -> OpRecord | None:
        """The record of the operator whose true name is `name`."""
        place = self.place(name)
        return None if place is None else self.ops[place]

    def counterpart(self, record: OpRecord) -> OpRecord | None:
        """This run's record of another run's operator, whose name may be only a file's."""
        found = self.find(record.name)
        if found or record.exact_name:
            return found
        alike = self._exact_by_spelling.get(mangle(record.name), [])
        return self.ops[alike[0]] if len(alike) == 1 else None

    def place(self, name: str) -> int | None:
        """In `ops`, of the operator whose true name is `name`."""
        exact, spelled = self._places
        return exact[name] if name in exact else spelled.get(mangle(name))

    @cached_property
    def _places(self) -> tuple[dict[str, int], dict[str, int]]:
        """By true name; and by spelling, where that is all that is known."""
        exact, spelled = {}, {}
        for place, op in enumerate(self.ops):
            if op.exact_name:
                exact[op.name] = place
            else:
                spelled[mangle(op.name)] = place
        return exact, spelled

    @cached_property
    def _exact_by_spelling(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for name, place in self._places[0].items():
            found.setdefault(mangle(name), []).append(place)
        return found
