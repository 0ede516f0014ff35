import csv

import numpy as np
import onnx
import onnxruntime
import pytest

from opdiff.emulation.builder import Builder
from opdiff.emulation.emulator import Emulator
from opdiff.formats.runs import find_runs, read_run
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.tools.capture import capture
from tests.capture.runs import arrays
from tests.support import needs_shared, vendor

X = np.random.default_rng(0).normal(size=(2, 3, 6, 6)).astype("f4")
KERNEL = np.random.default_rng(1).normal(size=(16, 3, 3, 3)).astype("f4")


def parsed(tmp_path, text):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    onnx.save(onnx.parser.parse_model(header + text), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def convnet(tmp_path):
    build = Builder()
    conv = build.add("Conv", "block/conv.1", "x", KERNEL)
    y = build.add("Tanh", "long" * 80, build.add("Relu", "block/relu", conv))
    model = build.model("net", {"x": ["N", 3, 6, 6]}, {y: ["N", 16, 4, 4]})
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, size_threshold=0)
    return tmp_path / "net.onnx"


def test_a_dynamic_model_with_external_weights_gives_every_tensor(cli, convnet, tmp_path):
    X.tofile(tmp_path / "x.bin")
    done = cli("capture", convnet, "--input", f"x={tmp_path}/x.bin", "-out", tmp_path / "out")
    assert done.code == 0 and "x [2,3,6,6]" in done.out
    windows = np.lib.stride_tricks.sliding_window_view(X, (3, 3), (2, 3))
    conv = np.einsum("nchwij,ocij->nohw", windows, KERNEL)
    saved = arrays(tmp_path / "out")
    assert list(saved) == ["x:0", "block/conv.1:0", "block/relu:0", "long" * 80 + ":0"]
    for found, expected in zip(
        saved.values(), [X, conv, conv.clip(0), np.tanh(conv.clip(0))], strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_unnamed_nodes_branches_and_sequences_match_a_whole_run(tmp_path):
    model = parsed(
        tmp_path,
        """net (float[4] x, bool go) => (float[2] y) {
          a, b = Split(x)
          both = SequenceConstruct(a, b)
          one = Constant<value = int64 {1}>()
          last = SequenceAt(both, one)
          y = If(go) <then_branch = t () => (float[2] p) { p = Add(a, last) },
                      else_branch = e () => (float[2] q) { q = Neg(b) }>
        }""",
    )
    feeds = {"x": np.float32([1, 2, 4, 8]), "go": np.array(True)}
    result = capture(model, tmp_path / "out", inputs=feeds)
    saved = arrays(result.folder)
    assert saved["Split_0:1"].tolist() == [4, 8]
    assert (
        saved["If_4:0"].tolist() == onnxruntime.InferenceSession(model).run(None, feeds)[0].tolist()
    )
    assert not read_run(result.folder).find("SequenceConstruct_1").outputs[0].damaged
    assert not result.notes


def test_random_operators_are_named_and_idle_dropout_is_not(tmp_path):
    model = parsed(
        tmp_path,
        """net (float[4] x) => (float[4] y) <float half = {0.5}, bool yes = {1}, bool no = {0}> {
          a = Dropout(x, half, no)
          b = Dropout(a, half, yes)
          y = RandomUniformLike(b)
        }""",
    )
    result = capture(model, tmp_path / "out", inputs={"x": np.ones(4)})
    assert "ran: Dropout_1, RandomUniformLike_2." in read_run(result.folder).notes[0]


def test_a_tensor_is_held_only_until_its_last_consumer_has_run(tmp_path):
    build, value = Builder(), "x"
    for number in range(40):
        value = build.add("Neg", f"n{number}", value)
    onnx.save(build.model("net", {"x": ["N"]}, {value: ["N"]}), tmp_path / "net.onnx")
    most = []
    run = OnnxModel.run

    def counting(model, nodes, feeds):
        most.append(len(feeds))
        return run(model, nodes, feeds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OnnxModel, "run", counting)
        capture(tmp_path / "net.onnx", tmp_path / "out", inputs={"x": np.ones(4)})
    assert most == [1] * 40


@pytest.mark.parametrize(
    ("name", "message"),
    [("m.om", "expected the original model"), ("m.onnx", "is not an ONNX model")],
)
def test_a_wrong_model_file_is_refused_and_nothing_is_written(cli, tmp_path, name, message):
    (tmp_path / name).write_bytes(b"IMOD")
    done = cli("capture", tmp_path / name, "-out", tmp_path / "out")
    assert done.code == 2 and message in done.err
    assert not (tmp_path / "out").exists()


@pytest.fixture
def captured_from_device(convnet, tmp_path):
    Emulator(OnnxModel.load(convnet), {"x": X}, fusion="off").write_run(tmp_path / "run")
    capture(convnet, tmp_path / "out", inputs_from=tmp_path / "run/npu")
    return find_runs(tmp_path / "run/npu")[0], tmp_path / "out", tmp_path / "run/graph.json"


def test_a_reference_from_the_devices_inputs_says_so(captured_from_device):
    assert read_run(captured_from_device[1]).inputs_from_device
    np.testing.assert_array_equal(arrays(captured_from_device[1])["x:0"], X)


@needs_shared
def test_the_vendor_tool_pairs_a_capture_even_where_names_are_too_long(
    captured_from_device, tmp_path
):
    dumps, reference, graph = captured_from_device
    vendor("compare", "-m", dumps, "-g", reference, "-f", graph, "-out", tmp_path)
    with next(tmp_path.glob("result_*.csv")).open() as file:
        cosines = {row["TensorIndex"]: row["CosineSimilarity"] for row in csv.DictReader(file)}
    for name in ("block/conv.1", "block/relu", "long" * 80):
        assert float(cosines[f"{name}:output:0"]) > 0.9999


def test_reused_memory_changes_no_result_that_is_still_being_written(tmp_path):
    steps = "\n".join(f"v{n + 1} = Add(v{n}, v0)" for n in range(12))
    model = parsed(tmp_path, f"net (float[N] v0) => (float[N] v12) {{ {steps} }}")
    values = np.arange(1 << 19, dtype=np.float32)
    capture(model, tmp_path / "out", inputs={"v0": values}, reuse_memory=True)
    saved = arrays(tmp_path / "out").values()
    assert len(saved) == 13
    for count, found in enumerate(saved, 1):
        np.testing.assert_array_equal(found, count * values)
