"""The module calls of a PyTorch run, and the backward dataflow that mirrors them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opdiff.core.calls import BETWEEN_CALLS
from opdiff.core.graph import Port
from opdiff.formats.calls import GRADIENT, backward_of, forward_name
from opdiff.formats.recording import Entry


class Gradient(NamedTuple):
    tick: int  # when it arrived
    entry: Entry


@dataclass(eq=False)
class ModuleCall:
    module: str
    type: str
    number: int
    parent: ModuleCall | None
    source: str | None  # the line that called it
    definition: str | None  # of its `forward`, if that is the user's
    producers: list[Port] = field(default_factory=list)
    inputs: dict[int, Entry] = field(default_factory=dict)
    keywords: list[str] = field(default_factory=list)  # of the inputs
    children: list[ModuleCall] = field(default_factory=list)
    handed_back: set[int] = field(default_factory=set)  # outputs that are untouched inputs
    received: dict[int, Gradient] = field(default_factory=dict)  # by output
    sent: dict[int, Gradient] = field(default_factory=dict)  # by input

    @property
    def forward(self) -> str:
        return forward_name(self.module, self.number)

    @property
    def backward(self) -> str:
        return backward_of(self.forward)

    def facts(self, is_backward: bool = False, is_own: bool = False) -> dict[str, Any]:
        """Where its own code stands in the model, or else the code that makes its inputs."""
        parent = self.parent and (self.parent.backward if is_backward else self.parent.forward)
        return {"parent": parent, "source": (is_own and self.definition) or self.source}


class Use(NamedTuple):
    """A recorded tensor went into an input of `call`, or from within it into an output."""

    call: ModuleCall
    is_input: bool
    slot: int
    is_copy: bool


class BackwardOp(NamedTuple):
    tick: int
    name: str
    type: str
    outputs: Mapping[int, Entry]
    producers: Sequence[Port]
    inputs: Mapping[int, Entry]
    facts: Mapping[str, Any]


def is_copy(one: Entry, other: Entry) -> bool:
    """Equal tensors share a file. A cast is a copy too, so that two precisions record alike."""
    return one == other or one.get("dtype") != other.get("dtype")


class Backward:
    """A tensor's gradient comes from wherever the tensor went."""

    def __init__(self, uses: Mapping[Port, list[Use]]) -> None:
        self._uses = uses
        self._producers: dict[Port, Port] = {}  # of the gradient of each forward output

    def of_calls(self, calls: Sequence[ModuleCall]) -> Iterator[BackwardOp]:
        """The operators of `calls` and all within them, producers first."""
        for call in reversed(calls):
            for slot, gradient in sorted(call.received.items()):
                port = Port(call.forward, slot)
                sender = self._sole_sender(port, call, gradient)
                if sender is None:
                    sender = Port(f"{call.forward}.grad{slot}", 0)
                    summed = self.summed(port, sender.op, BETWEEN_CALLS, gradient)
                    yield summed._replace(facts=call.facts(is_backward=True))
                self._producers[port] = sender
            within = list(self.of_calls(call.children))
            yield from within
            if call.received:
                yield self._backward(call, max((op.tick for op in within), default=0))

    def summed(
        self, port: Port, name: str, kind: str, gradient: Gradient, since: int = -1
    ) -> BackwardOp:
        """The gradient of `port`, as an operator that depends on all that may add to it.

        Calls that had their gradients by tick `since` belong to an earlier backward pass.
        """
        producers = [port]
        for call, is_input, slot, _ in self._uses.get(port, ()):
            ticks = [each.tick for each in call.received.values()]
            if kind == GRADIENT and ticks and not since < min(ticks) < gradient.tick:
                continue
            if is_input and slot in call.sent and call.received:
                producers.append(Port(call.backward, slot))
            elif not is_input and slot in call.received:
                producers.append(self._producers.get(Port(call.forward, slot), port))
            if not is_input:
                producers += call.producers
        producers = list(dict.fromkeys(producers))
        return BackwardOp(gradient.tick, name, kind, {0: gradient.entry}, producers, {}, {})

    def _sole_sender(self, port: Port, call: ModuleCall, gradient: Gradient) -> Port | None:
        # Deeper uses are counted by the call that encloses them.
        uses = [
            use
            for use in self._uses.get(port, ())
            if (use.call.parent if use.is_input else use.call) is call.parent
            and use.slot in (use.call.sent if use.is_input else use.call.received)
        ]
        if len(uses) != 1 or not uses[0].is_copy:
            return None
        user, is_input, slot, _ = uses[0]
        if not is_copy((user.sent if is_input else user.received)[slot].entry, gradient.entry):
            return None
        if is_input:
            return Port(user.backward, slot) if user.received else None
        return self._producers[Port(user.forward, slot)]

    def _backward(self, call: ModuleCall, after: int) -> BackwardOp:
        # An output without a gradient keeps its slot, and stands for itself.
        outputs = [Port(call.forward, slot) for slot in range(max(call.received) + 1)]
        producers = [self._producers.get(port, port) for port in outputs]
        producers += [*outputs, *call.producers]
        producers += [Port(c.backward, k) for c in call.children if c.received for k in c.sent]
        ticks = (gradient.tick for gradient in (*call.received.values(), *call.sent.values()))
        return BackwardOp(
            max(after, *ticks),
            call.backward,
            f"{call.type}Backward",
            {slot: gradient.entry for slot, gradient in call.sent.items()},
            producers,
            {slot: gradient.entry for slot, gradient in call.received.items()},
            call.facts(is_backward=True, is_own=True),
        )
