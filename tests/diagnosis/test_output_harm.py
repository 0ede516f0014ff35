"""Results that are spoiled, or are not, whatever the rulings on the operators."""

import numpy as np
import pytest

from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, blamed, compared, emulator_of, half, normal
from tests.diagnosis.small_runs import SQUARE, VALUES, without_a_graph


def test_an_output_computed_from_a_variable_must_have_the_right_shape(tmp_path):
    run = (
        HandMade(tmp_path)
        .add("x", "Data", [], half(VALUES))
        .add("y", "Abs", ["x"], half(abs(VALUES)))
    )
    run.add("w", "Variable", [], half(VALUES)).add(
        "op", "Neg", ["w"], (half(VALUES[:, :50])[0], -VALUES)
    )
    assert run.compare().verdict != "agree"


@pytest.mark.parametrize("model", [False, True])
def test_cancellation_that_spoils_the_output_is_a_divergence(tmp_path, model):
    net = Builder()
    centred = net.add("Sub", "centre", "x", net.add("ReduceMean", "mean", "x", axes=[1]))
    outputs = [net.add("Tanh", "out", centred)]
    emulator_of(net, outputs, x=normal(30, 64, mean=3000)).write_run(tmp_path)
    result = compared(tmp_path, model)
    assert blamed(result) == [("centre", "cancellation")]
    assert {"centre", "mean"} <= set(result.culprits[0].remedy.content.split())


def test_error_that_creeps_past_the_tolerance_is_a_divergence(tmp_path):
    x = normal(40, 50)
    run = HandMade(tmp_path).add("n0", "Data", [], half(x))
    for depth in range(1, 9):
        noisy = x + normal(40, 50, seed=depth) * 2**depth / 4000
        run.add(f"n{depth}", "Custom", [f"n{depth - 1}"], (half(noisy)[0], x))
    result = run.compare()
    assert (result.verdict, result.culprits) == ("diverge", ())


@pytest.mark.parametrize(("reader", "verdict"), [("MatMul", "agree"), ("Softmax", "diverge")])
def test_a_faint_column_counts_only_where_no_product_mixes_it_later(tmp_path, reader, verdict):
    values, actual = SQUARE.copy(), SQUARE.copy()
    values[:, 3] *= 0.01
    actual[:, 3] = values[:, 3] + normal(64, seed=1, scale=0.002)
    run = HandMade(tmp_path).add("end", "Custom", [], (actual.astype(np.float16), values))
    run.add("reader", reader, ["end"], (SQUARE.astype(np.float16), None), dumped=False)
    run.add("Node_Output", "NetOutput", ["reader"], dumped=False)
    assert run.compare().verdict == verdict


@pytest.mark.parametrize(("is_output", "verdict"), [(False, "inconclusive"), (True, "diverge")])
def test_without_a_graph_the_model_shows_that_the_dump_ends_before_a_product(
    tmp_path, is_output, verdict
):
    values, net = SQUARE.copy(), Builder()
    values[:, 3] *= 0.01
    actual = values.copy()
    actual[:, 3] += normal(64, seed=1, scale=0.002)
    last = net.add("MatMul", "reader", net.add("Neg", "end", "x"), SQUARE)
    outputs = [last, *([net.add("Identity", "embedding", "end.out")] if is_output else [])]
    dumped = {"end": ("Custom", actual)}
    assert without_a_graph(tmp_path, net, outputs, -values, dumped) == (verdict, verdict)


@pytest.mark.parametrize(("kept", "verdict"), [(1, "agree"), (0, "diverge")])
def test_each_field_of_an_output_is_judged_about_its_own_mean(tmp_path, kept, verdict):
    means, change = np.float32([1013, 288, 60]), normal(256, 3, scale=1.5)
    sides = np.float16(means + kept * change), means + change
    assert HandMade(tmp_path).add("y", "Custom", [], sides).compare().verdict == verdict


def test_the_rows_of_a_wide_output_are_no_fields_although_few_are_read_at_once(tmp_path):
    logits = 15 + normal(12, 30_000, scale=1.8)
    actual = logits + 1.3 * np.eye(
        12, 1
    )  # one token's logits all move, which changes no probability
    sides = np.float32(actual), logits
    result = HandMade(tmp_path).add("y", "Custom", [], sides).compare(precision="bfloat16")
    assert result.verdict == "agree"


def test_samples_that_are_nearly_alike_do_not_spoil_an_output(tmp_path):
    logits = np.float32([2.1, -0.2]) + normal(64, 2, scale=0.01)
    sides = np.float16(logits + normal(64, 2, seed=1, scale=0.004)), logits
    assert HandMade(tmp_path).add("y", "Custom", [], sides).compare().verdict == "agree"
