"""Precision belongs to an operator, and is inferred only from evidence that others give."""

import numpy as np
import onnx
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.replay.rounding import nearest
from tests.diagnosis.runs import TIME, HandMade, NpyDevice, blamed, compared, half, model_of, normal

X = normal(32, 48)
WEIGHTS = [normal(48, 48, seed=n + 1, scale=0.15) for n in range(6)]
STEPS = {"float16": 2**-11, "bfloat16": 2**-8}
both_ways = pytest.mark.parametrize("use_model", [True, False], ids=["model", "alone"])


def folders(root, **pairs):
    """Two folders of arrays, with no graph and no model."""
    for side, name in enumerate(("npu", "cpu")):
        (root / name).mkdir()
        for n, (tensor, pair) in enumerate(pairs.items()):
            np.save(root / name / f"{tensor}.0.{TIME + n}.npy", np.float32(pair[side]))
    return opdiff.compare(root / "npu", root / "cpu", jobs=1)


def files(root, actual, reference):
    np.save(root / "a.npy", np.float32(actual))
    np.save(root / "b.npy", np.float32(reference))
    return opdiff.file_compare(root / "a.npy", root / "b.npy")


def culprits(result):
    return [each.op for each in result.culprits]


@pytest.mark.parametrize("unit", [1, 1 / 255, 1 / 256])
@pytest.mark.parametrize("level", [128, 190])
def test_a_picture_is_no_evidence_of_a_precision(tmp_path, unit, level):
    light = level + 50 * np.tanh(X)
    pair = [np.rint(gain * light) * unit for gain in (1.02, 1)]
    assert files(tmp_path, *pair).verdict == "diverge"
    assert folders(tmp_path, picture=pair, mirrored=[x[::-1] for x in pair]).verdict == "diverge"


@pytest.mark.parametrize("precision", STEPS)
@pytest.mark.parametrize("is_reference_narrow", [False, True])
def test_a_lone_output_may_show_its_own_precision(tmp_path, precision, is_reference_narrow):
    step, reference = STEPS[precision], np.tanh(X)
    actual = nearest(reference + normal(32, 48, seed=9, scale=4 * step), step)
    reference = nearest(reference, step) if is_reference_narrow else reference
    assert files(tmp_path, actual, reference).verdict == "agree"
    assert folders(tmp_path, x=(X, X), y=(actual, reference)).verdict == "agree"


@both_ways
def test_a_suspect_is_not_its_own_witness(tmp_path, use_model):
    """Relu and Transpose hand its bits on, and add no evidence."""
    net, y = Builder(), np.sin(X)
    value = net.add("Exp", "exp", net.add("Sin", "sin", "x"))
    value = net.add("Transpose", "turned", net.add("Relu", "relu", value))
    rounded = nearest(np.exp(y), 2**-8)
    device = NpyDevice(tmp_path, net, [value], X).save("sin", y).save("exp", rounded)
    device.save("relu", rounded).save("turned", rounded.T)
    assert culprits(device.compare(use_model=use_model)) == ["exp"]


def two_branches(root, step, gain):
    """One branch is narrow. The other is float32, and its last product has a gain."""
    net, results, outputs = Builder(), {}, []
    for branch, weights in (("narrow", WEIGHTS[:4]), ("wide", WEIGHTS[4:])):
        value, ours = "x", X
        for n, w in enumerate(weights):
            value = net.add("MatMul", f"{branch}{n}", value, w)
            ours = nearest(ours @ w, step) if branch == "narrow" else ours @ w * gain**n
            results[f"{branch}{n}"] = ours
        outputs.append(value)
    device = NpyDevice(root, net, outputs, X)
    for name, values in results.items():
        device.save(name, values)
    return device


@both_ways
@pytest.mark.parametrize("precision", STEPS)
@pytest.mark.parametrize(("gain", "blame"), [(1, []), (1.003, ["wide1"])])
def test_a_narrow_branch_loosens_no_other(tmp_path, use_model, precision, gain, blame):
    result = two_branches(tmp_path, STEPS[precision], gain).compare(use_model=use_model)
    assert (culprits(result), result.verdict) == (blame, "diverge" if blame else "agree")
    shown = {x.op: x.precision for x in result.tensors if x.precision}
    assert (shown["narrow3"], shown["wide1"]) == (precision, "float32")


def test_one_product_in_bfloat16_cannot_vouch_for_itself(tmp_path):
    net, y = Builder(), nearest(X, 2**-8) @ nearest(WEIGHTS[0], 2**-8)
    output = net.add("Tanh", "tanh", net.add("MatMul", "fc", "x", WEIGHTS[0]))
    device = NpyDevice(tmp_path, net, [output], X).save("fc", y).save("tanh", np.tanh(y))
    assert device.compare().verdict == "inconclusive"
    assert device.compare(precision="bfloat16").verdict == "agree"


