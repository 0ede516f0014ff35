"""The remedies that `compare` shares with `fix`."""

import numpy as np

import opdiff
from opdiff.emulation.quantisation import Calibration
from opdiff.emulation.trace import evaluate
from opdiff.formats.prototxt import read_fields
from opdiff.frameworks.onnx_model import OnnxModel
from tests.emulation import networks as n
from tests.remedies.models import RESIZE, chain, normal, result, saved

X, ROWS = normal(0, 1, 3, 7, 9), normal(0, 16, 32)


MODEL = chain([("in", "Neg", [], {}), RESIZE, ("out", "Tanh", [], {})], X.shape)


def compared(folder, mode, path=None):
    """With a device whose Resize has this mode. The model's own is half_pixel."""
    path = path or saved(folder, MODEL)
    opdiff.capture(path, reference := folder / f"reference_{mode}_{path.stem}", inputs={"x": X})
    misread = (*RESIZE[:3], RESIZE[3] | {"coordinate_transformation_mode": mode})
    device = chain([("in", "Neg", [], {}), misread, ("out", "Tanh", [], {})], X.shape)
    (npu := folder / mode).mkdir(exist_ok=True)
    for node, values in evaluate(device, {"x": X}):
        np.save(npu / f"{node.name}.0.1700000000000000.npy", values[node.output[0]])
    return opdiff.compare(npu, reference, out=folder / "out", model=path)


def test_compare_writes_an_unconfirmed_graph_for_a_wrong_node(tmp_path):
    found = compared(tmp_path, "asymmetric")
    assert "unconfirmed" in found.culprits[0].remedy.advice
    other, x = OnnxModel.load(found.files["equivalent.onnx"]), normal(1, *X.shape)
    assert "Resize" not in {node.op_type for node in other.nodes}
    np.testing.assert_allclose(result(other, x), result(MODEL, x), atol=1e-5)


def test_an_earlier_graph_is_set_aside_unless_it_is_the_model_or_the_users_own(tmp_path):
    compared(tmp_path, "asymmetric")
    written = (path := tmp_path / "out/equivalent.onnx").read_bytes()
    compared(tmp_path, "half_pixel", path)
    assert path.exists()
    assert compared(tmp_path, "half_pixel").verdict == "agree" and not path.exists()
    assert [x.read_bytes() for x in path.parent.glob("equivalent_*.onnx")] == [written]
    path.write_bytes(MODEL.proto.SerializeToString())
    assert compared(tmp_path, "half_pixel").verdict == "agree" and path.exists()


def spiky(net, x):
    """Of 13 layers, four read a huge feature that sets their step."""
    for number in range(13):
        weights = normal(number, 32, 32) / 5
        if spike := {4: 150, 6: 90, 7: 40, 8: 60}.get(number):
            x, weights[0] = net.add("Add", f"spike{number}", x, n.f32([spike] + [0] * 31)), 0
        x = net.add("Tanh", f"tanh{number}", net.add("MatMul", f"fc{number}", x, weights))
    return x


def test_the_layers_to_skip_are_tested_and_those_skipped_before_stay_listed(tmp_path):
    def error(skipped):
        device = n.emulated(spiky, ROWS, int8=Calibration(skipped=skipped))
        (ours,), (theirs,) = device.run().outputs.values(), device.expected.values()
        return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)

    (path := tmp_path / "float.onnx").write_bytes(n.model_of(spiky, ROWS).SerializeToString())
    n.emulated(spiky, ROWS, int8=Calibration(skipped=["fc0"])).write_run(tmp_path)
    sides = (tmp_path / name for name in ("npu", "reference", "graph.json"))
    found = opdiff.compare(
        *sides, out=tmp_path / "out", quant_rules=tmp_path / "quant.json", model=path
    )
    listed = read_fields(found.files["amct_skip_layers.cfg"]).texts("skip_layers")
    assert {"fc0", "fc4", "fc6"} <= set(listed) <= {"fc0", "fc4", "fc6", "fc7", "fc8"}
    assert error(listed) < error(["fc0"]) / 4
    assert "Emulation confirms" in found.culprits[0].remedy.advice
