"""Where hugely negative values are an attention mask, whose size does not matter."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from opdiff.core.calls import BETWEEN_CALLS
from opdiff.core.dtypes import Array
from opdiff.core.graph import Graph
from opdiff.core.optypes import Trait, traits, traits_of_any
from opdiff.metrics.measure import MASK_LEVEL
from opdiff.pairing.plan import Plan


class Masks:
    def __init__(self, plan: Plan) -> None:
        self.graph, self._edges_guessed = plan.graph, plan.edges_guessed
        self._in_model = plan.in_model

    def are_harmless(self, name: str) -> bool:
        """Whether huge negative values here go only into the likes of Softmax, which tell."""
        if self._in_model and self._in_model.nodes.get(name) in self._masking:
            return True
        if self._edges_guessed or name not in self.graph.ops:
            return self._position.get(name, 0) <= self._last_softmax
        if self.graph.ops[name].type == BETWEEN_CALLS:  # a module's Softmax cannot be seen
            return True
        return name in self._masking

    @cached_property
    def _masking(self) -> set[str]:
        return _masking(self._in_model.graph if self._in_model else self.graph)

    @cached_property
    def _last_softmax(self) -> int:
        order = enumerate(self.graph.order)
        return max((n for n, op in order if traits(op.type) & Trait.IGNORES_MASK), default=-1)

    def zeroed(self, name: str, actual: Array, expected: Array) -> tuple[Array, Array]:
        """Both arrays with zeros where they hold a harmless mask."""
        is_low = expected.dtype.kind == "f" and np.any(expected <= MASK_LEVEL)
        if not (is_low and self.are_harmless(name)):
            return actual, expected
        masked = (actual <= MASK_LEVEL) & (expected <= MASK_LEVEL)
        return np.where(masked, 0, actual), np.where(masked, 0, expected)

    @cached_property
    def _position(self) -> dict[str, int]:
        return {op.name: place for place, op in enumerate(self.graph.order)}


def _masking(graph: Graph) -> set[str]:
    found: set[str] = set()
    takers: set[str] = set()  # operators that do no harm with a mask
    for op in reversed(graph.order):
        readers = graph.consumers[op.name]
        kind = traits_of_any((op.type, *op.original_types))
        is_product = kind & Trait.MATRIX and len(op.original_names) <= 1  # it makes no mask
        if readers and takers.issuperset(readers) and not is_product:
            found.add(op.name)
        carries = op.name in found and kind & (Trait.MOVES | Trait.CARRIES_MASK)
        if carries or kind & (Trait.IGNORES_MASK | Trait.MEASURES):
            takers.add(op.name)
    return found
