"""The back end: a compiled operator's function, its inputs, and what is known of its meaning."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.graph import Op
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits, traits_of_any
from opdiff.replay import reading
from opdiff.replay.checks import (
    require,
)
from opdiff.replay.protocol import Contract, Declined, Site
from opdiff.replay.rounding import EXACT, Rounding
from opdiff.replay.runners.compiled import axes, choices, elementwise, moving, products, windows
from opdiff.replay.runners.compiled.call import Call, Function, Guess, Inputs
from opdiff.replay.sources.compiled import fusions, implied
from opdiff.replay.sources.compiled.guesses import guesses

if TYPE_CHECKING:
    from opdiff.core.result import Basis

REPLAYS = {
    name: function
    for family in (elementwise, moving, axes, windows, products, choices)
    for name, function in family.REPLAYS.items()
}
TYPES = frozenset({*REPLAYS, *choices.CONTRACTS})
# The compiler makes these from many nodes, and their own type says all that they do.
_SPELLED_OUT = (*axes.LAYER_NORMS, "LayerNormV4", "RmsNorm", "Gelu", "GeluV2")
_PLAIN_ENDINGS = {"relu", "relu6", "sigmoid", "add", "addv2", "biasadd", "batchnormalization"}
_MANY_RESULTS = ("Split", "SplitD", "SplitV", "SplitVD", *choices.CONTRACTS)
_SAMPLE, _PART = 1 << 12, 1 << 20  # elements
_PRODUCT_SAMPLE = 1 << 10  # each of these elements is a long sum
_MOST_GUESSES = 128


class Compiled:
    def replays(self, site: Site) -> Iterator[CompiledReplay]:
        op = site.op
        if op.type not in TYPES or (site.slot and op.type not in _MANY_RESULTS):
            raise Declined(Message("declined.type"))
        is_float = [x.actual.tensor.dtype.kind == "float" for x in site.inputs if x]
        if op.type in products.REPLAYS and is_float.count(True) < 2:
            if not all(is_float):
                raise Declined(Message("declined.scale"))
            has_data = any(x and not x.is_constant for x in site.inputs)
            raise Declined(Message("declined.weights") if has_data else Message("declined.input"))
        first = site.inputs[0] if site.inputs else None
        if first and 0 in first.actual.shape and not traits(op.type) & Trait.MOVES:
            raise Declined(Message("declined.undefined"))  # such as a mean of nothing
        if op.type != "Abs" and any(
            x and x.actual.tensor.dtype.kind == "complex" for x in site.inputs
        ):
            raise Declined(Message("declined.complex"))
        constant = [bool(each and each.is_constant) for each in site.inputs]
        actual = Inputs([each and each.actual for each in site.inputs], constant)
        # The device's constants serve the reference too: it seldom has them, in that shape.
        sound = [x and (x.reference or (x.actual if x.is_constant else None)) for x in site.inputs]
        has_all = all(x or not actual.has(slot) for slot, x in enumerate(sound))
        call = Call(op, site.slot, site.result.actual.shape, actual, {})
        # Against the reference, weights count as rounded. A lone number may be an exponent.
        exact = [
            x and each is not None and each.tensor.size == 1
            for x, each in zip(constant, sound, strict=True)
        ]
        replay = CompiledReplay(call, Inputs(sound, exact) if has_all else None)
        if op.type in implied.TYPES and any(site.inputs) and not all(site.inputs):
            yield _with_implied_constants(replay, site)
            return
        meanings = _meanings(call)
        if (likeliest := next(meanings, None)) is None:
            raise Declined(Message("declined.shapes"))
        is_guess = not _meaning_is_known(op) or bool(likeliest.keys() - {"fusion"})
        yield replay._replace(call=call._replace(turned=likeliest), is_guess=is_guess)
        with suppress(Declined):
            for guess in meanings:  # these matter only if the reference rejects the first
                yield replay._replace(call=call._replace(turned=guess), is_guess=True)


class CompiledReplay(NamedTuple):
    call: Call
    reference_inputs: Inputs | None
    is_guess: bool = False

    @property
    def basis(self) -> Basis:
        return "operator"

    @property
    def traits(self) -> Trait:
        op, fusion = self.call.op, self.call.turned.get("fusion")
        kind = traits(op.type) | (traits_of_any(op.original_types) & ~Trait.MOVES)
        return (
            (kind | traits_of_any(x.type for x in fusion.steps)) & ~Trait.MOVES if fusion else kind
        )

    def sample(self, centre: Sequence[int]) -> Box:
        is_large_product = (
            self.call.op.type in products.REPLAYS and math.prod(self.call.shape) > _SAMPLE
        )
        return boxes.sample(
            self.call.shape, centre, _PRODUCT_SAMPLE if is_large_product else _SAMPLE
        )

    def parts(self) -> Iterator[Box]:
        return boxes.slabs(self.call.shape, _PART)

    def run(self, box: Box, rounding: Rounding = EXACT) -> Array:
        require(self.call.op.type in REPLAYS and 0 not in self.call.shape)
        is_shared = rounding is EXACT and self.call.op.type in products.REPLAYS
        return self.run_as(_product if is_shared else REPLAYS[self.call.op.type], box, rounding)

    def run_as(self, own: Function, box: Box, rounding: Rounding) -> Array:
        """With `own` as the operator's function, before what is fused behind it."""
        call, fusion = self.call._replace(rounding=rounding), self.call.turned.get("fusion")
        result = np.asarray(fusion.run(own, call, box) if fusion else own(call, box))
        require(result.shape == boxes.extents(box))
        return result

    def contract(self, rounding: Rounding = EXACT) -> Contract | None:
        if make := choices.CONTRACTS.get(self.call.op.type):
            return make(self.call._replace(rounding=rounding))
        return None

    def on_reference(self) -> CompiledReplay | None:
        inputs = self.reference_inputs
        return None if inputs is None else self._replace(call=self.call._replace(inputs=inputs))


