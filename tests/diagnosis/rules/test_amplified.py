"""The rule `amplified`: where it must answer, and where it must not."""

import numpy as np
import pytest

from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, blamed, compared, emulator_of, half, normal
from tests.diagnosis.small_runs import excused


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("mode", ["all", "output"])
@pytest.mark.parametrize("is_output", [False, True])
def test_a_softmax_that_amplifies_rounding_is_sound_and_blamed_only_for_harm(
    tmp_path, mode, model, is_output
):
    net = Builder()
    last = net.add("Softmax", "soft", "x")
    if not is_output:
        last = net.add("Add", "sum", last, normal(30, 20, seed=1))
    emulator_of(net, [last], x=normal(30, 20, mean=300)).write_run(tmp_path, mode=mode)
    result = compared(tmp_path, model)
    assert {op.name: op.check for op in result.ops}["soft"] == "sound"
    if is_output:
        assert blamed(result) == [("soft", "cancellation")]
    else:
        assert (result.verdict, excused(result)) == ("agree", [("soft", "amplified")])


def test_amplified_noise_does_not_cover_a_fault_after_it(tmp_path):
    x = normal(30, 20, mean=300)
    soft = [np.exp(v - v.max(1, keepdims=True)) for v in (np.float32(np.float16(x)), x)]
    ours, theirs = (v / v.sum(1, keepdims=True) for v in soft)
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("soft", "SoftmaxV2", ["x"], (half(ours)[0], theirs), attrs={"axes": [1]})
    run.add("next", "Custom", ["soft"], (half(ours * 1.12)[0], theirs))
    assert [culprit.op for culprit in run.compare().culprits] == ["next"]


def test_a_mask_that_leaves_only_small_values_adds_no_error(tmp_path):
    x = normal(8, 64) * np.float32([0.05] + [1] * 63)
    noisy, kept = x + normal(8, 64, seed=2, scale=2e-3), np.arange(64) == 0
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("y", "Custom", ["x"], (half(noisy)[0], x))
    ours, theirs = (np.where(kept, side, np.float32(-1e4)) for side in (noisy, x))
    result = run.add("masked", "MaskedFill", ["y"], (half(ours)[0], theirs)).compare()
    assert result.ops[-1].check == "sound"


@pytest.mark.parametrize("model", [False, True])
def test_rounding_that_grows_in_many_operators_is_put_in_none(tmp_path, model):
    """Each step of the logistic map doubles the error, and adds one rounding."""
    net, value = Builder(), "x"
    for n in range(8):
        square = net.add("Mul", f"square{n}", value, value)
        value = net.add("Sub", f"next{n}", square, np.float32(2))
    x = 2 * np.cos(normal(40, 50, scale=9))
    emulator_of(net, [value], x=x, _fusion="off").write_run(tmp_path)
    result = compared(tmp_path, model)
    assert (result.verdict, result.culprits) == ("diverge", ())
    assert "rounding errors add up" in result.summary and "opdiff emulate" in result.summary
