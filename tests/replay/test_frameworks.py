"""TensorFlow and Caffe as networks to replay and to emulate."""

import shutil
import sys

import numpy as np
import pytest

import opdiff
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Op, Port
from opdiff.core.run import ModelFiles, Run
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.foreign import load
from opdiff.emulation.planting import Fault
from opdiff.emulation.trace import evaluate
from opdiff.formats import caffemodel
from opdiff.replay.sources.loading import load_network
from opdiff.replay.sources.model import Model
from tests.capture import cnn
from tests.capture.boards import TINY
from tests.capture.runs import arrays, files
from tests.support import DATA, extra, needs_shared

STEP = DATA / "tfdbg" / "tf2.22.1-DumpingDebugHook"
TRIAL = ("run/npu", "run/reference", "run/graph.json")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def tf():
    return extra("tensorflow").compat.v1


def frozen(tf, build, shape=(2, 8)):
    with tf.Graph().as_default() as graph:
        build(tf.placeholder(tf.float32, shape, "x"))
    with open("model.pb", "wb") as file:
        file.write(graph.as_graph_def().SerializeToString())
    return "model.pb"


def culprits(*sides, **options):
    result = opdiff.compare(*sides, **options)
    assert result.verdict == ("diverge" if result.culprits else "agree")
    return [finding.op for finding in result.culprits]


@needs_shared
def test_each_node_of_a_real_step_gives_what_was_recorded(tf):
    model, recorded = load(ModelFiles(str(STEP))), arrays(STEP)
    made = {node.name: x for node, x in evaluate(model, model.network.recorded_inputs)}
    assert "gradients/resnet_model/conv2d/Conv2D_grad/Conv2DBackpropFilter" in made
    for name, outputs in made.items():
        np.testing.assert_allclose(outputs[name], recorded[f"{name}:0"], 1e-4, 1e-6, err_msg=name)


@needs_shared
def test_caffes_stand_ins_give_what_real_caffe_did():
    extra("cv2")
    model, golden = load(ModelFiles(str(TINY / "tiny.prototxt"))), files(TINY / "golden")
    for node, outputs in evaluate(model, {"data": np.load(TINY / "input.npy")}):
        for slot, array in enumerate(outputs.values()):
            spelled = node.name.replace("/", "_").replace(".", "_")
            np.testing.assert_allclose(array, golden[f"{spelled}.{slot}"], 1e-4, 1e-6)


def test_what_follows_dropout_is_judged_on_the_devices_own_numbers(tf, here):
    cnn.record_step(dropout=True)
    (here / "tf_reference").rename("device")
    cnn.record_step(dropout=True)
    assert (arrays("device")["loss:0"] != arrays("tf_reference")["loss:0"]).all()
    model = load(ModelFiles("device"))
    emulator = Emulator(model, model.network.recorded_inputs)
    for faults in ([], [Fault("scale", "gradients/block2/MaxPool_grad/MaxPoolGrad", 0.02)]):
        emulator.write_run("run", faults)
        assert culprits("run/npu", "tf_reference", "run/graph.json") == [x.op for x in faults]


def test_a_seeded_generator_need_not_draw_as_tensorflow_does(tf):
    def noisy(seed):
        return lambda x: tf.exp(x * tf.random.stateless_normal([2, 512], [seed, 0]), "y")

    opdiff.emulate(
        frozen(tf, noisy(1), (2, 512)),
        "run",
        inputs={"x": np.full((2, 512), 0.3, "f4")},
        dump="all",
    )
    model = frozen(tf, noisy(2), (2, 512))
    assert culprits("run/npu", None, "run/graph.json", model=model) == []


@pytest.mark.parametrize("faulty", [None, "dilated", "lstm"])
def test_a_keras_model_with_a_dilated_convolution_and_a_loop(tf, faulty):
    keras = extra("keras")
    keras.utils.set_random_seed(0)
    x = image = keras.Input((7, 7, 3))
    x = keras.layers.Conv2D(8, 3, 2, "same", activation="relu")(x)
    x = keras.layers.Conv2D(4, 3, padding="same", dilation_rate=2, name="dilated")(x)
    x = keras.layers.LSTM(24)(keras.layers.Reshape((4, 16))(x))
    keras.Model(image, keras.layers.Dense(16, name="lstm_head")(x), name="m").save("m.keras")
    node = {"dilated": "m/dilated/convolution", "lstm": "m/lstm_head/MatMul"}.get(faulty)
    done = opdiff.emulate("m.keras", "run", faults=[f"scale:{node}"] if node else [], dump="all")
    assert not done.broken
    assert culprits(*TRIAL, model="m.keras") == [fault.op for fault in done.planted]


