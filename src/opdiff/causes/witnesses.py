"""The second witness that a marginal accusation needs: a cause, or harm to the results."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

import numpy as np

from opdiff.core import thresholds
from opdiff.core.run import Run
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.ruling import Evidence
from opdiff.diagnosis.steps import Step
from opdiff.replay.own_error import OwnError

# Restoring a few elements mends any error that lies in a few elements, so that shows nothing.
_NO_CAUSE = ("unknown", "spikes")
_SEARCHED = 8  # operators of one type; the later ones share what those showed


class Witnesses:
    def __init__(self, flow: Flow, reference: Run) -> None:
        self._flow, self._reference = flow, reference
        self._searched: Counter[str] = Counter()  # by type
        self._explained: dict[str, OwnError] = {}  # the first of each type that had a cause

    def confirm(self, step: Step, evidence: Evidence) -> bool:
        return self._does_harm(step, evidence) or self._has_cause(step, evidence)

    def _does_harm(self, step: Step, evidence: Evidence) -> bool:
        """Whether its own error is a real share of that of a spoiled result after it."""
        spoiled = self._spoiled_after.get(step.op.name)
        if spoiled is None or not evidence.own:
            return False
        return evidence.own.error >= thresholds.HARM_SHARE * min(spoiled, 1)

    def _has_cause(self, step: Step, evidence: Evidence) -> bool:
        from opdiff.causes.naming import name_cause  # a healthy run never loads the causes

        kind, own = step.op.type, evidence.own
        assert own
        if (first := self._explained.get(kind)) and lean_alike(own, first):
            return True
        if self._searched[kind] >= _SEARCHED:
            return first is not None
        self._searched[kind] += 1
        found = name_cause(self._flow, step, evidence, self._reference, True)
        if found.cause in _NO_CAUSE or found.is_fitted:
            return False
        self._explained.setdefault(kind, own)
        return True

    @cached_property
    def _spoiled_after(self) -> dict[str, float]:
        """For each operator before a diverging result, the least error of such a result."""
        flow = self._flow
        least = {x.op: x.levels.error for x in flow.last_readings if x.divergence}
        for op in reversed(flow.graph.order) if least else ():
            if after := [least[x] for x in (op.name, *flow.followers(op.name)) if x in least]:
                least[op.name] = min(after)
        return least


def lean_alike(own: OwnError, first: OwnError) -> bool:
    """Whether it is off by a rounding or two, and to the same side as the first."""
    is_slight = own.error <= thresholds.SLIGHT_STEPS * own.step
    return is_slight and bool(np.dot(own.weight.leaning, first.weight.leaning) > 0)
