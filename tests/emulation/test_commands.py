import numpy as np
import onnx
import pytest

from opdiff.api.emulate import emulate
from opdiff.emulation.emulator import Emulator
from opdiff.frameworks.onnx_model import OnnxModel
from tests.emulation import networks as n

X = n.normal(4, 32)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(build, x=X):
    onnx.save(n.model_of(build, x), "m.onnx")
    np.save("x.npy", x)


def large_layer_norm(net, x):
    x = net.add("Mul", "grow", net.add("Tanh", "before", x), n.f32(2000))
    return net.add("Tanh", "after", n.spelled_layer_norm(net, x))


def test_the_demo_catches_its_fault_twice_running(cli, tmp_path):
    for _ in range(2):
        done = cli("demo")
        assert done.code == 0 and "was caught" in done.out and "\nFIXED" in done.out
    names = {path.name for path in (tmp_path / "opdiff-demo").iterdir()}
    assert {"model.onnx", "input.npy", "npu", "reference", "graph.json"} <= names


def test_the_healthy_demo_agrees(cli):
    assert cli("demo", "--healthy").code == 0


def test_a_sound_model_needs_no_file(cli, tmp_path):
    save(n.spelled_layer_norm)
    done = cli("emulate", "m.onnx")
    assert done.code == 0 and "Input x [4,32] was random" in done.out
    assert not (tmp_path / "opdiff-emulate").exists()


@pytest.mark.parametrize("overflow", ["saturate", "inf"])
def test_the_overflowing_chain_and_no_more_is_kept(cli, tmp_path, overflow):
    save(large_layer_norm)
    done = cli("emulate", "m.onnx", "--input", "x=x.npy", "--overflow", overflow, "-out", "o")
    assert done.code == 1 and "random" not in done.out
    keep = (tmp_path / "o" / "keep_dtype.cfg").read_text().splitlines()
    assert keep == ["pow", "var", "eps", "sqrt"]
    mended = Emulator(OnnxModel.load("m.onnx"), {"x": X}, fusion="basic", keep=keep)
    assert n.error(n.only(mended.run().outputs), n.only(mended.expected)) < 2e-3


def test_bfloat16_has_the_range_for_it():
    save(large_layer_norm)
    assert not emulate("m.onnx", precision="bfloat16").broken


def test_cancellation_is_mended_though_nothing_is_out_of_range():
    def build(net, x):
        x = net.add("Add", "up", net.add("Tanh", "before", x), n.f32(2000))
        return net.add("Tanh", "after", net.add("Sub", "down", x, n.f32(2000)))

    save(build)
    result = emulate("m.onnx")
    assert (result.keep, result.out_of_range) == (("up", "down"), {})


def test_a_saturated_mask_is_listed_but_breaks_nothing():
    mask = np.where(np.arange(32) < 20, 0, -3e38).astype(np.float32)
    save(lambda net, x: net.add("Softmax", "softmax", net.add("Add", "mask", x, mask)))
    result = emulate("m.onnx")
    assert not result.broken and "mask" in result.out_of_range


def test_dumps_with_a_fault_stand_in_for_a_device(cli):
    save(n.spelled_layer_norm)
    done = cli("emulate", "m.onnx", "--fault", "scale:div", "-out", "run")
    assert done.code == 0 and "Planted scale (gain) in div" in done.out
    flags = ("-m", "run/npu", "-g", "run/reference", "-f", "run/graph.json", "-out", "result")
    assert cli("compare", *flags).code == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fault", "scale:dvi"], "cannot be planted in dvi"),
        (["--dump", "-out", "."], "holds the model"),
        (["--input", "y=x.npy"], "has no input named y"),
        (["--seed", "-1"], "negative"),
    ],
)
def test_bad_flags_are_explained_and_nothing_is_written(cli, tmp_path, flags, message):
    save(n.spelled_layer_norm)
    done = cli("emulate", "m.onnx", *flags)
    assert done.code == 2 and message in done.err
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", "x.npy"}


def test_inputs_that_give_nan_in_float32_predict_nothing(cli):
    save(lambda net, x: net.add("Sqrt", "sqrt", x))
    done = cli("emulate", "m.onnx")
    assert done.code == 2 and "NaN even in float32" in done.err
