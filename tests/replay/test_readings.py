"""Where onnxruntime and onnx.reference differ, or only one of them can run a node."""

import numpy as np
import onnx
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.formats.runs import read_run
from tests.diagnosis.runs import blamed, model_of, normal


def captured(folder, net, x, opset):
    onnx.save(model_of(net, ["op.out"], {"x": x}, opset), folder / "model.onnx")
    opdiff.capture(folder / "model.onnx", folder / "cpu", inputs={"x": x})
    return read_run(folder / "cpu")


def compared(folder, net, x, result, opset):
    captured(folder, net, x, opset)
    (folder / "npu").mkdir()
    np.save(folder / "npu/x.npy", x)
    np.save(folder / "npu/op.npy", np.float32(result))
    return opdiff.compare(folder / "npu", folder / "cpu", jobs=1)


def pooled(folder, shape, opset=19, gain=1):
    """The device divides the window that overhangs the input by all its 9 places."""
    net, x = Builder(), normal(*shape)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    net.add("AveragePool", "op", "x", **window)
    wide = np.pad(x, [(0, 0), (0, 0), (0, 0), (0, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(wide, (3, 3), (2, 3))[:, :, ::2, ::2]
    result = compared(folder, net, x, gain * windows.mean((4, 5)), opset)
    if np.allclose(np.load(next(folder.glob("cpu/op.*"))), windows.mean((4, 5)), atol=1e-5):
        pytest.skip("this onnxruntime reads the standard as the device does")
    return result


@pytest.mark.parametrize("shape", [(1, 8, 13, 14), (2, 256, 13, 14)])
def test_a_device_that_follows_the_other_reading_is_named_and_not_reported(tmp_path, shape):
    result = pooled(tmp_path, shape)
    assert (result.verdict, blamed(result)) == ("diverge", [("op", "two_readings")])
    assert "0.333·x[13], and the reference as 0.5·x[12]" in result.culprits[0].evidence
    assert "vendor" not in result.culprits[0].remedy.advice


def test_a_device_that_follows_neither_is_at_fault(tmp_path):
    assert pooled(tmp_path, (1, 8, 13, 14), gain=1.05).culprits[0].cause != "two_readings"


def test_an_old_form_of_an_operator_has_no_second_reading(tmp_path):
    assert blamed(pooled(tmp_path, (1, 8, 13, 14), opset=13)) == [("op", "variant")]


def test_the_evaluators_own_mistake_excuses_nobody(tmp_path):
    """Before opset 13, Softmax works on all the axes from `axis` on. onnx.reference takes one."""
    net, x = Builder(), normal(2, 8, 8)
    net.add("Softmax", "op", "x", axis=1)
    result = compared(tmp_path, net, x, np.exp(x) / np.exp(x).sum(1, keepdims=True), 11)
    assert result.culprits[0].cause != "two_readings"


def test_capture_asks_the_evaluator_for_what_onnxruntime_lacks(tmp_path):
    net, x = Builder(), normal(4, 8, scale=50)
    net.add("Min", "op", net.add("Cast", "short", "x", to=onnx.TensorProto.INT16), np.int16(3))
    run = captured(tmp_path, net, x, 17)
    assert np.array_equal(run.find("op").outputs[0].read(), np.minimum(np.int16(x), 3))
    assert any("onnxruntime cannot run op," in note for note in run.notes)


def test_a_node_that_breaks_the_standard_is_still_refused(tmp_path):
    net = Builder()
    net.add("Add", "op", "x", np.int32(3))
    with pytest.raises(opdiff.OpdiffError, match="onnxruntime cannot run op"):
        captured(tmp_path, net, normal(4, 8), 17)
