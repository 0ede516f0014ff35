"""The back end for a port's recording and no model.

By a late layer, bfloat16 has gathered more error than many faults make, so the growth of error
cannot show them. A port's own code is therefore replayed too: its cuts, gates and attention.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from opdiff.core.calls import on_any_rank, on_rank, rank_of
from opdiff.core.dtypes import Array
from opdiff.core.graph import Graph, Op, Port
from opdiff.formats import calls
from opdiff.pairing.ports.mosaics import Mosaic
from opdiff.pairing.ports.recast import Recast
from opdiff.replay.program import Program
from opdiff.replay.protocol import Site
from opdiff.replay.runners.pytorch.formulas import Formula, Key, LayerCall, Reader, by_rows, summed
from opdiff.replay.runners.pytorch.layers import ACTIVATIONS, Activation, Linear
from opdiff.replay.sources.recorded.choosing import Chooser
from opdiff.replay.sources.recorded.plain import Plain
from opdiff.replay.sources.recorded.port_attention import PortAttention

_AS_IT_IS = Activation("", np.asarray)
_MOST_CUTS = 3  # a gate, its activation, and what it lets through


class _ColumnCut(NamedTuple):
    """Some columns of a tensor of ours."""

    key: Key
    shape: tuple[int, int]  # its rows and their width
    columns: Array

    def block(self, read: Reader, rows: Array, columns: Array) -> Array:
        part = read(self.key, [slice(rows[0], rows[-1] + 1)], self.shape)
        return part[np.ix_(rows - rows[0], self.columns[columns])]


class PortPlain(Plain):
    def __init__(self, ported: Recast, graph: Graph) -> None:
        super().__init__(ported.actual, ported.reference, graph)
        self._ported, self._answers = ported, ported.answers(graph)
        self._alone = Plain(ported.actual, ported.actual, graph)
        self._unreduced = {x.path for stream in ported.found.unreduced for x in stream.parts}
        self._chooser = Chooser()
        self._firsts: dict[object, str] = {}  # by family
        for op in graph.order:
            self._firsts.setdefault((calls.family_of(op.name), op.type), op.name)

    def replays(self, site: Site) -> Iterator[Program]:
        key = Key(site.op.name, site.slot)
        if self._formula(key):
            yield from super().replays(site)
            return
        for program in self._attention.programs(key):
            yield program._replace(basis="span") if site.has_span else program
        if Port(site.op.name, site.slot) not in self._answers and not site.slot:
            yield from self._as_in_first_layer(site)

    @cached_property
    def _attention(self) -> PortAttention:
        return PortAttention(self._ported, self.graph)

    def _as_in_first_layer(self, site: Site) -> Iterator[Program]:
        """For a module with no counterpart. What follows the first layer's shows it to be right."""
        name = site.op.name
        first = self._firsts[calls.family_of(name), site.op.type]
        old, new = map(calls.module_of, (first, name))
        if on_any_rank(old) != on_any_rank(new) and (call := self._alone._layer(first)):
            own = call._replace(x=call.x._replace(op=name), weights=self._alone._weights(name))
            shape, actual = site.result.actual.shape, self._actual
            yield own.formula().program(Key(name), shape, actual, actual)._replace(is_guess=False)

    def _weights(self, call: str) -> dict[str, Key]:
        """A port may call one `gamma` or `kernel`, while its counterpart has the usual name."""
        found = {}
        for role, key in super()._weights(call).items():
            answer = self._answers.get(Port(key.op, key.slot))
            theirs = answer.mosaic.patches[0].spot.op.rpartition(".")[2] if answer else role
            found[theirs if theirs in ("weight", "bias") else role] = key
        return found

    def _find_formula(self, result: Key) -> Formula | None:
        given = (Key(*x).tensor(self._actual) for x in self.graph.ops[result.op].inputs)
        if self._unreduced and any(x and x.path in self._unreduced for x in given):
            return None  # a replay would add them up, and blame their reader
        found, answer = super()._find_formula(result), self._answers.get(Port(*result[:2]))
        if found or not (answer and calls.is_forward(result.op)):
            return found
        cuts = list(self._cuts(self.graph.ops[result.op], answer.mosaic))
        guesses = [*self._products(result), *_elementwise(cuts[-_MOST_CUTS:], answer.mosaic)]

        def misfit(x: Formula) -> float:
            return self._misfit(self._reference, result, x) / self._limit(result, x.traits)

        return self._chooser.chosen(calls.family_of(result.op, result.slot), guesses, misfit)

    def _products(self, result: Key) -> Iterator[Formula]:
        """A linear layer on ranks may leave its bias until after their sum, or add up inside."""
        ranks = {rank_of(x.op) for x in self.graph.ops[result.op].inputs}
        parts, bare = {}, {}
        for name in (on_rank(on_any_rank(result.op), rank) for rank in sorted(ranks)):
            weights = self._weights(name) if name in self.graph.ops else {}
            if "weight" in weights and name not in self.parents:
                call = LayerCall(Linear(), Key(name, 0, "inputs"), weights, Key(""))
                parts[name] = call.formula()
                bare[name] = call._replace(weights={"weight": weights["weight"]}).formula()
        if result.op in parts and not result.slot:
            yield bare[result.op]
            for biases in (0, 1, len(parts)):
                yield summed([*parts.values()][:biases] + [*bare.values()][biases:])

    def _cuts(self, op: Op, result: Mosaic) -> Iterator[_ColumnCut]:
        """The parts of its inputs that are as large as its result."""
        rows = sum(len(x.rows) for x in result.patches if not x.at_column)
        for port in dict.fromkeys(op.inputs):
            answer = self._answers.get(port)
            if not (answer and calls.is_forward(port.op) and rank_of(port.op) == rank_of(op.name)):
                continue
            width, patches = answer.mosaic.width, answer.mosaic.patches
            if answer.ours.size != rows * width or answer.ours.dtype.kind != "float":
                continue
            # A fused tensor has the reference's for parts. If that fused it too, it has halves.
            sources: dict[object, list[Array]] = {}
            for x in (x for x in patches if x.at_rows[0] == patches[0].at_rows[0]):
                sources.setdefault(x.spot, []).append(x.at_column + np.arange(len(x.columns)))
            parts = [np.concatenate(x) for x in sources.values()]
            if len(parts) == 1 and width == 2 * result.width:
                parts = np.split(parts[0], 2)
            yield from (
                _ColumnCut(Key(*port), (rows, width), x) for x in parts if len(x) == result.width
            )


def _elementwise(cuts: Sequence[_ColumnCut], result: Mosaic) -> Iterator[Formula]:
    """Each cut as it is or through an activation, and either of those times another cut."""
    orders = [*itertools.permutations(cuts, 1), *itertools.permutations(cuts, 2)]
    for function, chosen in itertools.product((_AS_IT_IS, *ACTIVATIONS), orders):
        compute = by_rows(result.shape, result.width, partial(_gated, function, chosen))
        keys = list(dict.fromkeys(x.key for x in chosen))
        yield Formula(compute, keys, function.traits(False), function.type)


def _gated(
    function: Activation, cuts: Sequence[_ColumnCut], read: Reader, rows: Array, columns: Array
) -> Array:
    gate, *rest = (x.block(read, rows, columns) for x in cuts)
    return np.asarray(np.prod([function.function(gate), *rest], 0))
