"""The rule `no_evidence`: where it must answer, and where it must not."""

import numpy as np

import opdiff
from tests.diagnosis.runs import HandMade, compared, demo_emulator, half, normal


def test_raw_pixels_before_aipp_are_left_to_the_next_operator(tmp_path):
    x = normal(1, 3, 8, 8)
    run = HandMade(tmp_path).add("x", "Data", [], (np.zeros((1, 12, 8), np.uint8), x))
    result = run.add("aipp", "Aipp", ["x"], half(x)).add("y", "Neg", ["aipp"], half(-x)).compare()
    assert result.verdict == "agree"
    assert "AIPP" in result.tensor("x:output:0").reason


def test_the_summary_claims_no_more_than_was_checked(tmp_path):
    demo_emulator().write_run(tmp_path)
    assert "The model agrees" not in compared(tmp_path, max_elements=10).summary
    sides = (tmp_path / "npu", None, tmp_path / "graph.json")
    assert "at preprocessing" in opdiff.compare(*sides, model=tmp_path / "model.onnx").summary
