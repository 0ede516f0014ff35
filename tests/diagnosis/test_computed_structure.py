"""Indices that are computed from constants, results whose size a choice sets, and loops."""

import numpy as np
import onnx
import pytest

from opdiff.emulation.builder import Builder
from opdiff.replay.onnx_network import OnnxNetwork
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


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.05, ["if"])])
def test_large_values_in_a_branch_hide_no_fault_in_its_small_ones(tmp_path, gain, culprits):
    net, fill = Builder(), np.float32(np.arange(32) >= 24) * 1000
    net.value("fill", fill)
    body = "{0} () => (float[64, 32] {0}_sum) {{ {0}_sum = Add(x, fill) }}"
    branches = {x: onnx.parser.parse_graph(body.format(x)) for x in ("then_branch", "else_branch")}
    device = NpyDevice(tmp_path, net, [net.add("If", "if", np.bool_(True), **branches)], X)
    result = device.save("if", np.float16(gain * X + fill)).compare()
    assert [op for op, _ in blamed(result)] == culprits


def test_a_ranking_that_gives_nothing_is_no_tie(tmp_path):
    net = Builder()
    device = NpyDevice(tmp_path, net, [net.add("ArgMax", "best", "x", axis=0)], X)
    assert device.save("best", np.zeros((0, 32), np.int64)).compare().verdict == "inconclusive"


def test_a_short_gap_is_replayed_although_a_wide_split_used_up_the_budget(tmp_path):
    net, x, weights = Builder(), np.float32(np.float16(normal(160, 4, 32))), X[:32] / 5
    net.add("Split", "split", "x", axis=0)
    net.nodes[-1].output.extend(f"part{n}" for n in range(1, 160))
    joined = net.add("Concat", "joined", *net.nodes[-1].output, axis=0)
    last = net.add("Tanh", "last", net.add("MatMul", "product", joined, weights))
    device = NpyDevice(tmp_path, net, [last], x).save("split", *np.split(np.float16(x), 160))
    device.save("joined", np.float16(x)).save("last", np.float16(1.005 * np.tanh(x @ weights)))
    assert blamed(device.compare()) == [("last", "scale")]


def test_the_search_for_a_cause_never_gives_resize_a_picture_as_its_scales(monkeypatch, tmp_path):
    """That overruns a buffer in onnxruntime 1.20."""
    scales, run = [], OnnxNetwork.run

    def watched(self, nodes, feeds, outputs):
        scales.append(nodes[0].inputs[2])
        return run(self, nodes, feeds, outputs)

    monkeypatch.setattr(OnnxNetwork, "run", watched)
    net = Builder()
    larger = net.add("Resize", "larger", "x", "", np.float32([1, 1, 2, 2]))
    device = NpyDevice(tmp_path, net, [larger], normal(1, 3, 4, 4))
    result = device.save("larger", np.float16(normal(1, 3, 8, 8, seed=1))).compare()
    assert (blamed(result), set(scales)) == ([("larger", "unknown")], {"larger.2"})
