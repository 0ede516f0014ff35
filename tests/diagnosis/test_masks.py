"""An attention mask's huge values are no fault, and hide none."""

import numpy as np
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import HandMade, blamed, compared, emulator_of, half, normal
from tests.diagnosis.small_runs import SQUARE, arrays, without_a_graph


def attention(tmp_path, faults=(), **options):
    net, mask = Builder(), np.float32([[0] * 20 + [1] * 12])
    bias = net.add("Mul", "bias", "mask", np.finfo(np.float32).min)
    scores = net.add("Add", "masked", net.add("Tanh", "scores", "x"), bias)
    outputs = [net.add("Softmax", "soft", scores)]
    emulator_of(net, outputs, x=normal(32, 32), mask=mask, **options).write_run(tmp_path, faults)


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("overflow", ["saturate", "inf"])
def test_a_saturated_attention_mask_is_no_divergence(tmp_path, overflow, model):
    attention(tmp_path, _overflow=overflow)
    result = compared(tmp_path, model)
    assert result.verdict == "agree"
    assert result.tensor("masked:output:0").stats.actual.min == -65504


def test_a_fault_beside_a_mask_is_still_found(tmp_path):
    attention(tmp_path, [Fault("scale", "scores", 0.1)])
    assert blamed(compared(tmp_path)) == [("scores", "scale")]


def test_negative_overflow_that_feeds_no_softmax_is_a_fault(tmp_path):
    x = normal(20, 30)
    y = np.where(x < -1, -3e5, x).astype(np.float32)
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("y", "Custom", ["x"], (y.clip(-65504).astype(np.float16), y))
    assert blamed(run.compare()) == [("y", "overflow")]


@pytest.mark.parametrize("overflow", ["saturate", "inf"])
def test_a_nan_in_a_masked_softmax_did_not_leak_from_the_mask(tmp_path, overflow):
    attention(tmp_path, [Fault("nan", "soft", 0.01, "scattered")], _overflow=overflow)
    assert blamed(compared(tmp_path)) == [("soft", "nan")]


@pytest.mark.parametrize("mask", [-10000, -65504])
@pytest.mark.parametrize(("seed", "verdict"), [(1, "agree"), (2, "diverge")])
def test_mask_values_do_not_drown_the_rest(tmp_path, mask, seed, verdict):
    reference, actual = normal(1, 1000, seed=1), normal(1, 1000, seed=seed).astype(np.float16)
    reference[:, :50] = actual[:, :50] = mask
    ours, theirs = arrays(tmp_path / "a", x=actual), arrays(tmp_path / "r", x=reference)
    assert opdiff.compare(ours, theirs).verdict == verdict
    assert opdiff.file_compare(ours / "x.npy", theirs / "x.npy").verdict == verdict


def test_without_a_graph_the_model_shows_that_a_mask_goes_only_into_softmax(tmp_path):
    net, mask = Builder(), np.where(SQUARE > 1, -1e30, 0).astype(np.float32)
    last = net.add("Softmax", "weights", net.add("Add", "masked", "x", mask))
    dumped = {"x": ("Data", SQUARE), "masked": ("Add", np.maximum(SQUARE + mask, -65504))}
    assert without_a_graph(tmp_path, net, [last], SQUARE, dumped) == ("diverge", "inconclusive")
