"""Is the quantisation good enough, and does it matter?"""

import numpy as np
import pytest

import opdiff
from opdiff.diagnosis.outputs.kinds import inferred_kind, quality_of
from opdiff.formats.prototxt import read_fields
from opdiff.report import json_file
from tests.emulation import networks as n

X = n.normal(8, 32)


def outlier_model(folder):
    """One huge feature, which no weight reads, sets the step of the layer `hurt`."""

    def build(net, x):
        x = net.add("MatMul", "first", x, n.normal(32, 32, seed=1) / 6)
        x = net.add("Add", "spike", net.add("Tanh", "tanh", x), n.f32([200] + [0] * 31))
        weights = n.normal(32, 32, seed=2) / 6
        weights[0] = 0
        x = net.add("MatMul", "hurt", x, weights)
        return net.add("MatMul", "last", x, n.normal(32, 10, seed=3))

    (folder / "m.onnx").write_bytes(n.model_of(build, X).SerializeToString())
    return folder / "m.onnx"


def test_the_costly_layer_is_found_before_and_after_there_is_a_device(tmp_path):
    out = tmp_path / "run"
    found = opdiff.emulate(outlier_model(tmp_path), out, inputs={"x": X}, int8=True)
    assert found.int8.broken and found.int8.skip == ("hurt",)
    assert found.int8.error > 0.2 and found.int8.error_after < 0.03
    assert read_fields(found.skip_file).texts("skip_layers") == ["hurt"]
    for more in ({}, {"model": out / "model.onnx"}):
        sides = out / "npu", out / "reference", out / "graph.json", out / "result"
        result = opdiff.compare(*sides[:3], out=sides[3], quant_rules=out / "quant.json", **more)
        (culprit,) = result.culprits
        assert (culprit.op, culprit.cause) == ("hurt.quant", "quantisation_step")
        assert culprit.remedy.content == found.skip_file.read_text()
        assert {op.check for op in result.ops} <= {"sound", None}
        assert json_file.load(sides[3] / "report.json").losses == result.losses


def test_a_range_that_is_too_narrow_is_clipping(tmp_path):
    from opdiff.emulation.quantisation import Calibration

    def build(net, x):
        return net.add("MatMul", "layer", x, n.normal(32, 32, seed=1))

    n.emulated(build, X, int8=Calibration({"x": (-0.5, 0.5)})).write_run(tmp_path)
    sides = (tmp_path / name for name in ("npu", "reference", "graph.json"))
    result = opdiff.compare(*sides, quant_rules=tmp_path / "quant.json")
    assert [(each.op, each.cause) for each in result.culprits] == [("layer.quant", "clipping")]


def test_a_concat_whose_inputs_share_a_scale_is_named(tmp_path):
    def build(net, x):
        joined = net.add("Concat", "join", net.add("Mul", "large", x, n.f32(500)), x, axis=1)
        weights = n.normal(64, 16, seed=1)
        weights[:32] /= 500
        return net.add("MatMul", "layer", joined, weights)

    n.emulated(build, X, int8=True).write_run(tmp_path)
    sides = (tmp_path / name for name in ("npu", "reference", "graph.json"))
    result = opdiff.compare(
        *sides, quant_rules=tmp_path / "quant.json", model=tmp_path / "model.onnx"
    )
    assert any("inputs of join share one scale" in each.evidence for each in result.culprits)


def samples(folder, arrays):
    folder.mkdir()
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    (folder / "labels.txt").write_text("not a sample")
    return folder


def test_a_folder_of_samples_is_captured_in_order_and_paired_by_step(tmp_path):
    model = outlier_model(tmp_path)
    folder = samples(tmp_path / "样本 1", {"s10": X * 3, "s9": X * 2, "S1": X})
    assert opdiff.capture(model, tmp_path / "reference", inputs={"": folder}).samples == 3
    for step in range(3):
        opdiff.capture(model, tmp_path / f"npu/step{step}", inputs={"": X * min(step + 1, 2)})
    series = opdiff.compare_series(tmp_path / "npu", tmp_path / "reference", out=tmp_path / "out")
    assert [cell.verdict for cell in series.cells] == ["agree", "agree", "diverge"]


def test_emulate_counts_all_samples_and_points_to_the_worst(tmp_path):
    folder = samples(tmp_path / "in", {"a": X, "faint": X / 20, "z": -X})
    options = {"inputs": {"": folder}, "int8": True, "output_kinds": {"": "Scores"}}
    found = opdiff.emulate(outlier_model(tmp_path), tmp_path / "run", **options)
    assert (found.sample, found.int8.outputs[0].count) == ("faint.npy", 24)
    assert not found.broken and found.outputs[0].changed == 0


def test_bad_samples_and_kinds_are_refused(tmp_path):
    model, empty = outlier_model(tmp_path), samples(tmp_path / "empty", {})
    with pytest.raises(opdiff.OpdiffError, match="holds no samples"):
        opdiff.capture(model, tmp_path / "out", inputs={"": empty})
    with pytest.raises(opdiff.OpdiffError, match=r"b\.npy"):
        opdiff.capture(
            model, tmp_path / "out", inputs={"": samples(tmp_path / "i", {"a": X, "b": X.T})}
        )
    assert not (tmp_path / "out").exists()
    for kinds, said in (({"y": "scores"}, "last.out"), ({"": "score"}, "class_map")):
        with pytest.raises(opdiff.OpdiffError, match=said):
            opdiff.emulate(model, tmp_path / "out", output_kinds=kinds)


def test_top_1_and_top_5():
    reference = np.tile(np.arange(10.0), (3, 1))
    actual = reference.copy()
    actual[1, 9], actual[2, 9] = 7.5, -1
    found = quality_of("y", "scores", actual, reference)
    assert (found.count, found.changed, found.outside_top5, found.worst_sample) == (3, 2, 1, 2)


def test_boxes_match_by_overlap_and_class_in_any_order():
    a, b, c = [0, 0, 10, 10, 0.9, 1], [20, 20, 30, 30, 0.8, 2], [50, 50, 60, 60, 0.7, 1]
    actual = n.f32(
        [[21, 20, 31, 30, 0.8, 2], [0, 0, 10, 10, 0.9, 3], [55, 50, 65, 60, 0.7, 1], [0] * 6]
    )
    found = quality_of("y", "boxes", actual, n.f32([a, b, c]))
    assert (found.count, found.changed, found.extra) == (3, 2, 2)


def test_pixels_and_cosine():
    reference = n.normal(1, 3, 4, 5)
    actual = reference.copy()
    actual[0, :, 0] *= -1
    found = quality_of("y", "class_map", actual, reference)
    assert (found.count, found.changed) == (20, 5)
    rows = n.f32([[1, 0], [3, 4]]), n.f32([[2, 0], [4, 3]])
    assert quality_of("y", "embedding", *rows).cosine == pytest.approx(0.96)


def test_a_kind_is_inferred_only_where_it_is_plain():
    weights = np.exp(X)
    assert inferred_kind(weights / weights.sum(1, keepdims=True), [], []) == "scores"
    assert inferred_kind(X / np.linalg.norm(X, axis=1, keepdims=True), [], []) == "embedding"
    assert inferred_kind(X, ["MatMul"], ["logits"]) == "scores"
    assert inferred_kind(X, ["MatMul"], ["y"]) == "values"
