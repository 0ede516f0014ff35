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
        self._ends = [x for x in steps if x.span]

    def narrowed(self, step: Step) -> Step:
        """The step, whose span has only what no replay clears."""
        span = self._on_its_rank(step) if step.port in self._replayed else step.span
        cleared = self._cleared.get(_family(step.port), ())
        kept = (x for name in span if name not in cleared for x in self._suspects(name))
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
        return Counter(map(_family, filter(self._is_right, self._replayed)))

    @cached_property
    def _before_faults(self) -> set[str]:
        owns = ((x, self._replayed.get(x.port)) for x in self._ends if x.reading)
        wrong = (x for x, own in owns if (own.weight.is_wrong if own else self._has_grown(x)))
        return {name for step in wrong for name in step.span}

    @cached_property
    def _cleared(self) -> dict[object, set[str]]:
        """By family: what a right replay in another layer has read too, such as the positions."""
        found: dict[object, set[str]] = {}
        for step in (x for x in self._ends if self._is_right(x.port)):
            if self._replayed[step.port].replay.basis == "span":
                found.setdefault(_family(step.port), set()).update(self._on_its_rank(step))
        return found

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
    """Equal for one output of one call, in every layer."""
    return (family_of(*port), number_of(port.op)) if is_forward(port.op) else port
