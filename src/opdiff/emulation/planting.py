"""Choosing a fault, planting it, and measuring what it really did."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.messages import Message, sentences
from opdiff.emulation.compiler import Instruction
from opdiff.emulation.corruptions import FaultSite
from opdiff.emulation.device import EmulatedChip
from opdiff.emulation.faults import KINDS, FaultVariant
from opdiff.emulation.storage import Buffer, rounded
from opdiff.emulation.trace import rms


class Fault(NamedTuple):
    """What is left out is chosen by `seed`. The default strength is a plainly visible one."""

    kind: str
    op: str | None = None  # a compiled operator, or one of its original nodes
    strength: float | None = None
    variant: str | None = None
    seed: int = 0

    @staticmethod
    def parse(text: str, seed: int = 0) -> "Fault":
        """KIND or KIND:OP."""
        kind, _, op = text.partition(":")
        return Fault(kind, op or None, seed=seed)


class Planted(NamedTuple):
    kind: str
    variant: str
    strength: float
    op: str  # the compiled operator. For overwritten memory, the first to read it
    error: float  # RMS, relative to the unrounded result's. Infinite for NaN and inf
    rounding: float  # the same figure for rounding alone
    changed: float  # the share of elements that are off by more than four roundings

    @property
    def is_beyond_rounding(self) -> bool:
        return self.changed > 0 or self.error > thresholds.FLOORS * self.rounding > 0


def places(device: EmulatedChip, kind: str, is_fixed: bool) -> dict[str, list[Instruction]]:
    """For each variant of `kind` that fits this model, the operators that it fits."""
    if kind not in KINDS:
        raise OpdiffError(Message("emulation.unknown_fault", kind=kind, kinds=list(KINDS)))
    found = {
        name: [step for step in device.steps if variant.fits(step, device.trace)]
        for name, variant in KINDS[kind].items()
        if not (is_fixed and variant.rescale)
    }
    return {name: steps for name, steps in found.items() if steps}


def settle(fault: Fault, options: dict[str, list[Instruction]]) -> tuple[Fault, Instruction]:
    """`fault` with nothing left out, and its operator among `options`."""
    steps = {name: found for name, found in options.items() if fault.variant in (None, name)}
    if not steps:
        raise OpdiffError(
            Message(
                "emulation.fault_fits_nowhere",
                kind=fault.kind,
                variant=f" ({fault.variant})" if fault.variant else "",
            )
        )
    pairs = [(name, step) for name in steps for step in steps[name]]
    if fault.op is not None:
        known = list(dict.fromkeys(step.op.name for _, step in pairs))
        pairs = [(n, s) for n, s in pairs if fault.op in (s.op.name, *s.op.original_names)]
        if not pairs:
            advice = nearest(fault.op, known) or Message("emulation.fault_fits", ops=known[:3])
            misfit = Message("emulation.fault_misfit", kind=fault.kind, op=fault.op)
            raise OpdiffError(sentences(misfit, advice))
    name, step = pairs[np.random.default_rng(fault.seed).integers(len(pairs))]
    strength = fault.strength
    if strength is None:
        strength = _between(KINDS[fault.kind][name].strengths, 0.75)
    return Fault(fault.kind, step.op.name, strength, name, fault.seed), step


def draw(options: dict[str, dict[str, list[Instruction]]], seed: int) -> Fault:
    """Kinds are equally likely, then variants, then operators. Strengths are log-uniform."""
    rng = np.random.default_rng(seed)

    def pick(names: Iterable[str]) -> str:
        choices = list(names)
        if not choices:
            raise OpdiffError(Message("emulation.no_fault_fits"))
        return choices[rng.integers(len(choices))]

    kind = pick(kind for kind in options if options[kind])
    variant = pick(options[kind])
    op = pick(step.op.name for step in options[kind][variant])
    return Fault(kind, op, _between(KINDS[kind][variant].strengths, rng.random()), variant, seed)


def variant_of(fault: Fault) -> FaultVariant:
    return KINDS[fault.kind][str(fault.variant)]


class Planter:
    """A settled fault, as the device calls it. `planted` is known once it has."""

    planted: Planted

    def __init__(self, fault: Fault) -> None:
        self.fault, self.op, self.at_input = fault, str(fault.op), variant_of(fault).at_input

    def __call__(
        self, device: EmulatedChip, step: Instruction, inputs: list[Buffer], sound: Buffer
    ) -> Array:
        kind, _, strength, variant, seed = self.fault
        assert strength is not None and variant
        site = FaultSite(device, step, inputs, sound, strength, np.random.default_rng([seed, 1]))
        with np.errstate(all="ignore"):
            faulty = np.array(variant_of(self.fault).corrupt(site), site.x.dtype, order="C")
            stored = rounded(faulty, sound.dtype, device.overflow).astype(site.x.dtype)
            sizes = _sizes(stored, site.x, sound.dtype.roundoff)
        self.planted = Planted(kind, variant, strength, self.op, *sizes)
        return faulty


def _between(ends: tuple[float, float], place: float) -> float:
    return float(ends[0] * (ends[1] / ends[0]) ** place)


def _sizes(stored: Array, exact: Array, roundoff: float) -> tuple[float, float, float]:
    size = rms(exact) or 1.0
    fraction, exponent = np.frexp(exact)
    nearest_held = np.ldexp(np.round(fraction / roundoff) * roundoff, exponent)
    error = rms(stored - exact) / size
    # Elements far below the tensor's size are lost in any later sum, so they get some slack.
    is_close = np.abs(stored - exact) <= 4 * roundoff * np.maximum(np.abs(exact), size / 16)
    changed = 1 - int(np.count_nonzero(is_close)) / exact.size
    return error if math.isfinite(error) else math.inf, rms(nearest_held - exact) / size, changed
