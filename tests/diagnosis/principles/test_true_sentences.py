"""Every sentence about a run's results, and every remedy, is true of that run."""

import numpy as np
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, demo_emulator, half, normal
from tests.summaries.test_files import as_statistics
from tests.support import extra

X = normal(32, 48)


def advice(result):
    return " ".join(culprit.remedy.advice for culprit in result.culprits)


@pytest.mark.parametrize(("dtype", "shift"), [("f4", 3e5), ("f2", 200)])
def test_float32_is_advised_only_where_it_is_not_in_use(tmp_path, dtype, shift):
    exact = X.astype("f8")
    large = (X + shift).astype(dtype)
    run = HandMade(tmp_path).add("x", "Data", [], (X.astype(dtype), X))
    run.add("shift", "Const", [], (np.full(1, shift, dtype), np.full(1, shift, "f4")))
    run.add("up", "Add", ["x", "shift"], (large, exact + shift))
    run.add("down", "Sub", ["up", "shift"], (large - np.full(1, shift, dtype), exact))
    (culprit,) = run.compare().culprits
    is_wide = dtype == "f4"
    assert culprit.cause == "cancellation"
    assert ("ill-conditioned" in culprit.remedy.advice) == is_wide
    assert ("Keep it" in culprit.remedy.advice) == bool(culprit.remedy.content) == (not is_wide)


def test_a_float_model_is_not_told_to_calibrate(tmp_path):
    net = Builder()
    device = NpyDevice(tmp_path, net, [net.add("Neg", "op", "x")], X)
    result = device.save("op", (-X).clip(-1.5, 1.5)).compare()
    assert blamed(result) == [("op", "clipping")]
    assert "Calibrate" not in advice(result) and "not quantised" in advice(result)


def test_error_is_said_to_add_up_only_if_every_operator_was_replayed(tmp_path):
    run, noise = HandMade(tmp_path).add("op0", "Data", [], half(X)), normal(32, 48, seed=1)
    for n in range(1, 9):
        run.add(
            f"op{n}", "Custom", [f"op{n - 1}"], (np.float16(X + 0.002 * 1.5 ** (n - 1) * noise), X)
        )
    result = run.compare()
    assert (result.verdict, blamed(result)) == ("diverge", [])
    assert "errors add up" not in result.summary
    assert "not replayed (8 in all)" in result.summary and "--model" in result.summary


def test_a_third_of_the_classes_is_not_called_rounding(tmp_path):
    scores = normal(200, 10)
    right = scores.argmax(1)
    chosen = np.where(np.arange(200) < 62, (right + 1) % 10, right)
    noisy = np.float16(scores + normal(200, 10, seed=1, scale=0.027))
    run = HandMade(tmp_path).add("scores", "Custom", [], (noisy, scores))
    result = run.add("classes", "ArgMaxWithK", ["scores"], (chosen, right)).compare()
    said = " ".join([result.summary, *(x.evidence for x in (*result.culprits, *result.excused))])
    assert result.verdict == "diverge" and "rounding explains" not in said


def test_half_of_a_layer_is_not_called_rounding(tmp_path):
    torch = extra("torch")

    def recorded(width, name):
        torch.manual_seed(1)
        first, last = torch.nn.Linear(24, 40), torch.nn.Linear(40, 24)
        first.weight.data, first.bias.data = first.weight.data[:width], first.bias.data[:width]
        last.weight.data = last.weight.data[:, :width].clone()
        model = torch.nn.Sequential(first, torch.nn.Tanh(), last)
        with opdiff.record(model, tmp_path / name), torch.no_grad():
            model(torch.from_numpy(normal(16, 24)))
        return tmp_path / name

    result = opdiff.compare(recorded(30, "npu"), recorded(40, "cpu"))
    assert result.verdict != "agree" and "cancellation" not in dict(blamed(result)).values()
    assert "float32" not in advice(result) and "add up" not in result.summary
    assert "--model" not in result.summary


@pytest.mark.parametrize("has_values", [True, False])
def test_statistics_are_offered_no_flag_that_needs_values(tmp_path, has_values):
    emulator = demo_emulator()
    emulator.write_run(tmp_path / "good")
    emulator.write_run(tmp_path / "bad", [Fault("normalisation")])
    good, bad = (
        tmp_path / x / "npu"
        if has_values
        else as_statistics(tmp_path / x / "npu", tmp_path / x / "s")
        for x in ("good", "bad")
    )
    assert ("--model" in opdiff.compare(good, good).summary) == has_values
    result = opdiff.compare(bad, good)
    assert result.culprits and (has_values or "--inputs-from" not in advice(result))


def test_statistics_are_not_asked_for_a_reproducer(tmp_path):
    emulator = demo_emulator()
    emulator.write_run(tmp_path / "good")
    emulator.write_run(tmp_path / "bad", [Fault("nan", "conv2")])
    good, bad = (as_statistics(tmp_path / x / "npu", tmp_path / x / "s") for x in ("good", "bad"))
    said = advice(opdiff.compare(bad, good, tmp_path / "good" / "graph.json"))
    assert "Dump the tensors" in said and "opdiff extract" not in said
