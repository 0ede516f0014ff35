"""Indices that are computed from constants, results whose size a choice sets, and loops."""

import numpy as np
import onnx
import pytest

from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, half, normal

X = np.float32(np.float16(normal(64, 32)))


@pytest.mark.parametrize("use_model", [True, False])
@pytest.mark.parametrize(("last", "culprits"), [(7, []), (2, ["indices"])])
def test_an_index_that_is_computed_from_constants_is_no_tie(tmp_path, use_model, last, culprits):
    net = Builder()
    joined = net.add("Concat", "joined", np.arange(4), np.arange(4, 8), axis=0)
    indices = net.add("Cast", "indices", joined, to=onnx.TensorProto.INT32)
    device = NpyDevice(tmp_path, net, [net.add("Gather", "picked", "x", indices, axis=1)], X)
    ours = np.int32([*range(7), last])
    device.save("joined", np.arange(8)).save("indices", ours).save("picked", np.float16(X[:, ours]))
    result = device.compare(use_model=use_model)
    assert [op for op, _ in blamed(result)] == culprits
    assert result.verdict == ("diverge" if culprits else "agree")


@pytest.mark.parametrize(("dtype", "verdict"), [(np.int32, "diverge"), (np.float16, "agree")])
def test_a_comparison_can_tie_only_if_it_reads_floats(tmp_path, dtype, verdict):
    values, mask = np.arange(100), np.arange(100) > 50
    sides = half(values) if dtype is np.float16 else (np.int32(values), np.int32(values))
    run = HandMade(tmp_path).add("x", "Data", [], sides)
    run.add("limit", "Const", [], (dtype(50), None), dumped=False)
    run.add("mask", "Greater", ["x", "limit"], (values >= 50, mask), with_inputs=False)
    assert run.compare().verdict == verdict


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.05, [("roots", "scale")])])
def test_a_fault_is_found_after_a_tie_has_changed_the_number_of_items(tmp_path, gain, culprits):
    net, x = Builder(), X.copy()
    x[0, 0] = 1.0001  # which float16 rounds to the threshold
    places = net.add("NonZero", "places", net.add("Greater", "large", "x", np.float32(1)))
    picked = net.add("GatherND", "picked", "x", net.add("Transpose", "rows", places))
    mean = net.add("ReduceMean", "mean", net.add("Sqrt", "roots", picked))
    device, ours = NpyDevice(tmp_path, net, [mean], x), np.float16(x)
    where, roots = np.argwhere(ours > 1), np.float16(gain * np.sqrt(np.float32(ours[ours > 1])))
    device.save("x", ours).save("large", ours > 1).save("places", where.T.copy())
    device.save("rows", where).save("picked", ours[ours > 1]).save("roots", roots)
    result = device.save("mean", np.float16([roots.mean(dtype=np.float32)])).compare()
    assert blamed(result) == culprits
    assert result.verdict == ("diverge" if culprits else "agree")


def test_suppression_that_keeps_no_box_at_all_is_a_fault(tmp_path):
    net, corners = Builder(), np.float32([[[n, n, n + 1, n + 1] for n in range(20)]])
    kept = net.add("NonMaxSuppression", "kept", corners, "x", np.int64([5]), np.float32([0.5]))
    device = NpyDevice(tmp_path, net, [kept], X[:1, None, :20])
    result = device.save("kept", np.zeros((0, 3), np.int64)).compare()
    assert blamed(result) == [("kept", "invalid_result")]


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.02, ["loop"])])
def test_rounding_inside_a_loop_is_no_fault_of_the_loop(tmp_path, gain, culprits):
    body = onnx.parser.parse_graph("""
        body (int64 n, bool go, float[64, 32] h) => (bool again, float[64, 32] next) {
            again = Identity(go)
            slope = Tanh(h)
            pace = Constant<value_float = 0.015625>()
            change = Mul(slope, pace)
            next = Add(h, change)
        }""")
    net, ours = Builder(), np.float16(X)
    loop = net.add("Loop", "loop", np.int64(200), np.bool_(True), "x", body=body)
    for _ in range(200):
        ours += np.tanh(ours) / np.float16(64)
    result = NpyDevice(tmp_path, net, [loop], X).save("loop", ours * np.float16(gain)).compare()
    assert [op for op, _ in blamed(result)] == culprits
