"""The weakest evidence: a tensor that has no compared input, against a fixed allowance."""

from __future__ import annotations

import math

from opdiff.core import thresholds
from opdiff.core.graph import CONSTANT_TYPES
from opdiff.core.optypes import Trait
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.ruling import Evidence
from opdiff.diagnosis.steps import Step


def evidence_of(flow: Flow, step: Step) -> Evidence:
    """The tensor's error over a fixed allowance.

    An input may only be rounded, and a trained weight may drift. The rest has the tolerance.
    """
    reading = step.reading
    assert reading
    levels, allowed = reading.levels, reading.tolerance.error
    excess = levels.error / allowed if allowed else 0.0
    if step.traits & Trait.INPUT:
        allowed, excess = flow.input_allowance.error, levels.over(flow.input_allowance)
    elif step.is_module and step.op.type in CONSTANT_TYPES:
        drift = max(thresholds.OWN_ROUNDINGS * reading.tolerance.step, thresholds.FLOAT32_TOLERANCE)
        excess = levels.error / drift
    elif not reading.divergence:
        excess = min(excess, 1.0)
    return Evidence(
        "tolerance", math.inf if reading.divergence and excess <= 1 else excess, allowed
    )
