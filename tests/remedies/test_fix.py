"""`opdiff fix`, on devices whose faults are known. Each result is checked without opdiff."""

import os
import subprocess

import numpy as np
import onnx
import pytest

import opdiff
from opdiff.cli.main import main
from opdiff.devices.demo_device import DemoDevice
from opdiff.devices.emulated import EmulatedDevice
from opdiff.devices.protocol import BuildRecipe
from opdiff.emulation import demo_network
from opdiff.emulation.planting import Fault
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_sessions import session_of
from opdiff.report.fix_screen import fix_screen
from tests.devices.cann import Toolkit
from tests.quantisation.test_quality import X as ROWS
from tests.quantisation.test_quality import outlier_model
from tests.remedies.models import RESIZE, chain, normal, result, rms_norm, saved

X, TOKENS = normal(0, 1, 3, 7, 9), normal(0, 8, 16)
WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
POOL = ("pool", "AveragePool", [], WINDOW)
MISREAD = {
    "Resize": {"coordinate_transformation_mode": "asymmetric"},
    "AveragePool": {"count_include_pad": 1},
}


def misreading(path, inputs):
    """A runtime with two settings of its own."""
    proto = onnx.load(path)
    for node in proto.graph.node:
        node.attribute.extend(
            onnx.helper.make_attribute(*x) for x in MISREAD.get(node.op_type, {}).items()
        )
    session = session_of(proto)
    return dict(
        zip([x.name for x in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def twice_wrong(folder, shape=("batch", 3, 7, 9)):
    return saved(
        folder, chain([("in", "Neg", [], {}), RESIZE, POOL, ("out", "Tanh", [], {})], shape)
    )


def test_two_faults_are_mended_and_the_rest_of_the_model_stays(tmp_path):
    path, out = twice_wrong(tmp_path), tmp_path / "out"
    before = path.read_bytes()
    found = opdiff.fix(path, out, inputs={"x": X}, device=misreading)
    assert found.is_confirmed and set(found.replaced) == {"grow", "pool"}
    assert found.error_after < 1e-5 < 0.1 < found.error_before and found.new_samples == 2
    assert path.read_bytes() == before
    model, mended, x = OnnxModel.load(path), OnnxModel.load(found.model), normal(7, 3, 3, 7, 9)
    assert mended.by_name.keys() & model.by_name.keys() == {"in", "out"}
    assert (mended.inputs, mended.outputs) == (model.inputs, model.outputs)
    (y,) = misreading(found.model, {"x": x}).values()
    np.testing.assert_allclose(y, result(model, x), atol=1e-5)
    assert "[?,?,7,9]" in fix_screen(found) and "形状" in fix_screen(found, "zh")

    stored = opdiff.load_report(out / "report.json")
    assert stored.verdict == "diverge" and stored.fix.tried == found.tried
    assert [found.tried[0].outcome, found.tried[-1].outcome] == ["wrong", "right"]
    assert sorted(os.listdir(out))[:2] == ["device_run", "fixed.onnx"]
    assert not (out / "fix_journal.jsonl").exists()


def test_a_dynamic_axis_gets_no_graph_for_one_shape_and_an_old_result_goes(tmp_path):
    opdiff.fix(twice_wrong(tmp_path), tmp_path / "out", inputs={"x": X}, device=misreading)
    path = twice_wrong(tmp_path, (1, 3, "height", "width"))
    found = opdiff.fix(path, tmp_path / "out", inputs={"x": X}, device=misreading)
    assert not (found.is_confirmed or found.mends or (tmp_path / "out/fixed.onnx").exists())
    assert fix_screen(found).startswith("NOT FIXED") and "Wrong, with an error" in fix_screen(found)


def test_a_fault_behind_a_nan_is_mended_too(tmp_path):
    def naive(path, inputs):
        proto = onnx.load(path)
        for node in proto.graph.node:
            node.op_type = {"Softplus": "Log"}.get(node.op_type, node.op_type)
        onnx.save(proto, tmp_path / "naive.onnx")
        return misreading(tmp_path / "naive.onnx", inputs)

    path = saved(tmp_path, chain([("soft", "Softplus", [], {}), POOL], X.shape))
    found = opdiff.fix(path, tmp_path / "out", inputs={"x": X}, device=naive)
    assert found.is_confirmed and found.replaced == ("soft", "pool")


def test_a_mend_that_is_right_only_for_the_given_input_is_not_confirmed(tmp_path):
    def moody(path, inputs):
        outputs = misreading(path, inputs)
        return outputs if np.array_equal(inputs["x"], X) else {k: -v for k, v in outputs.items()}

    path = saved(tmp_path, chain([RESIZE], X.shape))
    found = opdiff.fix(path, tmp_path / "out", inputs={"x": X}, device=moody)
    assert "right" in {each.outcome for each in found.tried}
    assert not found.is_confirmed and found.model is None


def test_a_search_goes_on_after_an_interruption_or_its_last_build(tmp_path):
    path, calls = twice_wrong(tmp_path), []
    whole = opdiff.fix(path, tmp_path / "whole", inputs={"x": X}, device=misreading)

    def device(model, inputs):
        calls.append(model)
        if len(calls) == whole.runs - 3:
            raise KeyboardInterrupt
        return misreading(model, inputs)

    with pytest.raises(KeyboardInterrupt):
        opdiff.fix(path, tmp_path / "out", inputs={"x": X}, device=device)
    found = opdiff.fix(path, tmp_path / "out", inputs={"x": X}, device=device)
    assert found.mends == whole.mends and found.builds < whole.builds
    assert not found.tried[-1].is_recalled  # the confirmation is always the device's

    short = opdiff.fix(path, tmp_path / "few", inputs={"x": X}, device=misreading, max_builds=5)
    assert not short.is_confirmed and short.builds <= 5 and "--max-builds" in short.summary
    other = opdiff.fix(path, tmp_path / "few", inputs={"x": -X}, device=misreading, max_builds=5)
    assert not any(each.is_recalled for each in other.tried)
    again = opdiff.fix(path, tmp_path / "few", inputs={"x": X}, device=misreading)
    assert again.is_confirmed and again.builds < whole.builds


def test_a_device_with_no_wider_type_gets_scaled_sums(tmp_path):
    def half(path, inputs):
        model, values = OnnxModel.load(path), dict(inputs)
        for node in model.nodes:
            with np.errstate(over="ignore"):
                values |= {
                    k: v.astype("f2").astype("f4") for k, v in model.run([node], values).items()
                }
        return values

    path = saved(tmp_path, rms_norm())
    found = opdiff.fix(
        path, tmp_path / "out", inputs={"x": TOKENS}, device=half, precision="float16"
    )
    assert found.is_confirmed and found.replaced == ("square", "mean", "eps", "root")
    x = normal(4, 30, 16)
    np.testing.assert_allclose(
        half(found.model, {"x": x})["tanh.out"], result(rms_norm(), x), atol=0.01
    )


def test_the_one_layer_to_leave_unquantised_is_found(tmp_path):
    path = outlier_model(tmp_path)
    found = opdiff.fix(
        path, tmp_path / "out", inputs={"x": ROWS}, device="emulator", precision="int8"
    )
    assert found.is_confirmed and found.keep_unquantised == ("hurt",) and not found.keep_float32


def test_atc_gets_a_keep_dtype_list_and_the_whole_command(tmp_path, monkeypatch, capsys):
    cann, out = Toolkit(tmp_path / "cann", monkeypatch), tmp_path / "out"
    path = saved(tmp_path, rms_norm())
    np.save(tmp_path / "x.npy", TOKENS)
    assert main(["fix", str(path), "--input", str(tmp_path / "x.npy"), "-out", str(out)]) == 0
    assert "--keep_dtype=keep_dtype.cfg" in capsys.readouterr().out
    assert (out / "keep_dtype.cfg").read_text().split() == ["square", "mean", "eps", "root"]
    assert not (out / "fixed.onnx").exists()
    monkeypatch.setenv("PATH", str(cann.atc.parent), prepend=os.pathsep)
    subprocess.run(["sh", out / "build_fixed.sh"], check=True)
    assert list(out.glob("*.om"))


@pytest.mark.parametrize("use", ["none", "edited", "named"])
def test_an_earlier_option_file_is_set_aside_unless_the_user_took_it_over(tmp_path, use):
    class Listing(EmulatedDevice):
        supports = frozenset({"keep_float32", "arguments"})

        def recipe(self, source, options):
            return BuildRecipe(("cc",), {"keep.cfg": b"list"} if options.keep_float32 else {})

    out = tmp_path / "out"
    opdiff.fix(saved(tmp_path, rms_norm()), out, device=Listing(), max_builds=3)
    if use == "edited":
        os.utime(out / "keep.cfg", (later := (out / "keep.cfg").stat().st_mtime + 60, later))
    named = [f"--keep={out}/keep.cfg"] * (use == "named")
    opdiff.fix(saved(tmp_path, rms_norm(gain=1.0)), out, device=Listing(), build_args=named)
    assert (out / "keep.cfg").exists() == (use != "none") and len([*out.glob("keep*.cfg")]) == 1


def test_atc_gets_the_one_faulty_pass_turned_off(tmp_path, monkeypatch):
    Toolkit(tmp_path / "cann", monkeypatch)
    monkeypatch.setenv("STAND_IN_FAULTY_PASS", faulty := "TbeConvDoubleInFusionPass")
    path = saved(tmp_path, demo_network.network())
    found = opdiff.fix(path, tmp_path / "out", inputs={"image": demo_network.picture()})
    assert found.tried[0].outcome == "right"  # the network hides it, and other inputs might not
    assert found.is_confirmed and found.passes_off == (faulty,) and not found.keep_float32
    assert (tmp_path / "out/fusion_switch.cfg").read_text() == f"{faulty}:off\n"


def test_a_model_that_is_right_is_left_alone(tmp_path, capsys):
    path = saved(tmp_path, rms_norm(gain=1.0))
    assert main(["fix", str(path), "--device", "emulator", "-out", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out.startswith("AGREE")


def test_the_model_is_never_the_file_to_be_written(tmp_path):
    path = twice_wrong(tmp_path).rename(tmp_path / "fixed.onnx")
    with pytest.raises(opdiff.OpdiffError, match=r"fixed\.onnx"):
        opdiff.fix(path, tmp_path, inputs={"x": X}, device=misreading)
    assert os.listdir(tmp_path) == ["fixed.onnx"]


def test_the_demo_ends_with_a_model_that_agrees_on_its_faulty_device(tmp_path):
    found = opdiff.demo(tmp_path).fix
    device = DemoDevice(demo_network.network(), [Fault("tail", "conv2", 0.1, "zero")])
    assert opdiff.run(found.model, device=device).verdict == "agree"
    assert opdiff.run(tmp_path / "model.onnx", device=device).verdict == "diverge"
