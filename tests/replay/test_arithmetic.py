"""Overflow and narrow sums inside one node. Each wrong result is computed here, in NumPy."""

import numpy as np
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.replay.program import Node
from opdiff.replay.variants.arithmetic import overflows
from opdiff.replay.variants.search import told_apart
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, half, normal
from tests.support import extra


def result_of(folder, kind, x, wrong, *weights, **attrs):
    net = Builder()
    device = NpyDevice(folder, net, [net.add(kind, "op", "x", *weights, **attrs)], np.float32(x))
    return device.save("op", wrong).compare()


def windows(x, size, stride=1):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))[
        :, :, ::stride, ::stride
    ]


@pytest.mark.parametrize("is_by_tap", [False, True])
def test_a_convolution_that_adds_in_float16(tmp_path, is_by_tap):
    x, w = np.float16(abs(normal(1, 512, 5, 7))), np.float16(normal(8, 256, 3, 3, seed=1) / 20)
    v = windows(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), 3, 2).reshape(1, 2, 1, 256, 3, 4, 3, 3)
    places, total = list(np.ndindex(256, 3, 3)), np.zeros((1, 2, 4, 3, 4), np.float16)
    for c, i, j in sorted(places, key=lambda p: p[1:]) if is_by_tap else places:
        total += v[:, :, :, c, :, :, i, j] * w[:, c, i, j].reshape(2, 4, 1, 1)
    attrs = {"auto_pad": "SAME_UPPER", "strides": [2, 2], "group": 2}
    result = result_of(tmp_path, "Conv", x, total.reshape(1, 8, 3, 4), np.float32(w), **attrs)
    assert blamed(result) == [("op", "accumulator")]
    assert "2,304 terms" in result.culprits[0].evidence


def test_a_pool_that_adds_in_float16(tmp_path):
    x = np.float16(1 + abs(normal(1, 32, 80, 80)))
    total = windows(x, 40, 40).reshape(1, 32, 2, 2, -1).cumsum(-1, np.float16)[..., -1]
    mean = np.float16(total / 1600)
    result = result_of(tmp_path, "AveragePool", x, mean, kernel_shape=[40] * 2, strides=[40] * 2)
    assert blamed(result) == [("op", "accumulator")]


def test_a_pool_whose_sum_overflows(tmp_path):
    x = np.float16(4000 + normal(1, 16, 1, 1) * 500 + normal(1, 16, 8, 8))
    total = windows(np.float32(x), 4, 4).sum((4, 5))
    total[total > 65504] = np.inf
    attrs = {"kernel_shape": [4, 4], "strides": [4, 4]}
    result = result_of(tmp_path, "AveragePool", x, np.float16(total / 16), **attrs)
    assert blamed(result) == [("op", "hidden_overflow")]


@pytest.mark.parametrize(("dtype", "scale"), [(np.float16, 8), (np.float32, 60)])
@pytest.mark.parametrize("kind", ["Softplus", "ReduceLogSumExp"])
def test_an_exp_that_overflows_inside(tmp_path, kind, dtype, scale):
    x, attrs = normal(64, 4, scale=scale).astype(dtype), {"axes": [1]} if "Sum" in kind else {}
    with np.errstate(over="ignore"):
        wrong = np.log(np.exp(x).sum(1, keepdims=True)) if attrs else np.log1p(np.exp(x))
    assert blamed(result_of(tmp_path, kind, x, wrong, **attrs)) == [("op", "hidden_overflow")]


def test_an_exp_that_saturates_gives_the_logarithm_of_the_largest_value():
    x = np.float32([0, 20])
    faults = overflows(Node("op", "Softplus", ("x",), ("y",), {}), {})
    results = [gives({"x": x}, np.logaddexp(0, x)) for said, gives in faults if "float16" in said]
    np.testing.assert_allclose(results, np.log([[2, np.inf], [2, 65505]]), 1e-6)


def test_a_fused_step_of_a_compiled_operator_is_varied(tmp_path):
    a, b = (np.float32(np.float16(normal(16, 32, seed=n, scale=4))) for n in (0, 1))
    run = HandMade(tmp_path).add("a", "Data", [], half(a)).add("b", "Data", [], half(b))
    results = np.float16((a + b) / (1 + np.exp(-a - b))), (a + b).clip(0)
    fused = run.add("op", "Add", ["a", "b"], results, attrs={"pass_name_ub": "AutomaticUbFusion"})
    result = fused.compare()
    assert blamed(result) == [("op", "variant")]
    assert "Swish in place of Relu" in result.culprits[0].evidence


def test_a_recorded_layer_is_varied(tmp_path):
    """Neither side states the function, as it is in the module's code."""
    torch = extra("torch")

    class Activation(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x)

    functions = {"npu": lambda x: x * torch.sigmoid(1.702 * x), "cpu": torch.nn.functional.gelu}
    for side, function in functions.items():
        with opdiff.record(model := torch.nn.Sequential(Activation(function)), tmp_path / side):
            model(torch.from_numpy(normal(16, 64)))
    assert [x.cause for x in opdiff.compare(tmp_path / "npu", tmp_path / "cpu").culprits] == [
        "gelu_form"
    ]


def test_a_fitted_number_has_the_digits_that_tell_it_from_the_stated_one():
    assert told_apart(1.3213, 1.3208) == ("1.3213", "1.3208")
    assert told_apart(0.20004, 0.01) == ("0.2", "0.01")
