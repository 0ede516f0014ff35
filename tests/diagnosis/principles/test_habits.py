"""A habit of the device is one finding, and every operator is judged with it applied."""

import numpy as np
import pytest

from opdiff.core.messages import worded
from opdiff.diagnosis.evidence import habits
from opdiff.emulation.builder import Builder
from opdiff.replay.narrow import narrow_product
from opdiff.replay.rounding import nearest
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, normal

HABIT = "narrow_constants"


def same(values):
    return values


def in_float16(values):
    return values.astype("f2").astype("f4")


def in_bfloat16(values):
    return nearest(values, 2**-8)


def in_int8(weights, axis):
    step = np.abs(weights).max(axis, keepdims=True) / 127
    return np.round(weights / step) * step


def by_tensor(weights):
    return in_int8(weights, None)


def by_channel(weights):
    return in_int8(weights, 0)


def perceptron(root, weights=same, constants=same, stored=same, gains=None, outlier=0, layers=4):
    """Layers of Gemm or MatMul, Div, Sub and Tanh. `gains` plants faults, by operator."""
    net, value, results = Builder(), "x", {}
    ours = x = normal(24, 48)

    def keep(name, values):
        results[name] = stored(values * np.float32((gains or {}).get(name, 1)))
        return results[name]

    for n in range(layers):
        w, divisor = normal(48, 48, seed=n + 1, scale=0.15), np.float32([1.1003 + n / 4])
        shift = normal(48, seed=n + 20)
        w[0, 0] += outlier
        operand, kind = (w.T.copy(), "Gemm") if n % 2 else (w, "MatMul")
        value = net.add(kind, f"fc{n}", value, operand, **({"transB": 1} if n % 2 else {}))
        value = net.add("Sub", f"sub{n}", net.add("Div", f"div{n}", value, divisor), shift)
        value = net.add("Tanh", f"tanh{n}", value)
        ours = keep(f"div{n}", keep(f"fc{n}", ours @ weights(w)) / constants(divisor))
        ours = keep(f"tanh{n}", np.tanh(keep(f"sub{n}", ours - constants(shift))))
    device = NpyDevice(root, net, [value], x)
    for name, values in results.items():
        device.save(name, values)
    return device


DEVICES = {
    "float16": ({"weights": in_float16, "constants": in_float16}, "in float16"),
    "bfloat16": ({"weights": in_bfloat16, "constants": in_bfloat16}, "in bfloat16"),
    "int8 by tensor": ({"weights": by_tensor}, "each tensor"),
    "int8 by channel": ({"weights": by_channel}, "each channel"),
    "int8 and float16": ({"weights": by_channel, "constants": in_float16}, "in float16"),
    "int8, all else in float16": ({"weights": by_tensor, "stored": in_float16}, "each tensor"),
}


@pytest.mark.parametrize("device", DEVICES)
def test_a_habit_is_said_once(tmp_path, device):
    habit, words = DEVICES[device]
    result = perceptron(tmp_path, **habit).compare()
    assert (result.verdict, [x.cause for x in result.excused]) == ("agree", [HABIT])
    assert words in worded(result.excused[0].evidence, "en")
    assert not any("tf32" in note.lower() for note in result.notes)


