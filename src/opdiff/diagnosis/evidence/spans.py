"""In a port: which calls with no counterpart may hold the fault that shows after them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from opdiff.core import thresholds
from opdiff.core.calls import rank_of
from opdiff.core.graph import Port
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.steps import Step
from opdiff.formats.calls import family_of, is_forward, number_of
from opdiff.replay.own_error import OwnError


class Spans:
    def __init__(
        self,
        flow: Flow,
        steps: Sequence[Step],
        replayed: Mapping[Port, OwnError],
        has_grown: Callable[[Step], bool],
    ) -> None:
        """`has_grown` says whether a step with no replay has too much error."""
        self._flow, self._replayed, self._has_grown = flow, replayed, has_grown
        self._ends = [x for x in steps if x.span and x.reading]

    def narrowed(self, step: Step) -> Step:
        """The step, whose span has only what no replay clears."""
        span = self._on_its_rank(step) if step.port in self._replayed else step.span
        kept = (x for name in span if name not in self._cleared for x in self._suspects(name))
        return step._replace(span=tuple(dict.fromkeys(kept)))

    def bears_out(self, step: Step) -> bool:
        """Whether a wrong replay of a call with no counterpart shows a fault.

        It does if the next compared tensor is wrong. It does too if the replay is the reference's
        own computation, and the other layers follow that.
        """
        is_theirs = self._replayed[step.port].replay.basis == "span"
        has_peers = is_theirs and self._right[_family(step.port)] >= thresholds.WITNESSES
        return has_peers or step.op.name in self._before_faults

    @cached_property
    def _right(self) -> Counter[object]:
        return Counter(_family(x) for x in self._replayed if is_forward(x.op) and self._is_right(x))

    @cached_property
    def _before_faults(self) -> set[str]:
        owns = ((x, self._replayed.get(x.port)) for x in self._ends)
        wrong = (x for x, own in owns if (own.weight.is_wrong if own else self._has_grown(x)))
        return {name for step in wrong for name in step.span}

    @cached_property
    def _cleared(self) -> set[str]:
        """A right replay from compared tensors clears all that lies between."""
        right = (x for x in self._ends if self._is_right(x.port))
        through = (x for x in right if self._replayed[x.port].replay.basis == "span")
        return {name for step in through for name in self._on_its_rank(step)}

    def _suspects(self, name: str) -> list[str]:
        """The call or, if its own replay is right, those of its weights that nothing checked."""
        flow, ports = self._flow, self._flow.ports.get(name)
        if not (ports and all(map(self._is_right, ports))):
            return [name]
        if self._replayed[ports[0]].replay.basis == "span":
            return []
        weights = (x for x in flow.graph.ops[name].inputs if x.op in flow.plan.constants)
        return [x.op for x in weights if not flow.reading(x)]

    def _is_right(self, port: Port) -> bool:
        return port in self._replayed and not self._replayed[port].weight.is_wrong

    def _on_its_rank(self, step: Step) -> list[str]:
        """A replay reads no other rank's values."""
        return [name for name in step.span if rank_of(name) == rank_of(step.op.name)]


def _family(port: Port) -> object:
    return family_of(*port), number_of(port.op)
