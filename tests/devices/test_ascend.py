"""The ascend device, against stand-ins for `atc` and `acl`. No chip has run it."""

import json
import shlex
import subprocess
from contextlib import ExitStack, closing

import numpy as np
import onnx
import pytest

import opdiff
from opdiff.core.errors import OpdiffError
from opdiff.devices.ascend import Ascend, flags, toolkit
from opdiff.devices.protocol import BuildOptions, Source
from opdiff.emulation.builder import Builder
from opdiff.formats import om
from tests.devices.cann import CHIP, Toolkit
from tests.emulation.networks import f32, normal
from tests.support import DATA, needs_shared

X, GAIN = normal(1, 3, 4, 6), f32([0.5, 2, -1])
FOLDING, RECTIFYING = "ConvBatchnormFusionPass", "TbeCommonRules0FusionPass"


def expected(x):
    y = np.maximum(x * GAIN[:, None, None], 0)
    return {"y": y, "z": -y}


def assert_right(outputs, x):
    assert list(outputs) == ["y", "z"]
    for name, array in expected(x).items():
        np.testing.assert_allclose(outputs[name], array, rtol=3e-3, atol=1e-4)
        assert (outputs[name].shape, outputs[name].dtype) == (array.shape, array.dtype)


@pytest.fixture
def cann(tmp_path, monkeypatch):
    return Toolkit(tmp_path / "cann", monkeypatch)


@pytest.fixture
def model(tmp_path):
    net, ones = Builder(), np.ones(3, np.float32)
    x = net.add("Conv", "conv", "x", f32(np.eye(3))[..., None, None])
    x = net.add("BatchNormalization", "norm", x, GAIN, 0 * ones, 0 * ones, ones)
    y = net.add("Relu", "relu", x)
    z = net.add("Neg", "neg", y)
    proto = net.model("net", {"x": ["n", 3, "h", "w"]}, {y: None, z: None})
    for names in (x for node in proto.graph.node for x in (node.input, node.output)):
        names[:] = [{y: "y", z: "z"}.get(name, name) for name in names]
    proto.graph.output[0].name, proto.graph.output[1].name = "yz"
    (tmp_path / "我的 models (2)").mkdir()  # ATC takes no such path
    onnx.save(proto, path := tmp_path / "我的 models (2)/net.onnx")
    return path


def source_of(model, *samples):
    return Source(model, "onnx", tuple({"x": x.shape} for x in samples or [X]), ("y", "z"))


@pytest.fixture
def build(cann, model):
    """Builds on a new device."""

    def built(arguments="", samples=(), device=None, **options):
        device = stack.enter_context(closing(device or Ascend()))
        (folder := model.with_name(f"build{len([*model.parent.iterdir()])}")).mkdir()
        options = BuildOptions(arguments=tuple(shlex.split(arguments)), **options)
        return device.build(source_of(model, *samples), options, folder)

    with ExitStack() as stack:
        yield built


def compared(built, model, x):
    (folder := model.with_name("dumps")).mkdir()
    dumps = built.dump({"x": x}, folder)
    opdiff.capture(model, reference := model.with_name("reference"), inputs={"x": x})
    return opdiff.compare(dumps.folder, reference, dumps.graph)


