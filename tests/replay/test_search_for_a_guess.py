"""A search for an operator's meaning stops early where it has failed for the operators before."""

import numpy as np
import pytest

from tests.diagnosis.runs import HandMade, half, normal

X = normal(3, 3, 3, 3).astype(np.float16).astype(np.float32)
STOPPED, FAILED = "declined.search_stopped", "declined.no_guess_fits"
# A Transpose with no attribute has 24 meanings here. These are its second and its last.
RESULTS = {"early": X.transpose(0, 1, 3, 2), "late": X.transpose(3, 2, 1, 0), "none": -X}


@pytest.mark.parametrize(
    ("kinds", "reasons"),
    [
        ("none none none early late", [FAILED, FAILED, STOPPED, None, STOPPED]),
        ("none late none late none", [FAILED, None, FAILED, None, FAILED]),
    ],
)
def test_every_guess_is_tried_only_while_that_helps(tmp_path, kinds, reasons):
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    for number, kind in enumerate(kinds.split()):
        run.add(f"op{number}", "TransposeD", ["x"], half(RESULTS[kind]))
    ops = [op for op in run.compare(jobs=1).ops if op.type == "TransposeD"]
    assert [op.declined and op.declined.code for op in ops] == reasons
