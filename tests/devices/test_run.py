"""`opdiff.run` on devices whose fault is known."""

import itertools
from functools import partial

import numpy as np
import onnx
import onnx.parser
import pytest

import opdiff
from opdiff.devices.emulated import EmulatedDevice
from opdiff.emulation.builder import Builder
from opdiff.emulation.planting import Fault
from tests.capture.boards import TINY
from tests.devices.small_models import WIDTH, residual_blocks, sound, wrong_fusion, wrong_sigmoid
from tests.support import extra, needs_shared

X = np.random.default_rng(1).normal(size=(4, WIDTH)).astype(np.float32)


@pytest.fixture
def model(tmp_path):
    return residual_blocks(tmp_path / "model.onnx", 3, odd=1)


def outcomes(result):
    return [(each.purpose, each.outcome) for each in result.device.attempts]


def suspects(result):
    return {*result.culprits[0].span, result.culprits[0].op}


def parsed(folder, text):
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> m {text}')
    onnx.save(proto, path := folder / "m.onnx")
    return path


def changing(change):
    return lambda *given: {name: change(x) for name, x in sound(*given).items()}


def test_a_sound_device_agrees_and_seeded_inputs_are_named(model):
    result = opdiff.run(model, device=sound)
    assert (result.verdict, result.files, result.certainty.unchecked) == ("agree", {}, 0)
    assert (result.device.builds, result.device.runs, result.device.repeats) == (2, 3, True)
    assert result.device.seeded_inputs == ("x",) and "seeded" in result.notes[0]
    assert opdiff.run(model, device=sound, inputs={"x": X}).notes == ()


def test_a_wrong_kernel_is_found_by_the_watched_run(model):
    result = opdiff.run(model, device=wrong_sigmoid)
    assert [(each.op, each.span, each.remedy.flag) for each in result.culprits] == [
        ("squash1", (), None)
    ]
    assert outcomes(result) == [("unchanged", "wrong"), ("watched", "wrong")]


@pytest.mark.parametrize("odd", [0, 11, 26, 43])
def test_a_fault_of_fusion_is_cut_out_of_220_nodes_in_few_runs(tmp_path, odd):
    model, out = residual_blocks(tmp_path / "model.onnx", 44, odd), tmp_path / "out"
    result = opdiff.run(model, out, device=wrong_fusion)
    smallest = result.device.smallest
    assert result.verdict == "diverge" and result.device.runs <= 7
    assert suspects(result) == set(smallest.nodes) == {f"squash{odd}", f"scale{odd}"}
    assert result.culprits[0].remedy.advice.startswith("These nodes fail only together")
    assert [each.remedy.advice.code for each in result.to_check] == ["run.unseen"]
    assert opdiff.load_report(out / "report.json").device == result.device

    path = result.files["smallest"]
    inputs = {name: np.load(out / file) for name, file in smallest.inputs.items()}
    onnx.checker.check_model(path, full_check=True)
    (ours,), (theirs,) = wrong_fusion(path, inputs).values(), sound(path, inputs).values()
    assert np.abs(ours - theirs).max() > 0.1
    with pytest.raises(opdiff.OpdiffError, match="another folder"):
        opdiff.run(path, out, device=wrong_fusion)


def test_a_fault_of_fusion_within_the_outputs_tolerance_is_found_too(tmp_path):
    net, model = Builder(), tmp_path / "model.onnx"
    x = net.add("Sigmoid", "squash1", net.add("Tanh", "first", "x"))
    x = net.add("Add", "last", net.add("Mul", "scale1", x, np.float32([0.3])), "x")
    onnx.save(net.model("m", {"x": X.shape}, {x: X.shape}, opset=17), model)

    def faint(path, inputs):
        right, wrong = sound(path, inputs), wrong_fusion(path, inputs)
        return {name: x + np.float32(0.002) * (wrong[name] - x) for name, x in right.items()}

    result = opdiff.run(model, device=faint)
    assert (result.verdict, result.device.wrong_outputs) == ("diverge", {})
    assert result.device.smallest.nodes == ("squash1", "scale1")