def test_an_overflow_in_a_frozen_graph_is_predicted_and_mended(tf):
    model = frozen(tf, lambda x: tf.sqrt(tf.square(x * 1000, "square"), "root") / 1000)
    done = opdiff.emulate(model, "run", dump="all")
    assert (list(done.broken), done.keep) == (["truediv"], ("square", "root"))
    culprit = opdiff.compare(*TRIAL, model=model).culprits[0]
    assert (culprit.op, culprit.cause) == ("square", "overflow")
    assert "Emulation confirms" in culprit.remedy.advice
    with pytest.raises(OpdiffError, match="only on an ONNX model"):
        opdiff.emulate(model, "run", int8=True)


def test_nodes_are_found_by_a_files_spelling_and_without_folded_constants(tf):
    def build(x):
        gain = tf.exp(tf.constant(1.0, name="a/c"), "a/exp")
        tf.abs(tf.abs(tf.multiply(x, gain, "a/mul"), "b/c.d"), "b.c/d")

    model = Model(load_network(ModelFiles(frozen(tf, build))), Run("", [], False))
    assert model.values[Port("a_mul", 0)] == "a/mul"
    assert model.node("b_c_d") is None
    fused = Op("fused", "Muls", originals=("a/c", "a/exp", "a_mul"))
    assert [node.name for node in model.nodes_of(fused)] == ["a/mul"]


def test_a_debugger_node_that_would_write_a_file_is_refused(tf, here):
    urls = [(here / "written").as_uri()]
    model = frozen(
        tf, lambda x: tf.raw_ops.DebugIdentity(input=x, tensor_name="x:0", debug_urls=urls)
    )
    with pytest.raises(OpdiffError, match="DebugIdentity"):
        opdiff.emulate(model, "run")
    assert not (here / "written").exists()


def test_a_recorded_step_never_reads_a_file_again(tf, here):
    from tests.capture.training_step import record

    (here / "number").write_text("2")
    with tf.Graph().as_default():
        loss = tf.strings.to_number(tf.io.read_file("number", "read")) * tf.Variable(1.0)
        record(loss, tf.no_op(), {})
    network = load_network(ModelFiles("tf_reference"))
    with pytest.raises(OpdiffError, match="ReadFile"):
        network.run([network.nodes["read"]], {}, ["read"])


@needs_shared
def test_without_the_extra_compiled_replay_serves_and_a_note_gives_the_command(tf, monkeypatch):
    opdiff.emulate(STEP, "run", dump="all")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    for options in ({}, {"model": DATA / "tensorflow" / "frozen.pb"}):
        result = opdiff.compare("run/npu", STEP, "run/graph.json", **options)
        assert result.verdict == "agree"
        assert "model" not in {op.basis for op in result.ops}
        assert any('pip install ".[tensorflow]"' in note for note in result.notes)


def test_a_series_of_recorded_steps_is_not_forked_as_tensorflow_would_hang(tf, here, monkeypatch):
    cnn.record_step()
    (step,) = (here / "tf_reference").glob("run_*")
    for number in range(4):
        shutil.copytree(step, here / "steps" / f"run_1_{number}")
    monkeypatch.setattr("opdiff.pipeline.series._TINY_FILE", 1 << 30)
    monkeypatch.setattr("opdiff.engine.forks.can_fork", lambda: pytest.fail("it would fork"))
    shutil.copytree("steps", "copy")
    assert opdiff.compare_series("copy", "steps", "out", jobs=2).verdict == "agree"


@needs_shared
def test_a_folder_of_several_steps_asks_for_one(here):
    for number in (1, 2):
        shutil.copytree(next(STEP.glob("run_*")), here / "steps" / f"run_{number}")
    with pytest.raises(OpdiffError, match=r"several steps.*run_1"):
        opdiff.emulate("steps", "run")


def test_caffes_weights_are_given_apart_and_other_weights_are_no_agreement(here):
    extra("cv2")
    cnn.write_caffe(here)
    opdiff.emulate("deploy.prototxt", "run", weights="net.caffemodel", dump="output")
    files = {"model": "deploy.prototxt", "weights": "net.caffemodel"}
    assert culprits(*TRIAL, **files) == []
    blobs = caffemodel.read_blobs(here / "net.caffemodel")
    blobs["fc"][0] = blobs["fc"][0] * np.float32(1.01)
    (here / "net.caffemodel").write_bytes(caffemodel.encode(blobs))
    assert culprits("run/npu", None, "run/graph.json", **files) == ["fc"]
    with pytest.raises(OpdiffError, match="needs --model"):
        opdiff.compare(*TRIAL, weights="net.caffemodel")


def test_a_layer_that_opencv_refuses_leaves_the_others_running(here):
    extra("cv2")
    cnn.write_caffe(here)
    network = load_network(ModelFiles("deploy.prototxt", "net.caffemodel"))
    with pytest.raises(OpdiffError, match="layer conv1"):
        network.run([network.nodes["conv1"]], {"data": np.ones((1, 2, 4, 4), "f4")}, ["conv1"])
    result = network.run([network.nodes["relu2"]], {"sum": np.float32([[-10, 2]])}, ["relu2"])
    assert result["relu2"].tolist() == [[-1, 2]]
