"""The rule `ranked_in_gap`: where it must answer, and where it must not."""

import numpy as np
import pytest

from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import NpyDevice, normal
from tests.diagnosis.small_runs import in_half


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gain", [1, 0.8])
def test_a_close_ranking_in_a_gap_neither_accuses_nor_acquits(tmp_path, seed, gain):
    net, x = Builder(), normal(4, 32, seed=seed)
    weights, table = normal(32, 2000, seed=9), normal(2000, 4, seed=8)
    net.add("TopK", "top", net.add("MatMul", "scores", "x", weights), np.int64([100]))
    net.nodes[-1].output.append("indices")
    device = NpyDevice(tmp_path, net, [net.add("Gather", "rows", table, "indices")], x)
    rows = table[np.argsort(-in_half(x, weights), kind="stable")[:, :100]] * [1, 1, 1, gain]
    verdict = device.save("rows", np.float16(rows)).compare().verdict
    assert verdict != ("diverge" if gain == 1 else "agree")
