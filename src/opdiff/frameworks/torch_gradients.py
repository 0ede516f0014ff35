"""Watching gradients without changing the computation.

PyTorch's own module hooks wrap tensors in views, which fails beside in-place operators. These
hooks sit on the autograd graph's nodes, which later in-place operators leave alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]  # a node of the autograd graph, and which of its inputs


class _ViewGeometry(NamedTuple):
    """Where a view lies in its base. Changing a view in place reroutes its gradient to the base."""

    base_shape: tuple[int, ...]
    base_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def cut(self, gradient: Any) -> Any:
        whole = gradient.new_empty_strided(self.base_shape, self.base_strides).copy_(gradient)
        return whole.as_strided(self.shape, self.strides, self.offset)


class Tap(NamedTuple):
    """Where the gradient of a tensor's present value will flow."""

    edge: Edge
    base_edge: Edge | None = None
    window: _ViewGeometry | None = None

    @staticmethod
    def of(tensor: Any) -> Tap | None:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return None
        base = tensor._base
        if base is None or base.grad_fn is None or base.dtype != tensor.dtype:
            return Tap(_edge(tensor))
        offset = tensor.storage_offset() - base.storage_offset()
        window = _ViewGeometry(base.shape, base.stride(), tensor.shape, tensor.stride(), offset)
        return Tap(_edge(tensor), _edge(base), window)


def _edge(tensor: Any) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


class Gradients:
    """A watch of an activation reports only once, in the first backward pass that reaches it."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._sums: list[_Sum] = []

    def watch_weight(self, weight: Any, report: Callable[[Any], None]) -> None:
        """Report its gradient in every backward pass."""

        def arrive(gradient: Any) -> None:
            if gradient is not None:
                report(gradient)

        self._handles.append(weight.register_hook(arrive))

    def watch_total(self, tap: Tap, report: Callable[[Any], None]) -> None:
        """Report a tensor's whole gradient."""
        total = self._sum(report, parts=1)

        def arrive(slot: int, window: _ViewGeometry | None, gradients: tuple[Any, ...]) -> None:
            if gradients[slot] is not None:
                total.add(gradients[slot], window)

        # The view's own node runs first, if it runs at all.
        for edge, window in ((tap.edge, None), (tap.base_edge, tap.window)):
            if edge:
                self._handles.append(edge[0].register_prehook(partial(arrive, edge[1], window)))

    def watch_shares(
        self,
        inputs: Mapping[int, Tap],
        outputs: list[Tap],
        first_node: int,
        report: Callable[[int, Any], None],
    ) -> None:
        """Report what one call adds to each input's gradient, apart from other consumers' shares.

        The call made the nodes from number `first_node` on that lie between the two.
        """
        ends: dict[Edge, list[tuple[int, _ViewGeometry | None]]] = {}
        for slot, tap in inputs.items():
            ends.setdefault(tap.edge, []).append((slot, None))
        through_base = [(slot, tap) for slot, tap in inputs.items() if tap.base_edge not in ends]
        for slot, tap in through_base:
            if tap.base_edge:
                ends.setdefault(tap.base_edge, []).append((slot, tap.window))
        sums = {slot: self._sum(partial(report, slot), parts=0) for slot in inputs}
        nodes = list(dict.fromkeys(tap.edge[0] for tap in outputs if tap.edge not in ends))
        seen = set(nodes)
        for node in nodes:
            if node._sequence_nr() < first_node:
                continue
            for index, edge in enumerate(node.next_functions):
                for slot, window in ends.get(edge, ()):
                    sums[slot].parts += 1
                    # It goes with the call's graph, and does nothing once its sum is reported.
                    node.register_hook(partial(_add_share, sums[slot], index, window))
                if edge not in ends and edge[0] is not None and edge[0] not in seen:
                    seen.add(edge[0])
                    nodes.append(edge[0])

    def close(self) -> None:
        """Remove the hooks, and report the sums that backward reached only in part."""
        for handle in self._handles:
            handle.remove()
        for total in self._sums:
            total.flush()

    def _sum(self, report: Callable[[Any], None], parts: int) -> _Sum:
        self._sums.append(_Sum(report, parts))
        return self._sums[-1]


class _Sum:
    __slots__ = ("_report", "_value", "parts")

    def __init__(self, report: Callable[[Any], None], parts: int) -> None:
        self._report, self.parts = report, parts
        self._value: Any = None

    def add(self, gradient: Any, window: _ViewGeometry | None) -> None:
        if self.parts <= 0:
            return
        self.parts -= 1
        if gradient is not None:
            part = window.cut(gradient.detach()) if window else gradient.detach()
            if self._value is not None:
                self._value = self._value + part
            else:  # autograd may reuse a gradient's memory before the next part arrives
                self._value = part.clone() if self.parts else part
        if not self.parts:
            self.flush()

    def flush(self) -> None:
        value, self._value, self.parts = self._value, None, 0
        if value is not None:
            self._report(value)


def _add_share(
    total: _Sum, index: int, window: _ViewGeometry | None, sent: tuple[Any, ...], received: object
) -> None:
    total.add(sent[index], window)
