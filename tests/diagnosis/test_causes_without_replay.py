"""With only outputs dumped, a cause must be told through the noise that the operator inherited."""

import numpy as np
import pytest

from opdiff.core.dtypes import BFLOAT16
from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import HandMade, blamed, compared, demo_emulator, half, normal


def noisy(values, share=0.004):
    return values * (1 + normal(*values.shape, seed=9, scale=share))


def after_noise(folder, reference, fault):
    """`fault` acts on a copy of the reference that earlier operators have made noisy."""
    run = HandMade(folder).add("x", "Data", [], half(reference))
    for number, share in enumerate((0.001, 0.004)):
        pair = (noisy(reference, share).astype(np.float16), reference)
        run.add(f"n{number}", "Custom", ["n0" if number else "x"], pair)
    with np.errstate(over="ignore"):
        return run.add("op", "Custom", ["n1"], fault(noisy(reference), reference))


@pytest.mark.parametrize("limit", [65504, np.inf])
def test_overflow_is_named_though_noise_carries_values_across_the_limit(tmp_path, limit):
    def enlarge(actual, reference):
        return (actual * 4e4).clip(-limit, limit).astype(np.float16), reference * 4e4

    run = after_noise(tmp_path, normal(64, 256), enlarge)
    assert blamed(run.compare()) == [("op", "overflow")]


def test_large_float32_values_that_are_wrong_have_not_overflowed(tmp_path):
    x = normal(32, 32, mean=1e6, scale=1e5)
    run = HandMade(tmp_path).add("x", "Data", [], (x, x)).add("op", "Custom", ["x"], (x * 1.08, x))
    assert blamed(run.compare()) == [("op", "scale")]


def test_a_short_tail_is_no_spikes_beside_a_few_noisy_elements(tmp_path):
    def spoil(actual, reference):
        actual[-1, -24:] += 3
        return actual.astype(np.float16), reference

    run = after_noise(tmp_path, normal(32, 64), spoil)
    assert blamed(run.compare()) == [("op", "tail")]


@pytest.mark.parametrize("mode", ["all", "output"])
@pytest.mark.parametrize("variant", ["block", "scattered"])
def test_a_nan_in_bfloat16_is_no_underflow(tmp_path, mode, variant):
    fault = Fault("nan", "conv2", variant=variant)
    (planted,) = demo_emulator(precision=BFLOAT16).write_run(tmp_path, [fault], mode).planted
    assert blamed(compared(tmp_path)) == [(planted.op, "nan")]


@pytest.mark.parametrize(("epsilon", "gain", "cause"), [(0.3, 1, "epsilon"), (0, 0.9, "scale")])
def test_a_layer_norm_without_its_weights_still_shows_its_epsilon(tmp_path, epsilon, gain, cause):
    x = normal(32, 64) * np.linspace(0.5, 2, 32, dtype=np.float32)[:, None]
    weight, bias = normal(64, seed=1, mean=1, scale=0.2), normal(64, seed=2, scale=0.3)

    def layer_norm(epsilon):
        centred = x - x.mean(1, keepdims=True)
        return centred / np.sqrt(x.var(1, keepdims=True) + epsilon) * weight + bias

    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("constant", "Const", [], (weight, None), dumped=False)
    pair = half(gain * layer_norm(epsilon))[0], layer_norm(1e-5)
    run.add("norm", "LayerNormV4", ["x", *["constant"] * 3], pair, with_inputs=False)
    (culprit,) = run.compare().culprits
    assert (culprit.op, culprit.cause) == ("norm", cause)
    assert ("epsilon 0.3" in culprit.evidence) == (cause == "epsilon")


def test_a_fault_that_hides_within_the_tolerance_and_shows_again_has_one_culprit(tmp_path):
    x, noise = normal(64, 64), normal(64, 64, seed=1)
    run = HandMade(tmp_path).add("n0", "Data", [], half(x))
    for n, share in enumerate((0.1, 0.008, 0.04), 1):
        run.add(f"n{n}", "Custom", [f"n{n - 1}"], (half(x + share * noise)[0], x))
    assert blamed(run.compare()) == [("n1", "unknown")]


def test_a_zeroed_channel_is_no_range_though_it_is_one_run(tmp_path):
    def spoil(actual, reference):
        actual[0, 3] = 0
        return actual.astype(np.float16), reference

    values = normal(1, 8, 16, 16) ** 3  # many too small to stand out from the noise
    assert blamed(after_noise(tmp_path, values, spoil).compare()) == [("op", "channel")]


def test_a_few_tiny_inputs_are_no_cause_if_the_error_is_as_large_without_them(tmp_path):
    x, noise = normal(64, 64), normal(64, 64, seed=1, scale=0.03005)
    x[0, :16], noise[0, :16] = 1e-6, 0.05
    noise *= 0.03005 * np.linalg.norm(x) / np.linalg.norm(noise)
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("op", "Custom", ["x"], (half(x + noise)[0], x))
    assert blamed(run.compare()) == [("op", "unknown")]


def test_a_cause_is_named_though_the_operator_multiplied_the_noise(tmp_path):
    def spoil(actual, reference):
        return half(1.5 * noisy(reference, 0.03))[0], reference

    assert blamed(after_noise(tmp_path, normal(64, 64), spoil).compare()) == [("op", "scale")]


@pytest.mark.parametrize("bias", [0, normal(64, seed=1)], ids=["alone", "with a bias"])
def test_a_negated_result_is_another_function_and_no_wrong_scale(tmp_path, bias):
    run = after_noise(tmp_path, normal(64, 64), lambda ours, theirs: (half(bias - ours)[0], theirs))
    assert blamed(run.compare()) == [("op", "variant")]
