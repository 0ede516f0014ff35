"""With no weights in any file, the reference's input and result give an operator's constants."""

import numpy as np
import pytest

from opdiff.core.dtypes import BFLOAT16
from opdiff.replay.rounding import nearest
from tests.diagnosis.runs import HandMade, blamed, normal

X = normal(2, 8, 6, 32, mean=0.5)
WEIGHT, BIAS = normal(32, seed=1, mean=1, scale=0.2), normal(32, seed=2, scale=0.05)
CHANNELS, PLACES = normal(8, 1, 1, seed=3, mean=2, scale=0.3), normal(*X.shape, seed=4)


def layer_norm(x, weight=WEIGHT, bias=BIAS):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) + 1e-5
    ) * weight + bias


# By type: the operator's inputs, of which "" is a constant, and its function.
OPERATORS = {
    "LayerNorm": (["x", "", ""], layer_norm),
    "RmsNorm": (["x", ""], lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * WEIGHT),
    "Scale": (["x", "", ""], lambda x: x * CHANNELS + CHANNELS[::-1]),
    "BiasAdd": (["x", ""], lambda x: x + CHANNELS),
    "Add": (["x", ""], lambda x: x + PLACES),
    "Sub": (["", "x"], lambda x: 1 - x),
    "Mul": (["x", ""], lambda x: x * CHANNELS),
    "RealDiv": (["x", ""], lambda x: x / np.float32(32**0.5)),
}


def compared(folder, kind, inputs, right, computed, attrs=None):
    """The operator's input is 1% off, which would cover a far larger error of its own."""
    run, ours = (
        HandMade(folder),
        nearest(X * (1 + normal(*X.shape, seed=5) / 100), BFLOAT16.roundoff),
    )
    run.add("x", "Custom", [], (ours, X))
    inputs = [name or f"constant{slot}" for slot, name in enumerate(inputs)]
    for name in (name for name in inputs if name != "x"):
        run.add(name, "Const" if "constant" in name else "Data", [], (X, None), dumped=False)
    result = nearest(np.float32(computed(ours)), BFLOAT16.roundoff)
    run.add("op", kind, inputs, (result, np.float32(right(X))), attrs=attrs, with_inputs=False)
    return run.compare(jobs=1, precision="bfloat16")


def basis(result):
    return next(op.basis for op in result.ops if op.name == "op")


@pytest.mark.parametrize("kind", OPERATORS)
def test_a_sound_operator_is_replayed(tmp_path, kind):
    inputs, function = OPERATORS[kind]
    result = compared(tmp_path, kind, inputs, function, function)
    assert (result.verdict, basis(result)) == ("agree", "operator")


@pytest.mark.parametrize("kind", OPERATORS)
def test_a_gain_of_two_percent_is_found(tmp_path, kind):
    inputs, function = OPERATORS[kind]
    result = compared(tmp_path, kind, inputs, function, lambda x: 1.02 * function(x))
    assert blamed(result) == [("op", "scale")]


@pytest.mark.parametrize(
    ("weight", "bias", "cause"), [(WEIGHT, 0, "variant"), (BIAS, WEIGHT, "inputs_swapped")]
)
def test_a_misuse_of_the_constants_is_named(tmp_path, weight, bias, cause):
    result = compared(
        tmp_path, "LayerNorm", *OPERATORS["LayerNorm"], lambda x: layer_norm(x, weight, bias)
    )
    assert blamed(result) == [("op", cause)]


def test_an_operator_that_no_constants_explain_is_not_replayed(tmp_path):
    result = compared(tmp_path, "Mul", ["x", ""], np.tanh, np.tanh)
    assert (result.verdict, basis(result)) == ("agree", "growth")


def test_a_batch_norm_whose_rounded_constants_cancel_is_not_blamed(tmp_path):
    def batch_norm(x, held=np.asarray):
        return x - held(5 * CHANNELS) + held(5 * CHANNELS + 0.1)

    def on_device(x):
        return batch_norm(x, lambda constant: nearest(constant, BFLOAT16.roundoff))

    result = compared(tmp_path, "BatchNorm", ["x", "", "", "", ""], batch_norm, on_device)
    assert result.verdict == "agree"


def test_a_fused_sum_is_not_taken_for_a_sum_with_another_constant(tmp_path):
    def rectified(x):
        return np.maximum(x - 1, 0)

    result = compared(tmp_path, "Add", ["x", ""], rectified, rectified, {"pass_name_ub": "fused"})
    assert (result.verdict, basis(result)) == ("agree", "growth")


def test_an_input_that_was_not_dumped_is_no_constant(tmp_path):
    result = compared(
        tmp_path, "Mul", ["x", "gate"], lambda x: x * CHANNELS, lambda x: x * CHANNELS * 1.02
    )
    assert (result.culprits, basis(result)) == ((), "growth")
