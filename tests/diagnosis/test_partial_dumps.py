"""A dump of only some operators has long gaps, and ends inside the network."""

import numpy as np
import pytest

from tests.diagnosis.runs import HandMade, blamed, normal

X = normal(64, 64)


def after_a_gap(folder, length, noise):
    run = HandMade(folder).add("op0", "Data", [], (X.astype(np.float16), X))
    for n in range(1, length + 1):
        run.add(f"op{n}", "MatMul", [f"op{n - 1}"], (X.astype(np.float16), None), dumped=False)
    result = normal(64, 64, seed=1)
    actual = (result + normal(64, 64, seed=2, scale=noise)).astype(np.float16)
    return run.add("last", "MatMul", [f"op{length}"], (actual, result), with_inputs=False)


@pytest.mark.parametrize(
    ("length", "noise", "culprits"), [(2, 0.025, ["last"]), (20, 0.025, []), (20, 0.05, ["last"])]
)
def test_a_long_gap_may_gather_a_whole_networks_error(tmp_path, length, noise, culprits):
    result = after_a_gap(tmp_path, length, noise).compare()
    assert [op for op, _ in blamed(result)] == culprits
    assert result.verdict == ("diverge" if culprits else "agree")


@pytest.mark.parametrize(("reader", "verdict"), [("MatMul", "agree"), ("Softmax", "diverge")])
def test_a_faint_column_counts_only_where_no_product_mixes_it_later(tmp_path, reader, verdict):
    values, actual = X.copy(), X.copy()
    values[:, 3] *= 0.01
    actual[:, 3] = values[:, 3] + normal(64, seed=1, scale=0.002)
    run = HandMade(tmp_path).add("end", "Custom", [], (actual.astype(np.float16), values))
    run.add("reader", reader, ["end"], (X.astype(np.float16), None), dumped=False)
    run.add("Node_Output", "NetOutput", ["reader"], dumped=False)
    assert run.compare().verdict == verdict