@pytest.mark.parametrize("op", ["fc0", "fc2", "div1", "tanh3"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_fault_beside_a_habit_is_found(tmp_path, device, op):
    result = perceptron(tmp_path, gains={op: 1.02}, **DEVICES[device][0]).compare()
    assert [x.op for x in result.culprits] == [op]
    assert HABIT in [x.cause for x in result.excused]


def test_float16_constants_do_not_loosen_float32_arithmetic(tmp_path):
    device = perceptron(tmp_path, in_float16, in_float16, gains={"sub2": 1.0004})
    assert [x.op for x in device.compare().culprits] == ["sub2"]


def test_layers_may_be_left_out_of_a_habit(tmp_path):
    ways = iter([same, by_channel, by_channel, same])
    result = perceptron(tmp_path, lambda w: next(ways)(w)).compare()
    assert (result.verdict, [x.op for x in result.excused]) == ("agree", ["fc1"])


def test_one_operator_makes_no_habit(tmp_path):
    ways = iter([same, by_tensor, same, same])
    result = perceptron(tmp_path, lambda w: next(ways)(w)).compare()
    assert [x.op for x in result.culprits] == ["fc1"]


def test_noise_of_the_same_size_is_no_habit(tmp_path):
    result = perceptron(tmp_path, lambda w: w + normal(48, 48, seed=99, scale=0.002)).compare()
    assert sorted(x.op for x in result.culprits) == ["fc0", "fc1", "fc2", "fc3"]


def test_a_habit_that_spoils_the_results_is_one_culprit(tmp_path):
    result = perceptron(tmp_path, by_tensor, outlier=40).compare()
    assert [x.cause for x in result.culprits] == [HABIT]
    assert HABIT not in [x.cause for x in result.excused]


def test_constants_that_the_reference_implies_may_be_stored_in_float16(tmp_path):
    result = perceptron(tmp_path, constants=in_float16).compare(use_model=False)
    assert result.verdict == "agree"


def test_a_table_that_only_constants_look_into_has_the_habit_too(tmp_path):
    net, x, table, places = Builder(), normal(8, 32), normal(20, 32, seed=1), np.arange(8)
    factor, shift = np.float32([1.1003]), normal(32, seed=2)
    value = net.add("Sub", "sub", net.add("Mul", "mul", "x", factor), shift)
    output = net.add("Add", "add", value, net.add("Gather", "rows", table, places))
    scaled, rows = x * in_float16(factor), in_float16(table)[places]
    device = NpyDevice(tmp_path, net, [output], x).save("mul", scaled).save("rows", rows)
    device.save("sub", scaled - in_float16(shift)).save("add", scaled - in_float16(shift) + rows)
    assert device.compare().verdict == "agree"


def test_a_healthy_run_tries_no_habit(tmp_path, monkeypatch):
    monkeypatch.delattr(habits, "_clears")
    assert perceptron(tmp_path).compare().verdict == "agree"


def narrow_sums(ours, weights):
    return narrow_product(ours, weights, 1, 2**-11)


LONG = abs(normal(4, 2048))
WEIGHTS = [abs(normal(2048, 8, seed=n + 1, scale=0.01)) for n in range(24)]


def test_sums_in_16_bits_are_one_culprit(tmp_path):
    net = Builder()
    outputs = [net.add("MatMul", f"fc{n}", "x", w) for n, w in enumerate(WEIGHTS[:4])]
    device = NpyDevice(tmp_path, net, outputs, LONG)
    for n, w in enumerate(WEIGHTS[:4]):
        device.save(f"fc{n}", np.float16(1.1 * LONG @ w if n == 2 else narrow_sums(LONG, w)))
    result = device.compare()
    assert sorted(blamed(result)) == [("fc0", "accumulator"), ("fc2", "scale")]
    assert any("fc0, fc1" in x.evidence and "fc3" in x.evidence for x in result.culprits)


def test_sums_in_16_bits_are_one_culprit_without_the_model(tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], (np.float16(LONG), LONG))
    for n, w in enumerate(WEIGHTS):
        run.add(f"w{n}", "Data", [], (np.float16(w), w))
        pair = np.float16(narrow_sums(in_float16(LONG), in_float16(w))), LONG @ w
        attrs = {"transpose_x1": False, "transpose_x2": False}
        run.add(f"fc{n}", "BatchMatMul" if n % 2 else "MatMul", ["x", f"w{n}"], pair, attrs=attrs)
    (culprit,) = run.compare(jobs=1).culprits
    assert culprit.cause == "accumulator"
    assert {"MatMul=high_precision", "BatchMatMul=high_precision"} < {
        *culprit.remedy.content.split()
    }
