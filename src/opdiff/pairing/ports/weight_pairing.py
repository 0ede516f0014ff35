"""The counterparts of a port's weights, of their gradients, and of one rank's part of a product."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor
from opdiff.pairing.ports.counterparts import Answer, Counterparts
from opdiff.pairing.ports.mosaics import Mosaic, computed
from opdiff.pairing.ports.proposals import Strips
from opdiff.pairing.ports.streams import Spot, Stream, rows_of
from opdiff.pairing.ports.weights import Held, are_unlike, row_error, scaled_weights, weight_mosaic

Owner = tuple[int, str]  # a rank and a module
_SIGNS = 64  # of the first values of a matrix, by which it is known
_ONE_PASS = re.compile(r"\.grad(\.\d+)?")


class Holdings(NamedTuple):
    """One side's weights."""

    held: Mapping[Owner, Held]
    later: Mapping[Spot, Held]  # each one's gradients and updates, by the endings of their names


def modules_by_weights(ours: Holdings, theirs: Holdings) -> dict[str, list[str]]:
    """The modules that hold the same matrix. No fault before a module can spoil this proposal."""
    sides: list[dict[object, set[str]]] = [{}, {}]
    for side, holdings in zip(sides, (ours, theirs), strict=True):
        for (_, module), held in holdings.held.items():
            for x in (x for _, x in held.values() if len(x.shape) == 2 and x.size and x.has_values):
                signs = rows_of(x, x.shape[1], np.arange(1))[0, :_SIGNS] > 0  # survive rounding
                side.setdefault((x.shape, signs.tobytes()), set()).add(module)
    pairs = ((own, sides[1].get(key, ())) for key, own in sides[0].items())
    return {min(own): list(other) for own, other in pairs if len(own) == len(other) == 1}