def test_tf32_loosens_only_what_follows_a_product(tmp_path):
    net = Builder()
    outputs = [net.add("MatMul", "fc", "x", WEIGHTS[0]), net.add("Sin", "sin", "x")]
    device = NpyDevice(tmp_path, net, outputs, X).save("sin", np.sin(X))
    result = device.save("fc", nearest(X, 2**-11) @ nearest(WEIGHTS[0], 2**-11)).compare()
    tolerances = {x.op: x.tolerance for x in result.tensors}
    assert (result.verdict, tolerances["fc"], tolerances["sin"]) == ("agree", 0.03, 0.002)


@pytest.mark.parametrize("kind", ["Tanh", "Custom"])
@pytest.mark.parametrize(("gain", "blame"), [(1, []), (1.004, ["late"])])
def test_one_float16_tensor_does_not_loosen_a_later_operator(tmp_path, kind, gain, blame):
    x = half(X)[0].astype("f4")  # so that no error is inherited
    run = HandMade(tmp_path).add("x", "Data", [], half(x)).add("cast", "Cast", ["x"], (x, x))
    run.add("late", kind, ["cast"], (np.tanh(x) * np.float32(gain), np.tanh(x)))
    assert culprits(run.compare(jobs=1)) == blame


@pytest.mark.parametrize(("gain", "blame"), [(1, []), (1.15, ["late"])])
def test_a_layer_with_int8_weights_does_not_loosen_a_later_one(tmp_path, gain, blame):
    """The reference has float weights, so the layer's own loss is real."""
    step = np.abs(WEIGHTS[0]).max() / 127
    weights = np.rint(WEIGHTS[0] / step) * step
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    run.add("weights", "DequantizeLinear", [], (np.float16(weights), None), dumped=False)
    ours, theirs = X @ weights, X @ WEIGHTS[0]
    run.add("fc", "Custom", ["x", "weights"], (np.float16(ours), theirs), with_inputs=False)
    ours, theirs = np.tanh(ours), np.tanh(theirs)
    run.add("tanh", "Tanh", ["fc"], (np.float16(ours), theirs))
    run.add("late", "Custom", ["tanh"], (np.float16(ours * gain), theirs))
    run.add("last", "Custom", ["late"], (np.float16(ours), theirs))
    assert culprits(run.compare(jobs=1)) == blame


@pytest.mark.parametrize(("size", "verdict"), [(0.001, "agree"), (0.06, "diverge")])
def test_int8_weights_on_both_sides_loosen_nothing(tmp_path, size, verdict):
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    run.add("weights", "DequantizeLinear", [], half(WEIGHTS[0]))
    noisy = X + normal(32, 48, seed=7, scale=size)
    result = run.add("fc", "Custom", ["x", "weights"], (np.float16(noisy), X)).compare(jobs=1)
    assert result.verdict == verdict


def quantised_folder(root, as_codes, faulty=None):
    net, value, ours, results = Builder(), "x", X, {}
    for n, w in enumerate(WEIGHTS[:4]):
        value = net.add("Tanh", f"tanh{n}", net.add("MatMul", f"fc{n}", value, w))
        step = np.abs(w).max() / 127
        codes = np.rint(127 * np.tanh(ours @ (np.rint(w / step) * step)))
        if n == faulty:
            codes[:, -8:] = 0
        ours = np.float32(codes / 127)
        results[f"tanh{n}"] = np.int8(codes) if as_codes else ours
    device = NpyDevice(root, net, [value], X)
    for name, values in results.items():
        device.save(name, values)
    return device


@both_ways
@pytest.mark.parametrize("as_codes", [True, False], ids=["codes", "values"])
def test_a_quantised_folder_beside_a_capture(tmp_path, use_model, as_codes):
    healthy = quantised_folder(tmp_path / "healthy", as_codes).compare(use_model=use_model)
    assert healthy.verdict == "agree"
    faulty = quantised_folder(tmp_path / "faulty", as_codes, 2).compare(use_model=use_model)
    assert blamed(faulty)[0][0] == "tanh2"


@pytest.mark.parametrize(("gain", "blame"), [(1, []), (1.004, ["aten.tanh"])])
def test_check_judges_float32_as_such_after_a_bfloat16_tensor(gain, blame):
    from tests.pytorch.models import Device, aten, torch

    with Device(aten.tanh, lambda y: y * gain), opdiff.check() as run:
        torch.from_numpy(X).bfloat16().sin().float().tanh()
    assert [each.op_type for each in run.result.culprits] == blame


def test_emulate_judges_a_node_that_is_kept_wide_in_float32(tmp_path):
    net = Builder()
    output = net.add("Sin", "wide", net.add("MatMul", "fc", "x", WEIGHTS[0]))
    onnx.save(model_of(net, [output], {"x": X}), tmp_path / "model.onnx")
    (tmp_path / "keep.cfg").write_text("wide\n")
    options = {"inputs": {"x": X}, "keep_dtype": tmp_path / "keep.cfg", "dump": "all"}
    opdiff.emulate(tmp_path / "model.onnx", tmp_path / "run", **options)
    result = compared(tmp_path / "run")
    floors = {x.op: x.floor for x in result.tensors if x.direction == "output"}
    assert result.verdict == "agree" and floors["wide"] < floors["fc"] / 10
