"""What becomes of a model's weights in a step: their gradients, and the optimiser's update."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from opdiff.core.graph import Port
from opdiff.formats import calls
from opdiff.formats.recording import Entry, Recording
from opdiff.frameworks.torch_calls import Backward, BackwardOp, Gradient
from opdiff.frameworks.torch_gradients import Gradients
from opdiff.frameworks.torch_origins import OriginWatcher
from opdiff.frameworks.torch_settings import ranks
from opdiff.frameworks.torch_values import unwatched


class _BackwardPass(NamedTuple):
    """What one backward pass gave one weight."""

    name: str
    port: Port  # the weight's value at that time
    since: int  # the tick of the pass before
    gradient: Gradient


@dataclass(eq=False)
class _WatchedWeight:
    name: str
    tensor: Any
    entry: Entry
    port: Port  # its latest value
    whole: Port | None = None  # the same, gathered from all ranks
    passes: list[_BackwardPass] = field(default_factory=list)
    counted: int = 0  # passes that a total has taken in
    totals: list[Port] = field(default_factory=list)
    state: list[Port] = field(default_factory=list)
    updates: int = 0


class Weights:
    def __init__(
        self,
        recording: Recording,
        save: Callable[[str, int, Any], Entry],
        ticks: Iterator[int],
        origins: OriginWatcher,
        gradients: Gradients,
    ) -> None:
        self._recording, self._save, self._ticks = recording, save, ticks
        self._origins, self._gradients = origins, gradients
        self._by_name: dict[str, _WatchedWeight] = {}
        self._by_id: dict[int, _WatchedWeight] = {}
        self._later: list[BackwardOp] = []
        self.entries: dict[Port, Entry] = {}

    def add(self, name: str, tensor: Any) -> None:
        entry, port = self._save(name, 0, tensor), Port(name, 0)
        self._by_name[name] = self._by_id[id(tensor)] = _WatchedWeight(name, tensor, entry, port)
        self._recording.add(name, "Variable", {0: entry})
        self._mark(tensor, port, entry)
        self._watch(self._by_name[name], tensor)

    def add_gathered(self, module_name: str, module: Any) -> None:
        """Sharded training puts whole weights in place of the shards, just before a call."""
        for key, tensor in module._parameters.items():
            weight = self._by_name.get(f"{module_name}.{key}")
            if weight and tensor is not None and tensor is not weight.tensor and not weight.whole:
                weight.whole = port = Port(f"{weight.name}.gathered.{weight.updates}", 0)
                entry = self._save(*port, tensor)
                self._recording.add(port.op, calls.GATHERED, {0: entry}, [weight.port])
                if not self._origins.of(tensor).sources:
                    self._watch(weight, tensor)
                self._mark(tensor, port, entry)

    def before_step(self, optimiser: Any, *_: object) -> None:
        with unwatched():
            for weight, _group in self._stepped(optimiser):
                self._add_total(weight)

    def after_step(self, optimiser: Any, *_: object) -> None:
        with unwatched():
            for weight, group in self._stepped(optimiser):
                state = optimiser.state.get(weight.tensor, {})
                settings = {**group, **state, "optimizer": type(optimiser).__name__}
                self._add_update(weight, state, settings)

    def finish(self) -> None:
        """A step may end before its optimiser runs, or change the weights without one."""
        for weight in self._by_name.values():
            if weight.counted < len(weight.passes):
                self._add_total(weight)
                name = calls.update_name(weight.name, weight.updates)
                if self._save(name, 0, weight.tensor) != weight.entry:
                    self._add_update(weight, {}, {})

    def operators(self, backward: Backward) -> Iterator[BackwardOp]:
        for weight in self._by_name.values():
            for name, port, since, gradient in weight.passes:
                yield backward.summed(port, name, calls.GRADIENT, gradient, since)
        yield from self._later

    def _watch(self, weight: _WatchedWeight, tensor: Any) -> None:
        if tensor.requires_grad:
            self._gradients.watch_weight(tensor, partial(self._arrive, weight))

    def _mark(self, tensor: Any, port: Port, entry: Entry) -> None:
        self.entries[port] = entry
        self._origins.mark(tensor, port)

    def _arrive(self, weight: _WatchedWeight, tensor: Any) -> None:
        name = calls.gradient_name(weight.name, len(weight.passes))
        since = weight.passes[-1].gradient.tick if weight.passes else -1
        gradient = Gradient(next(self._ticks), self._save(name, 0, tensor))
        weight.passes.append(_BackwardPass(name, weight.whole or weight.port, since, gradient))

    def _stepped(self, optimiser: Any) -> Iterator[tuple[_WatchedWeight, Mapping[str, Any]]]:
        for group in optimiser.param_groups:
            for tensor in group["params"]:
                if id(tensor) in self._by_id and tensor.grad is not None:
                    yield self._by_id[id(tensor)], group

    def _add_total(self, weight: _WatchedWeight) -> None:
        if weight.tensor.grad is None:
            return
        passes = [Port(each.name, 0) for each in weight.passes[weight.counted :]]
        name = calls.total_name(weight.name, len(weight.totals))
        attrs = {"ranks": ranks()}
        total = self._add(name, calls.TOTAL_GRADIENT, weight.tensor.grad, passes, attrs)
        weight.totals.append(total)
        weight.counted = len(weight.passes)

    def _add_update(
        self, weight: _WatchedWeight, state: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> None:
        name, total = calls.update_name(weight.name, weight.updates), weight.totals[-1:]
        before = [*total, weight.port, *weight.state]
        weight.state = [
            self._add(f"{name}.{key}", calls.OPTIMISER_STATE, value, before, {})
            for key, value in sorted(state.items())
            if isinstance(value, torch.Tensor) and value.ndim
        ]
        producers = [weight.port, *total, *weight.state]
        weight.port = self._add(name, calls.UPDATE, weight.tensor, producers, plain(settings))
        weight.entry, weight.whole = self._later[-1].outputs[0], None
        weight.updates += 1
        self._mark(weight.tensor, weight.port, weight.entry)

    def _add(
        self, name: str, kind: str, tensor: Any, producers: list[Port], attrs: Mapping[str, Any]
    ) -> Port:
        outputs, facts = {0: self._save(name, 0, tensor)}, {"attrs": attrs}
        self._later.append(BackwardOp(next(self._ticks), name, kind, outputs, producers, {}, facts))
        return Port(name, 0)


def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The public settings that are numbers, words, or short lists of numbers."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, torch.Tensor) and not value.ndim:
            value = value.item()
        items = value if type(value) is tuple else [value]
        is_word = type(value) is str and value.isidentifier()
        is_number = all(type(x) in (bool, int, float) and abs(x) < 2**63 for x in items)
        if not key.startswith("_") and (is_word or is_number):
            found[key] = value
    return found