class WeightPairing:
    def __init__(self, ours: Holdings, theirs: Holdings, found: Counterparts) -> None:
        """Add the answers for the weights to `found`, and doubts about their gradients."""
        self._ours, self._theirs, self._found = ours, theirs, found
        self._firsts: dict[tuple[Owner, str], Stream] = {}  # each module's first input and result
        seen = set[object]()
        for stream in sorted(found.streams, key=lambda x: x.place):
            is_handed_on = stream.outlet.way == "outputs" and stream.content in seen
            seen.add(stream.content)
            is_first = stream.outlet.way == "inputs" or stream.outlet.label == "0"
            if (
                stream.outlet.phase == "forward"
                and stream.is_float
                and is_first
                and not is_handed_on
            ):
                self._firsts.setdefault((stream.outlet[:2], stream.outlet.way), stream)
        self._adders: dict[object, Owner] = {}  # of a whole bias, by module and stage
        self.quantised: list[str] = []
        self.faults: dict[str, tuple[str, str]] = {}  # by weight: the cause and its evidence
        for owner, held in ours.held.items():
            self._add_weights(owner, held)
            self._add_shares(owner, held)
        found.doubts.extend(self._lacking_gradients())

    def _add_weights(self, owner: Owner, held: Held) -> None:
        answers, values = self._found.answers, dict(scaled_weights(held))
        for role, (spot, tensor) in held.items():
            x = None if spot in answers else self._answer(owner, role, values.get(role, tensor))
            if x and not self._is_in_other_form(owner, x):
                answers[spot] = x
                answers |= self._later(spot, x.mosaic)
                if role in values:
                    self._add_quantised(spot.op, x)

    def _answer(self, owner: Owner, role: str, ours: Tensor) -> Answer | None:
        made, given = (self._strips(owner, way) for way in ("outputs", "inputs"))
        held = [self._theirs.held.get(x.outlet[:2], {}) for x, _ in made]
        mosaic = weight_mosaic(role, ours, made, given, held)
        namesake = self._theirs.held.get((0, owner[1]), {}).get(role)
        if not mosaic and namesake and not owner[0]:
            mosaic = weight_mosaic(role, ours, (), (), [{role: namesake}])
        if not mosaic or (ours.dtype.kind == "float") != (mosaic.tensor().dtype.kind == "float"):
            return None
        return Answer(ours, mosaic, mosaic.tensor())

    def _is_in_other_form(self, owner: Owner, weight: Answer) -> bool:
        """A weight may be held less 1, for example. Its module's result is then right."""
        result = self._firsts.get((owner, "outputs"))
        is_right = result and not self._found.streams[result].is_accused
        return bool(is_right and are_unlike(weight.ours, weight.mosaic))

    def _strips(self, owner: Owner, way: str) -> Strips:
        stream = self._firsts.get((owner, way))
        return self._found.streams[stream].strips if stream else ()

    def _later(self, weight: Spot, mosaic: Mosaic) -> Iterator[tuple[Spot, Answer]]:
        """The gradient of one backward pass counts only if both sides made as many."""
        own = self._ours.later.get(weight, {})
        others = [self._theirs.later.get(patch.spot, {}) for patch in mosaic.patches]
        passes = {sum(map(_is_one_pass, side)) for side in (own, *others)}
        for ending, (spot, ours) in own.items():
            patches = tuple(
                patch._replace(spot=other[ending][0], source=other[ending][1])
                for patch, other in zip(mosaic.patches, others, strict=True)
                if ending in other and other[ending][1].size == patch.source.size
            )
            is_alike = ours.shape == mosaic.shape and len(patches) == len(others)
            if is_alike and (len(passes) == 1 or not _is_one_pass(ending)):
                later = mosaic._replace(patches=patches)
                yield spot, Answer(ours, later, later.tensor())

    def _lacking_gradients(self) -> Iterator[str]:
        """They are the results of a training step."""
        used = {patch.spot for x in self._found.answers.values() for patch in x.mosaic.patches}
        for later in self._theirs.later.values():
            ends = [x for ending, (x, _) in later.items() if not _is_one_pass(ending)]
            for spot in ends or [x for x, _ in later.values()]:
                if spot not in used:
                    yield Message("ports.lacking_result", name=spot.op)
        if self._ours.later and not self._theirs.later:
            yield Message("ports.no_backward")

    def _add_quantised(self, name: str, answer: Answer) -> None:
        self.quantised.append(name)
        row, error = row_error(answer.ours, answer.theirs)
        if not error <= thresholds.QUANTISED_ROW:
            self.faults[name] = "weight_scale", Message("ports.wrong_scale", row=row, error=error)

    def _add_shares(self, owner: Owner, held: Held) -> None:
        """One rank's part of a product, from the reference's columns of both its factors."""
        answers = self._found.answers
        given, made = (self._firsts.get((owner, way)) for way in ("inputs", "outputs"))
        if not (given and made and self._found.streams[made].is_share):
            return
        known = (answers[spot].theirs for spot, _ in held.values() if spot in answers)
        if not (weights := [x for x in known if x.shape == (made.width, given.width)][:1]):
            return
        for role, (spot, tensor) in held.items():
            is_bias = tensor.shape == (made.width,) and "scale" not in role and len(weights) == 1
            if is_bias and (bias := self._answer(owner, role, tensor)):
                answers[spot] = _with_share_of_bias(bias, self._count_ranks(made))
                answers |= self._later(spot, bias.mosaic)
                # Of the ranks that hold all of it, only the first may add it before the sum.
                key, is_whole = (owner[1], made.call.timestamp), answers[spot] is bias
                if not is_whole or self._adders.setdefault(key, owner) == owner:
                    weights.append(answers[spot].theirs)
        for source, spot in zip(given.spots, made.spots, strict=False):
            if (x := answers.get(source)) and (y := answers.get(spot)):
                share = partial(_share, x, y.ours, *weights)
                theirs = computed(y.theirs, y.ours.shape, share)
                answers[spot] = y._replace(theirs=theirs, is_share=False)

    def _count_ranks(self, stream: Stream) -> int:
        """How many hold a part of that sum."""
        owners = (x for x in self._ours.held if x[1] == stream.outlet.module)
        firsts = filter(None, (self._firsts.get((x, "outputs")) for x in owners))
        return sum(x.call.timestamp == stream.call.timestamp for x in firsts)


def _with_share_of_bias(bias: Answer, ranks: int) -> Answer:
    """A rank may hold all of it, an equal part or none. Their sum is compared later."""
    ours, whole = bias.ours.read(), bias.theirs.read()
    share = min((1, 1 / ranks, 0), key=lambda x: float(np.linalg.norm(ours - x * whole)))
    part = partial(np.multiply, whole, share)
    return bias if share == 1 else bias._replace(theirs=computed(bias.theirs, whole.shape, part))


def _is_one_pass(ending: str) -> bool:
    return bool(_ONE_PASS.fullmatch(ending))


def _share(x: Answer, ours: Tensor, weight: Tensor, bias: Tensor | None = None) -> Array:
    """A module that holds a bias may add it itself, or leave that until after the sum."""
    matrix = weight.read().T
    product = x.theirs.read().reshape(-1, len(matrix)) @ matrix
    if bias is None:
        return np.asarray(product)
    given, made = x.ours.read().reshape(-1, len(matrix)), ours.read().reshape(product.shape)
    added, rest = bias.read(), made.mean(0) - given.mean(0) @ matrix
    return np.asarray(product + added * (2 * rest @ added > added @ added))