def test_a_cut_that_the_device_refuses_does_not_end_the_search(model):
    def choosy(path, inputs):
        if any(name.endswith("squash2.out") for name in inputs):
            raise ValueError("unsupported input")
        return wrong_fusion(path, inputs)

    result = opdiff.run(model, device=choosy)
    assert ("cuts", "failed") in outcomes(result)
    assert result.device.smallest.nodes == ("squash1", "scale1")


@pytest.mark.parametrize("refuses_copies", [False, True])
def test_a_run_that_is_wrong_only_unchanged_never_agrees(model, refuses_copies):
    def device(path, inputs):
        if refuses_copies and path != str(model):
            raise ValueError("no such model")
        return (wrong_sigmoid if path == str(model) else sound)(path, inputs)

    result = opdiff.run(model, device=device)
    assert (result.verdict, result.device.smallest, result.device.watched) == (
        "diverge",
        None,
        None,
    )
    assert "squash1" in suspects(result)


def test_a_run_that_is_wrong_only_when_watched_has_no_culprit(model):
    result = opdiff.run(
        model, device=lambda x, y: (sound if x == str(model) else wrong_sigmoid)(x, y)
    )
    assert (result.verdict, result.culprits, result.device.watched) == ("agree", (), None)


@pytest.mark.parametrize("bad_run", [0, 1])
def test_a_device_that_is_wrong_once_does_not_repeat_and_does_not_agree(model, bad_run):
    calls = itertools.count()
    result = opdiff.run(
        model, device=lambda *x: (wrong_sigmoid if next(calls) == bad_run else sound)(*x)
    )
    assert (result.verdict, result.device.repeats) == ("diverge", False)
    assert any("does not repeat" in note for note in result.notes)


def test_the_worst_of_samples_of_different_shapes_is_diagnosed(tmp_path):
    model = residual_blocks(tmp_path / "model.onnx", 2, odd=1, batch="n")
    (folder := tmp_path / "样本 1").mkdir()
    for rows in (1, 3, 4):
        np.save(folder / f"{rows}.npy", X[:rows])

    def device(path, inputs):
        return (wrong_sigmoid if len(inputs["x"]) == 3 else sound)(path, inputs)

    result = opdiff.run(model, device=device, inputs={"": folder})
    assert (result.device.samples, result.device.worst_sample) == (3, "3.npy")
    assert result.culprits[0].op == "squash1"
    assert result.notes == ("Of 3 samples, 1 gave a wrong output. The worst is 3.npy.",)


def test_a_quantised_branch_loosens_no_other_output(tmp_path):
    model = parsed(
        tmp_path,
        """(float[4,16] x) => (float[4,16] y, float[4,16] coarse) <float k = {0.03}> {
            codes = QuantizeLinear(x, k) coarse = DequantizeLinear(codes, k)
            s = Sigmoid(x) y = Mul(s, k) }""",
    )

    def device(path, inputs):
        right, wrong = sound(path, inputs), wrong_fusion(path, inputs)
        return {k: (x + 0.02 * (wrong[k] - x)).astype(x.dtype) for k, x in right.items()}

    result = opdiff.run(model, device=device)
    assert (result.verdict, [*result.device.wrong_outputs]) == ("diverge", ["y"])
    assert result.device.smallest.nodes == ("Sigmoid_2", "Mul_3")

    def beyond_mending(path, inputs):
        return {k: x * np.float32(1.02) if k == "y" else x for k, x in sound(path, inputs).items()}

    assert not opdiff.fix(model, device=beyond_mending, out=tmp_path / "out").is_confirmed


@pytest.mark.parametrize(("dtype", "verdict"), [("float32", "agree"), ("float16", "diverge")])
def test_integers_that_come_back_as_floats_must_be_equal(tmp_path, dtype, verdict):
    model = parsed(tmp_path, "(int64[64] x) => (int64[64] y) <int64 k = {30000}> {y = Add(x, k)}")
    result = opdiff.run(model, device=changing(lambda x: x.astype(dtype)), precision="float16")
    assert (result.verdict, len(result.culprits)) == (verdict, verdict == "diverge")


@pytest.mark.parametrize(("precision", "verdict"), [(None, "agree"), ("float32", "diverge")])
def test_a_device_that_is_asked_for_float32_is_held_to_it(tmp_path, precision, verdict):
    model = parsed(tmp_path, "(float[8,64] x) => (float[8,64] y) {s = Sin(x) y = Tanh(s)}")
    device = changing(lambda x: x.astype(np.float16).astype(np.float32))
    assert opdiff.run(model, device=device, precision=precision).verdict == verdict


