"""The back end for two recordings and no model.

It tries standard layers, sums and products on the reference's tensors. What gives the reference's
result there is then computed from the device's tensors.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TypeVar

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.graph import Graph, Op
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.run import Run
from opdiff.formats import calls
from opdiff.replay.checks import require
from opdiff.replay.program import Program
from opdiff.replay.protocol import Declined, Site
from opdiff.replay.runners.pytorch import formulas
from opdiff.replay.runners.pytorch.formulas import Formula, Key, LayerCall, Reader
from opdiff.replay.runners.pytorch.layers import INPUT
from opdiff.replay.sources.recorded.candidates import candidates
from opdiff.replay.sources.recorded.tree import Tree

T = TypeVar("T")
_WEIGHT_TYPES = ("Variable", calls.GATHERED, calls.UPDATE)
_LATER_VALUE = re.compile(r"\.(gathered|step)\.\d+$")
_TRIAL = 1 << 10  # elements on which a sum or a product is tried
_MOST_TERMS = 9  # every subset of them is tried


class Plain(Tree):
    def __init__(self, actual: Run, reference: Run, graph: Graph) -> None:
        super().__init__(actual, graph)
        self._actual, self._reference = actual, reference
        self._settings = reference.graph.ops if reference.graph else {}
        self._layer, self._formula = cache(self._find_layer), cache(self._find_formula)

    def traits_of(self, op: Op, slot: int) -> Trait:
        if formula := self._formula(Key(op.name, slot)):
            return formula.traits
        if not calls.place_of(op.name) and op.type != calls.GRADIENT:
            return Trait.NONE
        if self.draws(op):
            return Trait.MATRIX | Trait.DROPS
        # Whole numbers that come from floats are a choice, such as a router's.
        record = self._actual.find(op.name)
        made = (Key(op.name, x) for x in (record.outputs if record else ()))
        chooses = "int" in self._kinds(made) and "float" in self._kinds(_keys(op))
        return Trait.MATRIX | (Trait.RANKS if chooses else Trait.NONE)

    def replays(self, site: Site) -> Iterator[Program]:
        if not (formula := self._formula(result := Key(site.op.name, site.slot))):
            raise Declined(Message("declined.no_guess_fits"))
        yield formula.program(result, site.result.actual.shape, self._actual, self._reference)

    def _kinds(self, keys: Iterable[Key]) -> set[str]:
        return {x.dtype.kind for key in keys if (x := key.tensor(self._actual))}

    def _find_formula(self, result: Key) -> Formula | None:
        op, tensor = self.graph.ops[result.op], result.tensor(self._actual)
        if not (tensor and tensor.size and op.inputs and tensor.dtype.kind == "float"):
            return None
        place = calls.place_of(op.name)
        is_first = place and place.side in ("forward", "backward") and not result.slot
        if place and is_first and (call := self._layer(place.call)):
            return call.formula(INPUT if place.side == "backward" else None)
        if op.type == calls.GRADIENT:
            return self._weight_gradient(op)
        if op.type == calls.TOTAL_GRADIENT:
            tried = [formulas.combined(_keys(op), tensor.shape, np.add)]
        elif op.type == calls.UPDATE and len(op.inputs) > 1 and op.name in self._settings:
            weight, gradient, *rest = _keys(op)
            state = {key.op.rsplit(".", 1)[-1]: key for key in rest}
            tried = [*formulas.updates(weight, gradient, state, self._settings[op.name].attrs)]
        else:
            tried = self._combinations(op, result, tensor.shape)
        return self._best(result, [(each, each) for each in tried])

    def _find_layer(self, name: str) -> LayerCall | None:
        record, op = self._actual.find(name), self.graph.ops.get(name)
        if not (op and record and len(record.outputs) in (1, 2)) or name in self.parents:
            return None
        # A norm that adds the residual first returns that sum too.
        x, y = Key(name, 1) if len(record.outputs) == 2 else Key(name, 0, "inputs"), Key(name)
        weights = self._weights(name)
        known = {
            role: found for role, key in weights.items() if (found := key.tensor(self._actual))
        }
        source, result = x.tensor(self._actual), y.tensor(self._actual)
        if not (source and result and result.size and name in self._settings):
            return None
        gradient = Key(calls.backward_of(name), 0, "inputs")
        layers = candidates(source, result, known, self._settings[name].attrs)
        tried = (LayerCall(layer, x, weights, gradient) for layer in layers)
        return self._best(y, [(call, call.formula()) for call in tried])

    def _weights(self, call: str) -> dict[str, Key]:
        """Those that it reads, by their role."""
        record, module, found = self._actual.find(call), calls.module_of(call), {}
        for port in self.graph.ops[call].inputs[len(record.inputs) if record else 0 :]:
            if port.op in self.graph.ops and self.graph.ops[port.op].type in _WEIGHT_TYPES:
                owner, _, role = _LATER_VALUE.sub("", port.op).rpartition(".")
                if owner == module or role not in found:  # another's weight may be tied to it
                    found[role] = Key(*port)
        return found

    def _weight_gradient(self, op: Op) -> Formula | None:
        parts: list[Formula] = []
        for name in self.readers(op):
            backward = self.graph.ops.get(calls.backward_of(name))
            if backward and backward.inputs[0] in op.inputs and (call := self._layer(name)):
                roles = (role for role, key in call.weights.items() if key.op == op.inputs[0].op)
                parts += map(call.formula, roles)
        return formulas.summed(parts) if parts else None

    def _combinations(self, op: Op, result: Key, shape: Shape) -> list[Formula]:
        """The sums and products of its sources that give the reference's result."""
        box, read = boxes.sample(shape, (0,) * len(shape), _TRIAL), Reader.of(self._reference)
        terms = {}
        for key in dict.fromkeys(_keys(op)):
            if (tensor := key.tensor(self._reference)) and tensor.size == math.prod(shape):
                terms[key] = read(key, box, shape).astype(np.float64).ravel()
        theirs = result.tensor(self._reference)
        if not (terms and theirs and theirs.shape == shape):
            return []
        keys, expected = list(terms)[-_MOST_TERMS:], read(result, box).ravel()
        most = self._limit(result, Trait.NONE) * np.linalg.norm(expected.astype(np.float64))
        pairs = itertools.combinations(terms, 2)
        products = [
            x for x in pairs if np.linalg.norm(terms[x[0]] * terms[x[1]] - expected) <= most
        ]
        sums = _sums_near({key: terms[key] for key in keys}, expected, most)
        # Two sources may be alike, in the reference only. The device is given the benefit.
        fitting = [formulas.combined(chosen, shape, np.add) for chosen in sums]
        fitting += [formulas.combined(chosen, shape, np.multiply) for chosen in products]
        if len(fitting) < 2:
            return fitting
        return [min(fitting, key=lambda each: self._misfit(self._actual, result, each))]

    def _best(self, result: Key, tried: Sequence[tuple[T, Formula]]) -> T | None:
        """The candidate that is nearest to the reference, if only rounding parts them."""
        misfits = [self._misfit(self._reference, result, formula) for _, formula in tried]
        if min(misfits, default=math.inf) == math.inf:
            return None
        best, formula = tried[misfits.index(min(misfits))]
        return best if min(misfits) <= self._limit(result, formula.traits) else None

    def _limit(self, result: Key, kind: Trait) -> float:
        tensor = result.tensor(self._reference)
        assert tensor
        least = FLOAT16.roundoff if kind & Trait.MATRIX else thresholds.FLOAT32_STEP
        return thresholds.FLOORS * max(tensor.dtype.roundoff, least) / 2

    def _misfit(self, side: Run, result: Key, formula: Formula) -> float:
        try:
            shape = Reader.of(side).view(result).shape
            require(0 not in shape)
            replay = formula.program(result, shape, side, side)
            box = replay.sample((0,) * len(shape))
            return formulas.distance(replay.run(box), Reader.of(side)(result, box))
        except Declined:
            return math.inf


def _keys(op: Op) -> list[Key]:
    return [Key(*port) for port in op.inputs]


def _sums_near(terms: Mapping[Key, Array], expected: Array, most: float) -> list[list[Key]]:
    """The sets of terms whose sum is at most `most` from `expected`, the smallest first."""
    keys = [key for key, values in terms.items() if np.isfinite(values).all()]
    if not keys:
        return []
    choices = _subsets(len(keys))
    errors = choices @ np.stack([terms[key] for key in keys]) - expected
    is_near = np.einsum("ij,ij->i", errors, errors) <= most**2
    return [list(itertools.compress(keys, chosen)) for chosen in choices[is_near]]


@cache
def _subsets(count: int) -> Array:
    """A row of ones and zeros for each subset that is not empty."""
    places = range(count)
    chosen = (x for size in places for x in itertools.combinations(places, size + 1))
    return np.array([[place in subset for place in places] for subset in chosen], np.float64)
