"""Each measured row against the tolerance that its place in the run gives it."""

from __future__ import annotations

from collections.abc import Mapping

from opdiff.core.optypes import Trait, traits
from opdiff.core.stats import Stats
from opdiff.diagnosis.tolerance.code_noise import CodeNoise
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.diagnosis.tolerance.masks import Masks
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.diagnosis.tolerance.settings import Tolerance
from opdiff.pairing.plan import Plan, Row
from opdiff.pairing.summarised import figures

Judged = tuple[Stats, Levels, str | None, Tolerance, bool]  # as in a `Reading`


class RowJudge:
    """Judges each row against its tolerance. Ask it about the rows in the plan's order."""

    def __init__(
        self, plan: Plan, tolerances: Mapping[str, Tolerance], noise: CodeNoise, masks: Masks
    ) -> None:
        self._plan, self._tolerances, self._noise, self._masks = plan, tolerances, noise, masks
        # By precision, then by the statistics' identity: copies share theirs.
        self._known: dict[str, dict[int, Judged]] = {name: {} for name in tolerances}

    def judged(self, row: Row, stats: Stats) -> Judged:
        known = self._known[row.precision]
        if id(stats) not in known:
            known[id(stats)] = self._anew(row, stats)
        return known[id(stats)]

    def _anew(self, row: Row, stats: Stats) -> Judged:
        assert row.actual and row.reference
        tolerance = self._noise.tolerance(row, stats, self._tolerances[row.precision])
        if stats.unmasked and self._masks.are_harmless(row.port.op if row.port else row.op):
            stats = stats.unmasked
        sides = (row.actual.tensor.dtype.kind, row.reference.tensor.dtype.kind)
        exact = "float" not in sides and "complex" not in sides and row.port not in self._plan.coded
        levels = Levels.of(stats, tolerance.faint(stats.reference.rms))
        reason = judge(stats, tolerance, exact or self._holds_indices(row))
        reason = figures(row) if reason and stats.summarised else reason
        return stats, levels, reason, tolerance, sides[0] == "float"

    def _holds_indices(self, row: Row) -> bool:
        """Whether the row holds indices, even if they are stored as floats."""
        op = self._plan.graph.ops.get(row.port.op) if row.port else None
        if not (op and row.port and traits(op.type) & Trait.RANKS):
            return False
        return row.port.slot == max(len(op.outputs) - 1, 0) and len(op.original_names) <= 1