def _with_implied_constants(replay: CompiledReplay, site: Site) -> CompiledReplay:
    sound, result = replay.on_reference(), site.result.reference
    if site.has_span or not (sound and result):
        raise Declined(Message("declined.input"))  # what is missing may be no constant
    if site.op.is_multiop or not (_is_one_node(site.op) or site.op.type in _SPELLED_OUT):
        raise Declined(Message("declined.weights"))  # fitted ones would take up what is fused
    with suppress(Declined):
        for guess in guesses(sound.call):
            call = sound.call._replace(turned=guess)
            if found := implied.constants(call, REPLAYS[call.op.type], result):
                ours, theirs = (
                    implied.with_constants(x.call.inputs, found) for x in (replay, sound)
                )
                return CompiledReplay(call._replace(inputs=ours), theirs, is_guess=True)
    raise Declined(Message("declined.weights"))


def _product(call: Call, box: Box) -> Array:
    """Guesses at what is fused behind a product share its result."""
    how = repr([each for each in call.turned.items() if each[0] != "fusion"])
    compute = partial(REPLAYS[call.op.type], call, box)
    return reading.once([call.op, *call.inputs.views], box, compute, how)


def _meanings(call: Call) -> Iterator[Guess]:
    """Each guess at the attributes with each reading of a fusion, both the likeliest first."""
    if _is_one_node(call.op) or call.op.type in (*_SPELLED_OUT, *choices.CONTRACTS):
        yield from guesses(call)
        return
    readings = fusions.readings(call)
    pairs = _by_ranks(guesses(call), itertools.chain([next(readings, {})], readings))
    yield from itertools.islice(pairs, _MOST_GUESSES)


def _by_ranks(*series: Iterator[Guess]) -> Iterator[Guess]:
    """One of each of two series, by the product of their ranks. Most are never needed."""
    ours: list[Guess] = []
    theirs: list[Guess] = []
    for product in itertools.count(1):
        for seen, rest in zip((ours, theirs), series, strict=True):
            seen.extend(itertools.islice(rest, 1))
        if product > len(ours) * len(theirs):
            return
        for rank, first in enumerate(ours, 1):
            if product % rank == 0 and product // rank <= len(theirs):
                yield {**first, **theirs[product // rank - 1]}


def _is_one_node(op: Op) -> bool:
    """Constants that were folded into it do not count. A node's own pieces may be fused."""
    if op.type in products.REPLAYS and not (op.attrs or op.original_types):
        return False  # a dump names only the last node of a fusion
    is_one = len(set(op.original_names)) <= 1 or len(op.original_types) == 1
    return is_one and "pass_name_ub" not in op.attrs


def _meaning_is_known(op: Op) -> bool:
    if op.is_multiop and op.type not in ("Cast", "TransData"):
        return False
    if _is_one_node(op) or op.type in _SPELLED_OUT:
        return True
    endings = [x.lower() for x in op.original_types if not traits(x) & (Trait.MATRIX | Trait.MOVES)]
    return op.type in products.REPLAYS and bool(endings) and _PLAIN_ENDINGS.issuperset(endings)
