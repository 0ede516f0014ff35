"""Gradients that hold only rounding, as that of a key's bias does."""

import pytest

from opdiff.pairing.calls import planning
from tests.summaries.dumps import compared, layers


def with_bias_gradients(*norms):
    dump = layers({}, phase="backward")
    calls, dump.data = dump.data, {}
    for n, (name, call) in enumerate(calls.items()):
        (terms,), size = call["output"], norms[n] if n < len(norms) else 1
        figures = {key: terms[key] * size for key in ("Max", "Min", "Norm")}
        bias = terms | figures | {"shape": [100]}
        dump.data[name.replace("backward", "parameters_grad")] = {"bias": [bias]}
        dump.data[name] = call | {"input": [terms]}
    return dump


@pytest.mark.parametrize("listed", [0, planning.LISTED])
@pytest.mark.parametrize(
    ("ours", "culprit"), [((0.004,), None), ((0.5,), "0.up"), ((0.004, 1, 1, 1.1), "1.down")]
)
def test_a_gradient_that_sums_to_zero_is_no_fault_and_hides_none(
    tmp_path, monkeypatch, listed, ours, culprit
):
    monkeypatch.setattr(planning, "LISTED", listed)
    result = compared(tmp_path, with_bias_gradients(*ours), with_bias_gradients(1e-7))
    assert result.verdict == ("diverge" if culprit else "agree")
    assert not culprit or f"{culprit}.Linear.parameters_grad" in result.culprits[0].op
