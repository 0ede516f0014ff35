"""The causes and the order of culprits, in runs that the emulator does not make."""

import numpy as np
import pytest

from opdiff.emulation.builder import Builder
from opdiff.emulation.planting import Fault
from opdiff.replay.runners.onnx_network import OnnxNetwork
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, compared, demo_emulator, half, normal
from tests.diagnosis.small_runs import Device, gain, setting, softmax


@pytest.mark.parametrize("limit", [1, 1000])
def test_no_cause_is_stated_when_max_hides_part_of_the_inputs(tmp_path, limit):
    demo_emulator().write_run(tmp_path, [Fault("tail", "conv2", strength=0.1)])
    result = compared(tmp_path, max_elements=limit)
    assert {culprit.cause for culprit in result.culprits} == {"unchecked"}


def test_the_search_for_a_cause_never_gives_resize_a_picture_as_its_scales(monkeypatch, tmp_path):
    """That overruns a buffer in onnxruntime 1.20."""
    scales, run = [], OnnxNetwork.trial

    def watched(self, node, feeds, is_usual):
        scales.append(node.inputs[2])
        return run(self, node, feeds, is_usual)

    monkeypatch.setattr(OnnxNetwork, "trial", watched)
    net = Builder()
    larger = net.add("Resize", "larger", "x", "", np.float32([1, 1, 2, 2]))
    device = NpyDevice(tmp_path, net, [larger], normal(1, 3, 4, 4))
    result = device.save("larger", np.float16(normal(1, 3, 8, 8, seed=1))).compare()
    assert (blamed(result), set(scales)) == ([("larger", "unknown")], {"larger.2"})


@pytest.mark.parametrize(
    ("function", "fault", "cause"),
    [
        (np.copy, setting(slice(512, None), 0), "tail"),
        (np.copy, lambda x: np.floor(x * 8) / 8, "quantisation_step"),
        (np.copy, lambda x: np.trunc(x * 8) / 8, "quantisation_step"),
        (np.copy, np.zeros_like, "not_written"),
        (gain(1e-7), None, "underflow"),
    ],
)
def test_causes_that_the_emulator_does_not_plant(tmp_path, function, fault, cause):
    run = Device(tmp_path, x=normal(64, 64)).compute("out", "Custom", ["x"], function, fault)
    assert blamed(run.compare()) == [("out", cause)]


def test_a_logarithm_of_what_float16_lost_is_underflow(tmp_path):
    run = Device(tmp_path, x=normal(32, 64, scale=4)).compute("soft", "SoftmaxV2", ["x"], softmax)
    result = run.compute("log", "Log", ["soft"], np.log).compare()
    assert blamed(result) == [("log", "underflow")]
    assert {"soft", "log"} <= set(result.culprits[0].remedy.content.split())


def test_overflow_inside_a_layer_norm_is_found_without_its_attributes(tmp_path):
    def normalise(x):
        return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)

    x = normal(32, 64)
    x[3] *= 400
    run = Device(tmp_path, x=x)
    run.compute("norm", "LayerNorm", ["x"], normalise, setting(slice(3 * 64, 4 * 64), 0))
    assert blamed(run.compare()) == [("norm", "hidden_overflow")]


def test_culprits_too_many_to_trace_do_not_outrank_their_equals(tmp_path):
    x = normal(8, 8)
    run = HandMade(tmp_path).add("n0", "Data", [], half(x))
    for n in range(1, 61):
        run.add(f"n{n}", "Custom", [f"n{n - 1}"], (half(x * (1 + n % 2))[0], x))
    assert run.compare().culprits[0].op == "n1"
