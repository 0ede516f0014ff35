"""Either side of the limit for a quantised model's results."""

import numpy as np
import pytest

import opdiff
from tests.diagnosis.test_thresholds import NOISE, X


@pytest.mark.parametrize(("size", "verdict"), [(0.11, "agree"), (0.2, "diverge")])
def test_an_int8_result_has_a_tighter_limit_than_an_inner_tensor(tmp_path, size, verdict):
    for side, values in (("npu", X + size * NOISE), ("reference", X)):
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "y.0.1700000000000000.npy", values.astype("f4"))
    result = opdiff.compare(tmp_path / "npu", tmp_path / "reference", precision="int8")
    assert result.verdict == verdict