def test_it_finds_the_chip_runs_dumps_and_gives_everything_back(cann, build, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    (config := model.with_name("acl.json")).write_text("the user's")
    built = build(device=(device := Ascend("1")))
    assert_right(built.run({"x": X}).outputs, X)
    assert built.passes() == [FOLDING, RECTIFYING, "ConstToAttrPass"]
    assert compared(built, model, X).verdict == "agree"
    assert_right(built.run({"x": -X}).outputs, -X)
    device.close()
    (command,) = cann.calls("atc")
    assert {f"--soc_version={CHIP}", "--input_shape=x:1,3,4,6", "--framework=5"} < set(command)
    assert cann.calls("set_device") == [[1]]
    assert (cann.calls("refused"), cann.calls("leaked")) == ([], [[]])
    assert config.read_text() == "the user's"
    assert not [*model.parent.glob("fusion_result.json"), *model.parent.glob("*.om")]


def test_a_faulty_pass_is_found_and_can_be_turned_off(cli, build, model, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULTY_PASS", RECTIFYING)
    np.save(x := model.with_name("x.npy"), X)
    out = model.with_name("结果 1")
    assert cli("run", model, "--input", x, "-out", out).code == 1
    (culprit,) = json.loads((out / "report.json").read_bytes())["culprits"]
    assert set(culprit["originals"]) == {"conv", "norm", "relu"}
    assert RECTIFYING in (out / "fusion_switch.cfg").read_text()
    mended = build(passes_off=(RECTIFYING,), keep_float32=("conv", "relu", "neg"))
    assert RECTIFYING not in mended.passes()
    np.testing.assert_allclose(mended.run({"x": X}).outputs["z"], expected(X)["z"], rtol=2e-5)


@pytest.mark.parametrize(
    ("arguments", "shapes"),
    [
        ("", [(1, 3, 4, 6), (2, 3, 5, 6)]),
        ("--input_shape x:-1,3,4,6 --dynamic_batch_size 1,2,4", [(1, 3, 4, 6), (2, 3, 4, 6)]),
        ("--input_shape=x:1,3,-1,-1 --dynamic_image_size=4,6;8,5", [(1, 3, 8, 5), (1, 3, 4, 6)]),
        (
            "--input_shape=x:-1,3,4,-1 --dynamic_dims=1,6;2,5 --input_format=ND "
            "--input_fp16_nodes=x",
            [(2, 3, 4, 5), (1, 3, 4, 6)],
        ),
    ],
    ids=["range", "batch", "image", "dims"],
)
def test_one_build_takes_several_shapes(cann, build, model, arguments, shapes):
    samples = [normal(*shape) for shape in shapes]
    built = build(arguments, samples)
    for x in samples:
        assert_right(built.run({"x": x}).outputs, x)
    result = compared(built, model, samples[1])
    assert (result.verdict, result.coverage.share) == ("agree", 1)
    with pytest.raises(OpdiffError, match=r"= 100000\. .* (is outside|is not among)"):
        built.run({"x": normal(3, 3, 4, 6) if "image" not in arguments else normal(1, 3, 2, 2)})


def test_aipp_is_fed_the_pixels(build, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    settings = (f"mean_chn_{n}: 128\nvar_reci_chn_{n}: 0.015625\n" for n in range(3))
    model.with_name("aipp.cfg").write_text(f"aipp_op {{\n{''.join(settings)}}}")
    pixels = np.random.default_rng(0).integers(0, 256, (1, 4, 6, 3), np.uint8)
    pixels.tofile("picture.bin")
    x = (f32(pixels).transpose(0, 3, 1, 2) - 128) / 64
    built = build("--insert_op_conf=aipp.cfg", device=Ascend(pixels=["picture.bin"]))
    assert_right(built.run({"x": x}).outputs, x)
    with pytest.raises(OpdiffError, match="is one picture"):
        built.run({"x": -x})
    (compiled,) = model.parent.glob("*/model.om")
    with pytest.raises(OpdiffError, match="Give them with --pixels"):
        build(device=Ascend(om=compiled)).run({"x": x})
    with pytest.raises(OpdiffError, match="takes 72 values of uint8"):
        build(device=Ascend(om=compiled, pixels=["aipp.cfg"])).run({"x": x})


def test_the_users_own_build_is_run_as_it_is_and_copies_get_its_flags(cann, build, model, tmp_path):
    (plain := tmp_path / "net.onnx").write_bytes(model.read_bytes())
    command = f"--model={plain} --framework=5 --output=mine.v2 --soc_version={CHIP}"
    command += " --input_shape=x:1,3,4,6 --precision_mode_v2=origin"
    subprocess.run([cann.atc, *command.split()], cwd=tmp_path, check=True)
    before = (mine := tmp_path / "mine.v2.om").read_bytes()
    built = build(device=(device := Ascend(om=mine)))
    assert compared(built, model, X).verdict == "agree"
    with pytest.raises(OpdiffError, match=r"\[1, 3, 6, 4\], but .* compiled for \[1, 3, 4, 6\]"):
        built.run({"x": normal(1, 3, 6, 4)})
    assert (len(cann.calls("atc")), mine.read_bytes()) == (1, before)
    part = Source(plain, "onnx", ({"inner": (2, 5), "n": ()},), ("z",), is_original=False)
    assert set(device.recipe(part, BuildOptions()).command[1:]) == {
        f"--model={plain}", "--framework=5", "--output=model", f"--soc_version={CHIP}",
        "--input_shape=inner:2,5;n:", "--precision_mode_v2=origin",
    }  # fmt: skip
    for option in ({"precision": "float32"}, {"keep_float32": ("conv",)}, {"passes_off": ("A",)}):
        with pytest.raises(OpdiffError, match="not both"):
            build(device=Ascend(om=mine), **option)
    with pytest.raises(OpdiffError, match="would replace the precision mode"):
        build("--precision_mode_v2=mixed_float16", precision="float16")
    with pytest.raises(OpdiffError, match="is not a compiled model"):
        Ascend(om=plain)


def test_each_failure_of_the_chip_is_told_in_its_own_words(build, model, monkeypatch):
    built = build(device=(device := Ascend(soc=CHIP)))
    for mode, said in {
        "crash": "ascend crashed",
        "fail": "execute = 507011. EZ9999: The aicore",
        "nothing": "wrote no dumps",
    }.items():
        monkeypatch.setenv("STAND_IN_EXECUTE", mode)
        with pytest.raises(OpdiffError, match=said):
            built.dump({"x": X}, model.parent)
    device.close()
    with pytest.raises(OpdiffError, match="set_device = 107001"):
        build(device=Ascend("7"))
    with pytest.raises(OpdiffError, match=r"(?s)atc ended with status 255.*E10001: Bad --soc"):
        build(device=Ascend(soc="310"))


def test_with_no_toolkit_it_names_the_other_devices(tmp_path, monkeypatch):
    monkeypatch.setattr(toolkit, "_INSTALLED", [tmp_path])
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(OpdiffError, match=r"`acl` was not found.*--device onnxruntime, openvino"):
        Ascend()
    (script := tmp_path / "cann/set_env.sh").parent.mkdir()
    script.touch()
    with pytest.raises(OpdiffError, match=f"Run `source {script}` first"):
        Ascend()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--output=mine", "gives ATC --output itself"),
        ("--log --input_format=ND", "`--log` is not a flag"),
        ("atc --log=info", "`atc` is not a flag"),
    ],
)
def test_flags_that_cannot_be_passed_on_are_refused(arguments, said):
    with pytest.raises(OpdiffError, match=said):
        flags.given_flags(arguments.split())


def test_a_mend_is_added_to_the_users_own_files(tmp_path, model):
    keep, switches = tmp_path / "keep.cfg", tmp_path / "switches.cfg"
    keep.write_bytes(b"\xef\xbb\xbfOpType::Relu\r\n\r\nconv")
    options = BuildOptions("bfloat16", ("neg",), passes_off=("B",))

    def completed():
        given = [f"--keep_dtype={keep}", f"--fusion_switch_file={switches}", "--precision_mode=x"]
        return flags.completed(flags.given_flags(given), source_of(model), options)

    switches.write_text("A:off\nB:on\n")
    named, files = completed()
    assert (named.get("precision_mode"), named["precision_mode_v2"]) == (None, "mixed_bfloat16")
    assert files[named["keep_dtype"]] == b"OpType::Relu\nconv\nneg\n"
    assert files[named["fusion_switch_file"]] == b"A:off\nB:off\n"
    switches.write_text('{"Switch": {"UBFusion": {"A": "off"}}}')
    assert json.loads(completed()[1]["fusion_switch.cfg"]) == {
        "Switch": {"UBFusion": {"A": "off", "B": "off"}, "GraphFusion": {"B": "off"}}
    }
    switches.write_text("{}")
    with pytest.raises(OpdiffError, match="is not a fusion switch file"):
        completed()


@needs_shared
def test_the_flags_of_a_real_build_are_read_from_it():
    recorded = flags.recorded_flags(om.command_of(str(DATA / "om/hh_om.om")))
    assert recorded == {"soc_version": "Ascend310", "input_shape": "input:100,784"}
