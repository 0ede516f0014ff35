"""Is the device right? Codes against both kinds of reference, with and without replay."""

import numpy as np
import pytest
from onnx import helper

import opdiff
from opdiff.emulation import recording
from opdiff.emulation.builder import Builder
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import attributes
from tests.emulation import networks as n
from tests.support import extra

LAYER = "conv2conv2.dequantrelu2conv3.quant"
WAYS = {
    "codes": ("quantised_reference", {}),
    "codes and model": ("quantised_reference", {"model": "quantised.onnx"}),
    "floats": ("reference", {"quant_rules": "quant.json"}),
    "floats and model": ("reference", {"quant_rules": "quant.json", "model": "model.onnx"}),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, device = tmp_path_factory.mktemp("int8"), n.demo(int8=True)
    device.write_run(folder)
    return folder, device


def compared(run, way, dumps=None, **more):
    folder, (reference, files) = run[0], WAYS[way]
    files = {name: folder / file for name, file in files.items()} | more
    return opdiff.compare(
        dumps or folder / "npu", folder / reference, folder / "graph.json", **files
    )


class Changed:
    op, at_input = LAYER, False

    def __init__(self, change):
        self.change = change

    def __call__(self, device, step, inputs, sound):
        codes = self.change(sound.values + np.float32(128))
        return (np.rint(codes).clip(0, 255) - 128).astype(np.int8)


def dumped(run, folder, fault, mode):
    device = run[1]
    target = recording.step_folder(folder, device.graph)
    list(recording.dumping(device.device.run([fault]), target, mode, device.graph.ops))
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_run_agrees_and_every_operator_is_replayed(run, way):
    result = compared(run, way)
    assert (result.verdict, result.coverage.share) == ("agree", 1)
    assert {"growth", "tolerance"}.isdisjoint(result.certainty.checked)
    codes = result.tensor(f"{LAYER}:output:0")
    assert codes.actual.dtype == "int8" and 0 < codes.error < 0.03


@pytest.mark.parametrize("way", WAYS)
def test_zeroed_channels_are_found_in_codes(run, tmp_path, way):
    fault = Changed(lambda x: x * (np.arange(x.shape[1]) % 4 > 0)[:, None, None])
    result = compared(run, way, dumped(run, tmp_path, fault, "output"))
    assert [each.op for each in result.culprits] == [LAYER]


@pytest.mark.parametrize(("way", "mode"), [("codes", "all"), ("codes and model", "output")])
def test_replay_finds_an_error_of_three_steps(run, tmp_path, way, mode):
    noise = 3 * np.sign(n.normal(1, 1, 16, 16))
    result = compared(run, way, dumped(run, tmp_path, Changed(lambda x: x + noise), mode))
    assert [(each.op, each.replayed) for each in result.culprits] == [(LAYER, True)]


def test_a_fitted_scale_is_owned_up_to_and_the_record_shows_the_gain(run, tmp_path):
    folder, device = run
    dumps = dumped(run, tmp_path / "npu", Changed(lambda x: x * 0.7), "output")
    sides = dumps, folder / "reference", folder / "graph.json"
    fitted = opdiff.compare(*sides)
    assert any("fitted" in note for note in fitted.notes)
    assert LAYER in (fitted.culprits[0].op, *fitted.culprits[0].span)
    scale = attributes(device.quantised.model.by_name["conv3.quant"])["scale"]
    text = (
        f'\ufeffrecord {{\r\n key: "conv3"\r\n value {{ scale_d: {1 / scale} offset_d: -128 }} }}'
    )
    (tmp_path / "record.txt").write_text(text, "utf-8")
    first = opdiff.compare(*sides, quant_record=tmp_path / "record.txt").culprits[0]
    assert (first.op, first.cause) == (LAYER, "scale")


@pytest.mark.parametrize("text", ["", 'record { key: "a" value { scale_d: 0 } }'])
def test_a_bad_record_is_refused(run, tmp_path, text):
    (tmp_path / "record.txt").write_text(text)
    with pytest.raises(opdiff.OpdiffError, match=r"record\.txt.*scale_d"):
        compared(run, "floats", quant_record=tmp_path / "record.txt")


def test_amct_operators_give_the_values_worked_out_by_hand():
    net, steps = Builder(), np.array([0.5, 0.25], np.float32).view(np.uint32).astype(np.uint64)
    codes = net.add("AscendQuant", "c.quant", "x", scale=2.0, offset=-128.0, dst_type="INT8")
    weights = np.array([[1, 1, 1], [0, 0, -2]], np.int8).reshape(2, 1, 1, 3)
    sums = net.add("Conv", "c", codes, weights, np.array([10, 0], np.int32), pads=[0, 1, 0, 1])
    y = net.add("AscendDequant", "c.dequant", sums, steps)
    model = OnnxModel(net.model("m", {"x": (1, 1, 1, 2)}, {y: None}))
    found = model.run(model.nodes, {"x": n.f32([[[[1.3, 500]]]])})
    assert found[codes].ravel().tolist() == [-125, 127]
    assert found[y].ravel().tolist() == [134, 134, -127.5, 0]  # padding is the value 0
    wide = helper.make_node(
        "AscendQuant", ["x"], ["y"], "c.quant", scale=2.0, offset=0.0, dst_type="INT16"
    )
    assert model.run([wide], {"x": n.f32([500, 1e9])})["y"].tolist() == [1000, 32767]


def test_amct_undoes_its_quantiser_and_pools_its_codes():
    net, step = Builder(), np.float32([0.01]).view(np.uint32).astype(np.uint64)
    codes = net.add("AscendQuant", "p.quant", "x", scale=100.0, offset=-128.0)
    undone = net.add("AscendAntiQuant", "p.anti_quant", codes, scale=0.01, offset=-128.0)
    padded = net.add("Pad", "p_pad", codes, np.array([0, 0, 0, 1, 0, 0, 0, 0]))
    means = net.add("AveragePool", "p", padded, kernel_shape=[1, 2])
    pooled = net.add("AscendDequant", "p.dequant", means, step)
    model = OnnxModel(net.model("m", {"x": (1, 1, 1, 2)}, {undone: None, pooled: None}))
    found = model.run(model.nodes, {"x": n.f32([[[[1.62, 0.053]]]])})
    assert found[padded].ravel().tolist() == [-128, 34, -123]
    assert found[undone].ravel().tolist() == pytest.approx([1.62, 0.05])
    assert found[pooled].ravel().tolist() == pytest.approx([0.81, 0.835])


def folders(tmp_path, actual):
    """Four tensors, whose device values are `actual(reference, number)`."""
    for side in ("npu", "reference"):
        (tmp_path / side).mkdir()
    for number in range(4):
        x = n.normal(32, 64, seed=number)
        for side, values in (("npu", actual(x, number)), ("reference", x)):
            np.save(tmp_path / side / f"t{number}.0.{1700000000000000 + number}.npy", values)
    return opdiff.compare(tmp_path / "npu", tmp_path / "reference")


@pytest.mark.parametrize(
    "held",
    [
        lambda x: np.rint(x * 30) / np.float32(30),
        lambda x: np.rint(x * 25 + 9).astype(np.int8),
        lambda x: np.rint(x * 5000).astype(np.int16),
    ],
)
@pytest.mark.parametrize("is_faulty", [False, True])
def test_bare_folders_of_quantised_values_are_recognised(tmp_path, held, is_faulty):
    def actual(x, number):
        return held(x * (np.arange(64) >= 16 * (is_faulty and number == 2)).astype("f4"))

    result = folders(tmp_path, actual)
    assert [each.op for each in result.culprits] == ["t2"] * is_faulty
    assert result.verdict == ("diverge" if is_faulty else "agree")


def test_one_coarse_tensor_does_not_make_a_run_quantised(tmp_path):
    noise = 1 + n.normal(32, 64, seed=9) / 10_000
    result = folders(
        tmp_path, lambda x, k: np.rint(x * 30) / np.float32(30) if k == 2 else x * noise
    )
    assert [each.op for each in result.culprits] == ["t2"]


def test_a_model_from_onnxruntimes_quantiser_is_healthy_and_its_fault_is_found(tmp_path):
    quantised = extra("benchmarks.diagnosis.quantised")
    device = quantised.prepared("demo", "onnxruntime", 0, tmp_path)
    assert {x["verdict"] for x in quantised.answers(device, [], tmp_path).values()} == {"agree"}
    fault = quantised.Fault(device.operator("conv3"), "tail", np.random.default_rng(0))
    found = quantised.answers(device, [fault], tmp_path)
    assert found["quantised model"]["blamed"] == found["float model"]["blamed"] == [fault.op]
