"""The back end for two recordings of the same code, and no model.

Attention lies between modules. By a late layer, bfloat16 has gathered more error than a wrong scale
or rotation there makes, so it is replayed too.
"""

from __future__ import annotations

import numpy as np

from opdiff.core.graph import Graph
from opdiff.core.optypes import Trait
from opdiff.core.run import Run
from opdiff.pairing.ports.mosaics import Patch
from opdiff.pairing.ports.streams import Spot
from opdiff.replay.runners.pytorch.formulas import Formula, Key, by_rows
from opdiff.replay.sources.recorded.attentions import Attentions
from opdiff.replay.sources.recorded.plain import Plain


class SameCode(Plain):
    def __init__(self, actual: Run, reference: Run, graph: Graph) -> None:
        super().__init__(actual, reference, graph)
        self._attentions = Attentions(reference) if reference.graph else None

    def _find_formula(self, result: Key) -> Formula | None:
        return super()._find_formula(result) or self._attention(result)

    def _attention(self, result: Key) -> Formula | None:
        ours, theirs = result.tensor(self._actual), result.tensor(self._reference)
        if not (self._attentions and ours and theirs and theirs.shape and theirs.size):
            return None
        width, spot = theirs.shape[-1], Spot(result.op, "outputs", result.slot)
        rows = np.arange(theirs.size // width)
        whole = Patch(spot, theirs, width, rows, np.arange(width), rows, 0)
        if ours.shape != theirs.shape or not (found := self._attentions.behind(whole)):
            return None
        keys = list(dict.fromkeys(found.inputs))
        compute = by_rows(ours.shape, width, found.mixed)
        return Formula(compute, keys, Trait.MATRIX, "Attention", {"scale": found.scale})
