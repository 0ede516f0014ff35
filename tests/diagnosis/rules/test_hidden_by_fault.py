"""The rule `hidden_by_fault`: where it must answer, and where it must not."""

import numpy as np

from tests.diagnosis.runs import blamed, normal
from tests.diagnosis.small_runs import Device, gain


def test_overflow_that_an_earlier_fault_causes_is_no_second_culprit(tmp_path):
    run = Device(tmp_path, x=normal(30, 30)).compute("bad", "Custom", ["x"], np.copy, gain(255))
    assert blamed(run.compute("out", "Square", ["bad"], np.square).compare()) == [("bad", "scale")]
