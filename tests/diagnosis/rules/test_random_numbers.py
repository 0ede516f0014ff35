"""The rule `random_numbers`: where it must answer, and where it must not."""

import numpy as np
import pytest

from tests.diagnosis.runs import HandMade, blamed, half, normal
from tests.diagnosis.small_runs import DRAWN, VALUES, Device, gain, setting


def test_dropout_that_is_active_in_inference_is_a_fault(tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], half(VALUES))
    result = run.add("op", "Dropout", ["x"], (DRAWN[0], VALUES)).compare()
    assert [culprit.op for culprit in result.culprits] == ["op"]


@pytest.mark.parametrize("kind", ["Dropout", "PixelShuffle"])
@pytest.mark.parametrize(
    ("fault", "cause"), [(gain(1.08), "scale"), (setting(slice(-200, None), 0), "tail")]
)
def test_a_name_does_not_make_a_fault_random(tmp_path, kind, fault, cause):
    run = Device(tmp_path, x=normal(64, 64)).compute("out", kind, ["x"], np.copy, fault)
    assert blamed(run.compare()) == [("out", cause)]


def test_dropout_that_drops_other_elements_is_random(tmp_path):
    x = normal(64, 64)
    ours, theirs = (x * (normal(64, 64, seed=seed) > -1.28) / 0.9 for seed in (1, 2))
    run = Device(tmp_path, x=x).add("out", "Dropout", ["x"], (half(ours)[0], theirs))
    assert [finding.cause for finding in run.compare().excused] == ["random"]
