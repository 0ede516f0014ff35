"""The back end: a compiled operator's function, its inputs, and what is known of its meaning."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.graph import Op
from opdiff.core.optypes import Trait, traits, traits_of_any
from opdiff.replay.compiled import arithmetic, choices, windows
from opdiff.replay.compiled.call import Call, Inputs
from opdiff.replay.compiled.guesses import guesses
from opdiff.replay.knobs import OVERFLOW, RESIZE_MODES
from opdiff.replay.protocol import Contract, Declined, Knob, Site
from opdiff.replay.rounding import EXACT, Rounding

if TYPE_CHECKING:
    from opdiff.core.result import Basis

REPLAYS = arithmetic.REPLAYS | windows.REPLAYS | choices.REPLAYS
TYPES = frozenset({*REPLAYS, *choices.CONTRACTS})
# The compiler makes these from many nodes, and their own type says all that they do.
_SPELLED_OUT = ("LayerNorm", "Gelu", "GeluV2")
_MANY_RESULTS = ("Split", "SplitD", "SplitVD", *choices.CONTRACTS)
_SAMPLE, _PART = 1 << 12, 1 << 20  # elements
_PRODUCT_SAMPLE = 1 << 10  # each of these elements is a long sum


class Compiled:
    def replays(self, site: Site) -> Iterator[CompiledReplay]:
        op = site.op
        if op.type not in TYPES or (site.slot and op.type not in _MANY_RESULTS):
            return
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
        is_stated = _meaning_is_known(op)
        with suppress(Declined), _declining():
            for guess in guesses(call):
                is_guess = bool(guess) or not is_stated
                yield replay._replace(call=call._replace(turned=guess), is_guess=is_guess)
                if not is_guess:
                    return


class CompiledReplay(NamedTuple):
    call: Call
    reference_inputs: Inputs | None
    is_guess: bool = False

    @property
    def basis(self) -> Basis:
        return "operator"

    @property
    def traits(self) -> Trait:
        op = self.call.op
        return traits(op.type) | (traits_of_any(op.original_types) & ~Trait.MOVES)

    def sample(self, centre: Sequence[int]) -> Box:
        is_large_product = (
            self.call.op.type in windows.PRODUCTS and math.prod(self.call.shape) > _SAMPLE
        )
        return boxes.sample(
            self.call.shape, centre, _PRODUCT_SAMPLE if is_large_product else _SAMPLE
        )

    def parts(self) -> Iterator[Box]:
        return boxes.slabs(self.call.shape, _PART)

    def run(
        self, box: Box, rounding: Rounding = EXACT, turned: Mapping[str, Any] | None = None
    ) -> Array:
        call = self.call._replace(turned={**self.call.turned, **(turned or {})}, rounding=rounding)
        with _declining():
            result = np.asarray(REPLAYS[call.op.type](call, box))
        if result.shape != boxes.extents(box):
            raise Declined
        return result

    def contract(self, rounding: Rounding = EXACT) -> Contract | None:
        if make := choices.CONTRACTS.get(self.call.op.type):
            with _declining():
                return make(self.call._replace(rounding=rounding))
        return None

    def on_reference(self) -> CompiledReplay | None:
        inputs = self.reference_inputs
        return None if inputs is None else self._replace(call=self.call._replace(inputs=inputs))

    def knobs(self) -> list[Knob]:
        call = self.call
        if call.op.type == "LayerNorm":
            return [OVERFLOW, Knob("epsilon", "epsilon", call.attr("epsilon"))]
        if call.op.type in ("Gelu", "GeluV2"):
            return [Knob("gelu_form", "approximate", call.attr("approximate"), ("none", "tanh"))]
        if call.op.type in windows.RESIZES:
            return [Knob("resize_mode", "coordinates", windows.resize_mode(call), RESIZE_MODES)]
        return []


@contextmanager
def _declining() -> Iterator[None]:
    """Inputs and attributes come from users' files, and need not be what the type expects."""
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError, StopIteration) as error:
        raise Declined from error


def _meaning_is_known(op: Op) -> bool:
    if op.is_multiop and op.type not in ("Cast", "TransData"):
        return False
    if len(set(op.original_names)) <= 1 or op.type in _SPELLED_OUT:
        return True
    known = bool(op.original_types) and windows.EPILOGUE_TYPES.issuperset(op.original_types)
    return known and op.type in windows.PRODUCTS
