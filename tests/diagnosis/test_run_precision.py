"""What shows that a run computed in a narrower type than its files hold."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opdiff.emulation.builder import Builder
from opdiff.replay.rounding import nearest
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, normal
from tests.diagnosis.small_runs import SAMPLES, SQUARE, replayed

A, B = normal(48, 2048, mean=0.5), normal(2048, 40, seed=1, mean=0.5)


PLAIN = {"transpose_x1": False, "transpose_x2": False}


def ten_bits(values, carry):
    return ((values.view(np.uint32) + carry) >> 13 << 13).view(np.float32)


PRODUCTS = {
    "TF32": lambda: ten_bits(A, 1 << 12) @ ten_bits(B, 1 << 12),
    "truncated": lambda: ten_bits(A, 0) @ ten_bits(B, 0),
    "one term at a time": lambda: sum(np.outer(a, b) for a, b in zip(A.T, B, strict=True)),
}


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.01, [("op", "scale")])])
@pytest.mark.parametrize("kernel", PRODUCTS)
def test_a_matrix_unit_may_round_float32(tmp_path, kernel, gain, culprits):
    pair = gain * PRODUCTS[kernel](), A @ B
    assert blamed(replayed(tmp_path, "MatMul", [(A, A), (B, B)], pair, PLAIN)) == culprits


@pytest.mark.parametrize("carry", [0, 1 << 12], ids=["truncated", "rounded"])
def test_tf32_may_add_up_through_a_deep_network(tmp_path, carry):
    net, value, results = Builder(), "x", {}
    ours = x = normal(16, 48)
    for n in range(8):
        weights = normal(48, 48, seed=n + 1, scale=0.2)
        value = net.add("Tanh", f"tanh{n}", net.add("MatMul", f"fc{n}", value, weights))
        results[f"fc{n}"] = ten_bits(ours, carry) @ ten_bits(weights, carry)
        results[f"tanh{n}"] = ours = np.tanh(results[f"fc{n}"])
    device = NpyDevice(tmp_path, net, [value], x)
    for name, values in results.items():
        device.save(name, values)
    assert device.compare().verdict == "agree"


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.05, [("Tanh", "scale")])])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_float32_files_may_hide_a_narrower_type(tmp_path, dtype, gain, culprits):
    ours = theirs = normal(64, 64)
    run, last = HandMade(tmp_path).add("x", "Data", [], (ours, theirs)), "x"
    for kind, function in (("Sin", np.sin), ("Exp", np.exp), ("Tanh", np.tanh)):
        ours = (function(ours) * (gain if kind == "Tanh" else 1)).astype(dtype).astype("f4")
        theirs = function(theirs)
        run, last = run.add(kind, kind, [last], (ours, theirs)), kind
    result = run.compare()
    assert (result.verdict == "agree", blamed(result)) == (not culprits, culprits)
    assert any(f"computed in {np.dtype(dtype).name}" in note for note in result.notes)


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.05, ["fc2"])])
def test_shapes_after_a_gap_have_no_say_on_the_precision_of_products(tmp_path, gain, culprits):
    net, value, ours, dumped = Builder(), "x", SQUARE, {}
    for n in range(3):
        weights = normal(64, 64, seed=n + 1, scale=0.125)
        for shape in (f"shape{n}{letter}" for letter in "abcd"):
            net.add("Shape", shape, net.add("MatMul", f"before_{shape}", value, weights))
            dumped[shape] = np.array(SQUARE.shape)
        value = net.add("MatMul", f"fc{n}", value, weights)
        ours = nearest(ours, 2**-8) @ nearest(weights, 2**-8) * np.float32(gain if n == 2 else 1)
        dumped[f"fc{n}"] = ours
    device = NpyDevice(tmp_path, net, [value], SQUARE)
    for name, values in dumped.items():
        device.save(name, values)
    result = device.compare()
    assert [op for op, _ in blamed(result)] == culprits
    assert any("bfloat16" in note for note in result.notes)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("count", "is_noise"), [(6, False), (6, True), (1, True)])
def test_one_wrong_product_does_not_make_the_run_bfloat16(tmp_path, count, is_noise, seed):
    net, value, x = Builder(), "x", normal(1, 64, seed=seed)
    for n in range(count):
        weights = normal(64, 64 if n < count - 1 else 10, seed=n + 20, scale=0.125)
        value = net.add("MatMul", last := f"fc{n}", value, weights)
    device = NpyDevice(tmp_path, net, [value], x)
    for n in range(count):
        read, x = x, np.load(next(device.reference.glob(f"fc{n}.0.*")))
        device.save(f"fc{n}", x)
    noisy = x + normal(1, 10, seed=seed + 50, scale=0.02 * x.std())
    result = device.save(
        last, noisy if is_noise else nearest(read, 2**-8) @ nearest(weights, 2**-8)
    ).compare()
    assert not any("bfloat16" in note for note in result.notes)
    assert not is_noise or [op for op, _ in blamed(result)] == [last]


@pytest.mark.parametrize("step", [2**-11, 2**-8])
def test_indices_have_no_say_on_a_hidden_precision(tmp_path, step):
    net, weights = Builder(), normal(32, 500, seed=1)
    best = net.add("ArgMax", "best", net.add("MatMul", "scores", "x", weights), axis=1)
    scores = nearest(nearest(SAMPLES, step) @ nearest(weights, step), step)
    device = NpyDevice(tmp_path, net, [best], SAMPLES).save("x", nearest(SAMPLES, step))
    assert device.save("best", scores.argmax(1, keepdims=True)).compare().verdict == "agree"
