"""Compiled operators of a quantised model, restated as the float operators that they stand for.

Their constants come from the dump or the `.om`. A fused operator states neither its result's scale
nor whether its bias allows for the input's offset, so the reference must confirm each reading.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from opdiff.core import boxes, layouts, thresholds
from opdiff.core.codes import Coding, code_range, coding_of, unpacked_steps
from opdiff.core.dtypes import INT32, Array
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.core.tensor import Elementwise, Tensor
from opdiff.core.view import View
from opdiff.replay.checks import (
    require,
)
from opdiff.replay.program import Program
from opdiff.replay.protocol import Backend, Declined, Dumped, Site
from opdiff.replay.runners.compiled.attributes import checked
from opdiff.replay.runners.compiled.products import CONVOLUTIONS, TRANSPOSED
from opdiff.replay.sources.quantised import OnCodes, rescaled

_READINGS, _TRIED = 12, 3
_CONVERTERS = ("AscendQuant", "AscendAntiQuant", "QuantizeLinear", "DequantizeLinear")


class IntegerKernels(NamedTuple):
    floats: Backend  # of compiled operators
    against_codes: bool

    def replays(self, site: Site) -> Iterator[Program]:
        op, result = site.op, coding_of(site.result.actual)
        given = [each.actual for each in site.inputs if each and not each.is_constant]
        codings = [each for each in map(coding_of, given) if each]
        if any(x.tensor.dtype.kind == "int" for x in (site.result.actual, *given[:1])):
            raise Declined(Message("declined.scale"))
        is_fitted = any(each and each.provenance == "fitted" for each in (result, *codings))
        if is_fitted and op.type in _CONVERTERS:
            raise Declined(Message("declined.scale"))  # a replay would only test the fitted one
        is_product = bool(traits(op.type) & Trait.MATRIX)
        is_alone = len(set(op.original_names)) <= 1 and op.type not in _CONVERTERS
        if result and codings and is_alone and not is_product:
            yield from OnCodes(self.floats).replays(site)  # such as pooling, which keeps the scale
            return
        # A product's own constants bring its input's codes to values.
        scaled = [result] if is_product or op.type == "AscendDequant" else [result, *codings]
        lacks_scale = any(x and x.provenance == "none" and x.dtype is not INT32 for x in scaled)
        loses = "weights" * (not self.against_codes)
        nearest = []
        with suppress(OpdiffError):
            sites = _restated(site._replace(slot=0), is_product and bool(codings))
            in_turn = chain.from_iterable(zip_longest(*map(self.floats.replays, sites)))
            for inner in islice(filter(None, in_turn), _READINGS):
                with suppress(Declined):
                    line = _line(inner, site.result) if lacks_scale else (1.0, 0.0)
                    guess = inner._replace(is_guess=True)
                    replay = rescaled(guess, result, reference_loses=loses, line=line)
                    nearest.append((_distance(replay, site.result.actual), replay))
        if not nearest:
            raise Declined(Message("declined.scale"))
        # A floor as wide as a step can confirm a wrong reading, which must not then accuse.
        yield from (each for _, each in sorted(nearest, key=itemgetter(0))[:_TRIED])


def _restated(site: Site, is_product: bool) -> Iterator[Site]:
    require(site.inputs)
    op, (x, *rest) = site.op._replace(original_types=()), site.inputs
    if is_product:
        yield from _products(site._replace(op=op))
    elif op.type in _CONVERTERS:
        yield site._replace(op=op._replace(type="Mul"), inputs=[x, _constant(np.ones(1))])
    elif op.type != "AscendDequant":
        yield site._replace(op=op)
    elif x and rest and rest[0] and not op.attrs.get("relu_flag"):
        steps = unpacked_steps(rest[0].actual.read(), bool(op.attrs.get("sqrt_mode")))
        shape, letters = x.actual.shape, x.actual.recipe.letters
        later = len(shape) - 1 - letters.index("C") if "C" in letters else 0
        inputs = [x, _constant(steps.reshape(-1, *[1] * later))]
        yield site._replace(op=op._replace(type="Mul"), inputs=inputs)


def _products(site: Site) -> Iterator[Site]:
    """The inputs are codes, weights, perhaps an int32 bias, the steps, and perhaps an addend."""
    known = [each for each in site.inputs if each]
    if len(known) < max(len(site.inputs), 2) or not (coding := coding_of(known[0].actual)):
        return
    op, (x, filters, *rest) = site.op, known
    weights, letters = filters.actual.read(), filters.actual.recipe.letters
    if weights.dtype.kind == "f" or not filters.is_constant:
        return
    is_convolution = op.type in CONVOLUTIONS or op.type in TRANSPOSED
    require(weights.size and site.result.actual.shape)
    if is_convolution:
        require(weights.ndim == 4 and "N" in (letters or "NCHW"))
        axis = (letters or "NCHW").index("N")
    else:
        require(weights.ndim > 1)
        turned = op.attrs.get("transpose_x2", op.attrs.get("adj_x2"))
        axis = 0 if turned or weights.shape[-1] != site.result.actual.shape[-1] else 1
    bias: Array = np.zeros(1)
    if rest and rest[0].actual.tensor.dtype is INT32:
        bias = rest.pop(0).actual.read().ravel()
    steps: Array = np.ones(1, np.float32)
    if rest and rest[0].is_constant:
        steps = unpacked_steps(rest.pop(0).actual.read(), bool(op.attrs.get("dequant_sqrt_mode")))
    require({steps.size, bias.size} <= {1, weights.shape[axis]})
    by_channel = [-1 if each == axis else 1 for each in range(weights.ndim)]
    scaled = _constant(np.multiply(weights, steps.reshape(by_channel), order="C"), letters)
    offset = _offset(site, coding, is_padded=is_convolution and max(weights.shape[-2:]) > 1)
    centred = [each and _centred(each, coding, offset) for each in (x.actual, x.reference)]
    assert centred[0]
    sums = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1).sum(1, np.int64)
    for allowed in dict.fromkeys((offset, 0)):  # ATC takes the offset's share out of the bias
        shifts = _constant((bias + allowed * sums) * steps)
        yield site._replace(inputs=[Dumped(centred[0], centred[1], None), scaled, shifts, *rest])


def _offset(site: Site, coding: Coding, is_padded: bool) -> float:
    """The code that pads the input. The commonest is only sure to be it after a ReLU."""
    if offset := site.op.attrs.get("offset_x"):
        return float(checked("offset_x", offset))
    zero = coding.scale.zero
    if is_padded and coding.provenance == "none" and zero != code_range(coding.dtype)[0]:
        raise Declined(Message("declined.scale"))
    return zero


def _centred(values: View, coding: Coding, offset: float) -> View:
    step, zero, _ = coding.scale
    return values._replace(tensor=_Centred(values.tensor, step, zero - offset).tensor)


@dataclass(frozen=True)
class _Centred(Elementwise):
    stored: Tensor
    step: float
    shift: float

    def converted(self, held: Array) -> Array:
        return np.asarray(held / self.step + self.shift, np.float32)


def _constant(values: Array, letters: str = "") -> Dumped:
    tensor = Tensor.of(values.astype(np.float32, copy=False))
    return Dumped(View(tensor, layouts.plain(values.shape, letters)), None, None, is_constant=True)


def _distance(replay: Program, actual: View) -> float:
    require(0 not in actual.shape)
    box = replay.sample([0] * len(actual.shape))  # a corner shows the padding
    return float(
        np.nan_to_num(np.linalg.norm(replay.run(box) - boxes.read(actual, box)), nan=np.inf)
    )


def _line(replay: Program, result: Dumped) -> tuple[float, float]:
    """The gain and offset that take it to the reference's result, from the reference's inputs."""
    sound, view = replay.on_reference(), result.reference
    if not (sound and view and view.shape == result.actual.shape and 0 not in view.shape):
        raise Declined(Message("declined.scale"))
    box = boxes.sample(view.shape, [extent // 2 for extent in view.shape], 1 << 12)
    ours, theirs = sound.run(box).ravel(), boxes.read(view, box).ravel()
    inside = np.isfinite(ours) & (theirs > theirs.min()) & (theirs < theirs.max())
    if np.count_nonzero(inside) < thresholds.TELLING or not ours[inside].std():
        raise Declined(Message("declined.scale"))
    gain, offset = np.polyfit(ours[inside].astype(np.float64), theirs[inside], 1).tolist()
    return gain, offset