def test_a_faint_fault_that_watching_makes_has_no_culprit(tmp_path):
    model = parsed(tmp_path, "(float[4,16] x) => (float[4,16] y) {s = Sigmoid(x) y = Tanh(s)}")

    def device(path, inputs):
        if "s" not in (right := sound(path, inputs)):
            return right
        s = right["s"] * (1 + np.float32(0.001) * X)
        return {"s": s, "y": np.tanh(s)}

    result = opdiff.run(model, device=device)
    assert (result.verdict, result.device.watched) == ("agree", None)


def test_a_piece_that_overflows_keeps_its_remedy(tmp_path):
    model = parsed(tmp_path, "(float[4,16] x) => (float[4,16] y) {a = Abs(x) y = Exp(a)}")

    def device(path, inputs):
        if "a" in (right := sound(path, inputs)) and "y" in right:
            raise ValueError("too many outputs")
        return {name: np.where(x > 65504, np.float32("inf"), x) for name, x in right.items()}

    result = opdiff.run(model, device=device, inputs={"x": 6 * X}, precision="float16")
    (culprit,) = result.culprits
    assert (result.device.smallest.nodes, culprit.cause) == (("Exp_1",), "overflow")
    assert "float32" in culprit.remedy.advice and "makers" not in culprit.remedy.advice


def test_a_flattened_output_is_wrong(model):
    result = opdiff.run(model, device=changing(np.ravel))
    assert result.verdict == "diverge"
    assert result.summary.endswith("Its shape is [64], but the reference's is [4,16].")


def test_an_empty_batch_shows_nothing(tmp_path):
    model = residual_blocks(tmp_path / "model.onnx", 1, odd=0, batch="n")
    assert opdiff.run(model, device=wrong_sigmoid, inputs={"x": X[:0]}).verdict == "inconclusive"


def test_the_report_is_about_the_sample_that_fails_in_the_devices_own_precision(tmp_path):
    """Held to float32, both are wrong, and the rounding of sample 0 is the larger error."""
    model = parsed(tmp_path, "(float[n,16] x) => (float[n,16] y) {s = Sigmoid(x) y = Neg(s)}")
    (folder := tmp_path / "samples").mkdir()
    np.save(folder / "0.npy", X - 12)
    np.save(folder / "1.npy", np.tile(X, (4096, 1)))

    def device(path, inputs):
        s = (1 / (1 + np.exp(-inputs["x"]))).astype(np.float16)
        s[100:101, 0] = 0
        return {"s": s, "y": -s}

    result = opdiff.run(model, out := tmp_path / "out", device=device, inputs={"": folder})
    assert (result.device.worst_sample, result.device.builds) == ("1.npy", 4)
    assert suspects(result) == {"Sigmoid_0"}
    assert len([*out.glob("device_run/reference/x.*")]) == 1


def test_the_outputs_of_another_sample_blame_no_operator(model, tmp_path):
    (folder := tmp_path / "samples").mkdir()
    np.save(folder / "0.npy", X)
    np.save(folder / "1.npy", -X)
    with pytest.raises(opdiff.OpdiffError, match=r"For 1\.npy, .* very outputs of 0\.npy"):
        opdiff.run(model, device=lambda path, _: sound(path, {"x": X}), inputs={"": folder})


@pytest.mark.parametrize("inputs", ["x.npy", X, {"x": X.tolist()}])
def test_inputs_of_another_type_are_refused(model, inputs):
    with pytest.raises(opdiff.OpdiffError, match="must be a dict"):
        opdiff.run(model, device=sound, inputs=inputs)


def test_a_function_that_returns_no_arrays_is_refused(model):
    with pytest.raises(opdiff.OpdiffError, match="failed: ValueError"):
        opdiff.run(model, device=changing(lambda x: [[1], [1, 2]]))


