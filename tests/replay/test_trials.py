"""No replay, on any values, may end or stall the process."""

import numpy as np
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.engine.apart import call_apart
from opdiff.frameworks import onnx_sessions, tensorflow_runner
from tests.diagnosis.runs import NpyDevice, blamed, normal
from tests.support import extra

X = normal(4, 64)
RAMP = np.arange(128, dtype="f4").reshape(1, 128, 1)


def spectrum(folder, change):
    net = Builder()
    outputs = [net.add("STFT", "op", "x", np.int64(8), "", np.int64(16))]
    frames = np.lib.stride_tricks.sliding_window_view(RAMP.ravel().astype("f8"), 16)[::8]
    right = np.fft.rfft(frames).view("f8").reshape(1, 15, 9, 2).astype("f4")
    return NpyDevice(folder, net, outputs, RAMP).save("op", change(right)).compare()


def test_a_variant_that_divides_by_zero_is_only_no_explanation(tmp_path):
    assert [x.op for x in spectrum(tmp_path, np.flip).culprits] == ["op"]


def test_a_true_zero_agrees_where_the_reference_leaves_noise(tmp_path):
    assert spectrum(tmp_path, np.copy).verdict == "agree"


def counted(folder, reader, wrong):
    """`reader` takes the whole number 2, which the device has got wrong."""
    net = Builder()
    two = net.add("Cast", "two", net.add("ReduceMax", "most", "x", keepdims=0), to=7)
    x = X.clip(max=2.5)
    device = NpyDevice(folder, net, [reader(net, two)], x).save("most", x.max())
    return device.save("two", np.int64(wrong))


def test_a_devices_divisor_of_zero_kills_nothing(tmp_path):
    device = counted(tmp_path, lambda net, n: net.add("STFT", "op", RAMP, n, "", np.int64(16)), 0)
    result = device.save("op", normal(1, 57, 9, 2)).compare()
    assert result.culprits[0].op == "two"


def test_a_devices_huge_count_fills_no_memory(tmp_path):
    one = np.int64(1)
    device = counted(tmp_path, lambda net, n: net.add("Range", "op", one, n, one), 1 << 31)
    assert device.save("op", np.int64([7])).compare().culprits[0].op == "two"


def test_a_healthy_run_needs_no_other_process(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_sessions, "call_apart", lambda *_: pytest.fail("it went apart"))
    net, ids = Builder(), np.int64([2, 0])
    flat = net.add("Reshape", "flat", net.add("Gather", "rows", "x", ids), np.int64([-1]))
    device = NpyDevice(tmp_path, net, [flat], X).save("rows", np.float16(X[ids]))
    result = device.save("flat", np.float16(X[ids]).ravel()).compare()
    assert (result.verdict, blamed(result)) == ("agree", [])


def test_tensorflow_runs_apart_just_where_its_counts_are_not_the_references(tmp_path, monkeypatch):
    tf, calls = extra("tensorflow").compat.v1, []
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, X.shape, "x")
        tf.raw_ops.Fill(dims=tf.cast(tf.reduce_max(x, 1), tf.int32, "sizes"), value=1.0, name="op")
    (model := tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    opdiff.capture(model, reference := tmp_path / "cpu", inputs={"x": X.clip(max=2.5) + 1})

    def noted(*arguments, **options):
        calls.append(arguments)
        return call_apart(*arguments, **options)

    def compared(**tensors):
        (device := tmp_path / f"npu{len(tensors)}").mkdir()
        for name, values in tensors.items():
            np.save(device / f"{name}.npy", values)
        return opdiff.compare(device, reference)

    monkeypatch.setattr(tensorflow_runner, "call_apart", noted)
    right = {"x": X.clip(max=2.5) + 1, "sizes": np.int32(X.clip(max=2.5).max(1) + 1)}
    right["op"] = np.ones(right["sizes"], "f4")
    assert compared(**right).verdict == "agree" and not calls
    # 64 GiB of ones
    result = compared(**right | {"sizes": np.int32([512, 512, 256, 256]), "Max": right["x"].max(1)})
    assert result.culprits[0].op == "sizes" and calls
