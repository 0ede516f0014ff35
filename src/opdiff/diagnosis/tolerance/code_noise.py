"""The tolerance of a tensor in a quantised run, from its step and from the kind of reference."""

from __future__ import annotations

import bisect
import math

from opdiff.core import thresholds
from opdiff.core.codes import coding_of
from opdiff.core.optypes import Trait, traits
from opdiff.core.stats import Stats
from opdiff.diagnosis.tolerance.settings import Settings, Tolerance
from opdiff.pairing.plan import Plan, Row


class CodeNoise:
    """Fits int8's tolerance to each tensor. Ask it about the rows in the plan's order."""

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._is_tight = plan.against_codes and settings.tolerance is None
        self._ops = plan.graph.ops
        self._errors: list[float] = []  # of the earlier outputs, sorted

    def tolerance(self, row: Row, stats: Stats, usual: Tolerance) -> Tolerance:
        if usual.precision != "int8":
            return usual
        op = self._ops.get(row.port.op) if row.port else None
        # Between the layers, an operator that rescales channels can multiply the noise freely.
        if self._is_tight and (coding_of(row.actual) or (op and traits(op.type) & Trait.MATRIX)):
            # Both sides have the same losses. They differ where float16 tips a code, and that
            # noise soon settles at a level that each network has for itself.
            level = self._errors[len(self._errors) // 2] if self._errors else 0.0
            error = max(thresholds.CODE_NOISE * level, thresholds.FLOAT16_TOLERANCE)
            error, step = min(error, usual.error), usual.step / thresholds.PART
            usual = usual._replace(error=error, step=step)
            if row.direction == "output" and stats.differing and stats.relative_error:
                bisect.insort(self._errors, stats.relative_error)
        coding = coding_of(row.actual) or coding_of(row.reference)  # also after a lone dequantiser
        if coding and stats.reference.rms:
            # Two roundings differ by this much. The bound on growth allows OWN_ROUNDINGS steps.
            noise = coding.scale.step / math.sqrt(6) / stats.reference.rms
            step = min(noise, 1) * thresholds.FLOORS / thresholds.OWN_ROUNDINGS
            usual = usual._replace(step=max(usual.step, step), code_step=coding.scale.step)
        return usual