def test_a_cut_keeps_constants_and_shapes_constant(tmp_path):
    net = Builder()
    x = net.add("Sigmoid", "squash", net.add("Relu", "first", "x"))
    factor = net.add("Neg", "factor", np.float32([2]))
    x = net.add(
        "Reshape", "same", net.add("Mul", "scale", x, factor), net.add("Shape", "size", "x")
    )
    onnx.save(net.model("m", {"x": X.shape}, {x: X.shape}, opset=17), tmp_path / "m.onnx")
    smallest = opdiff.run(tmp_path / "m.onnx", device=wrong_fusion).device.smallest
    assert (smallest.nodes, [*smallest.inputs]) == (("squash", "scale"), ["first.out"])


def test_weights_in_another_file_are_watched_too(model):
    onnx.save(onnx.load(model), model, save_as_external_data=True, size_threshold=100)
    result = opdiff.run(model, device=wrong_sigmoid)
    assert (result.device.watched, suspects(result)) == ("outputs", {"squash1"})


@pytest.mark.parametrize(
    ("device", "verdict"), [(sound, "inconclusive"), (wrong_sigmoid, "diverge")]
)
def test_random_numbers_are_no_fault_and_no_agreement(tmp_path, device, verdict):
    net, seeds = Builder(), itertools.count(1)
    x = net.add("Add", "noisy", "x", net.add("RandomNormalLike", "noise", "x", seed=0.0))
    x = net.add("Sigmoid", "squash", x)
    onnx.save(net.model("m", {"x": X.shape}, {x: X.shape}, opset=17), tmp_path / "m.onnx")

    def drawing(path, inputs):
        proto = onnx.load(path)
        proto.graph.node[0].attribute[0].f = next(seeds)
        onnx.save(proto, other := str(tmp_path / "drawn.onnx"))
        return device(other, inputs)

    result = opdiff.run(tmp_path / "m.onnx", device=drawing)
    assert (result.verdict, result.device.runs) == (verdict, 3)
    assert [each.op for each in result.culprits] == ["squash"] * (verdict == "diverge")


@pytest.mark.parametrize("has_fault", [False, True])
def test_ties_excuse_only_the_samples_that_they_explain(tmp_path, has_fault):
    """The ties of sample 0 are between far classes, so that it looks worse than the fault."""
    net, folder = Builder(), tmp_path / "samples"
    x = net.add("ArgMax", "best", net.add("Exp", "scores", "x"), axis=1)
    proto = net.model("m", {"x": [64, WIDTH]}, {x: [64, 1]}, opset=17)
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    onnx.save(proto, tmp_path / "m.onnx")
    folder.mkdir()
    for number, rival in enumerate((15, 5)):
        scores = np.zeros((64, WIDTH), np.float32) + np.float32(number / 4)
        scores[:, 4], scores[0, rival] = 1, 1.0001
        np.save(folder / f"{number}.npy", scores)

    def device(path, inputs):
        x = inputs["x"].astype(np.float16).astype(np.float32)
        x[1, 5] += 2 * (has_fault and x[0, 0] > 0)
        return sound(path, {"x": x})

    result = opdiff.run(
        tmp_path / "m.onnx", device=device, precision="float16", inputs={"": folder}
    )
    expected = ("diverge", "1.npy") if has_fault else ("agree", "0.npy")
    assert (result.verdict, result.device.worst_sample) == expected


def test_the_emulator_is_watched_by_its_dumps(model):
    result = opdiff.run(model, device=EmulatedDevice(faults=[Fault("scale", "squash1")]))
    assert (result.device.watched, result.device.builds) == ("dumps", 1)
    assert "squash1" in result.culprits[0].originals


@needs_shared
def test_a_caffe_model_runs_where_the_device_takes_it():
    extra("cv2")
    run = partial(opdiff.run, TINY / "tiny.caffemodel", inputs={"": TINY / "input.npy"})
    assert run(device="emulator").verdict == "agree"
    with pytest.raises(opdiff.OpdiffError, match="cannot run a caffe model"):
        run(device="onnxruntime")


def test_a_failed_run_leaves_no_earlier_answer_and_loses_nothing(model, tmp_path):
    before, out = model.read_bytes(), tmp_path / "out"
    opdiff.run(model, out, device=sound)
    with pytest.raises(opdiff.OpdiffError, match=r"did not return sum2\.out\. It returned: y"):
        opdiff.run(model, out, device=lambda *_: {"y": X})
    assert not (out / "report.json").exists()
    assert len([*out.glob("report_*.json")]) == len([*out.glob("device_run_*/watched")]) == 1
    assert model.read_bytes() == before
