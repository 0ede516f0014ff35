"""Whose code computed each operator of a recording."""

from __future__ import annotations

from collections.abc import Iterator

from opdiff.core.graph import Graph, Op
from opdiff.core.run import Run
from opdiff.formats import calls


class Tree:
    def __init__(self, run: Run, graph: Graph) -> None:
        self._run, self.graph = run, graph
        self.parents = {record.parent for record in run.ops}
        self._forward: dict[str | None, list[str]] = {}  # by the call whose code it is
        for name in graph.ops:
            if calls.is_forward(name):
                self._forward.setdefault(self._home(name), []).append(name)

    def differentiated(self, op: Op) -> list[str]:
        """The forward operators whose code a gradient comes from. None for any other tensor."""
        place = calls.place_of(op.name)
        if op.type == calls.GRADIENT:
            homes = {self._home(name) for name in self.readers(op)}
        elif place and place.side in ("grad", "backward"):
            homes = {self._home(op.name), place.call}  # a module may use its own output
        else:
            return []
        return [name for home in homes for name in self._forward.get(home, ())]

    def draws(self, op: Op) -> bool:
        """Whether the code behind it drew random numbers."""
        names = self.differentiated(op) or ([op.name] if calls.place_of(op.name) else [])
        homes = (self.graph.ops.get(self._home(name) or "") for name in names)
        return any(home and home.attrs.get(calls.DRAWS) for home in homes)

    def readers(self, gradient: Op) -> Iterator[str]:
        """The forward operators that read the weight whose gradient this is."""
        for name in self.graph.consumers[gradient.inputs[0].op] if gradient.inputs else ():
            if calls.is_forward(name):
                yield name

    def _home(self, name: str) -> str | None:
        """A module computes its outputs, and its caller the inputs. So too for their gradients."""
        place = calls.place_of(name)
        assert place
        if place.side in ("forward", "backward"):
            return place.call
        record = self._run.find(place.call)
        return record.parent if record else None
