"""Everything that imports TensorFlow, which is slow to import."""

import numpy as np
import pytest

from opdiff.api.compare import compare
from opdiff.core.errors import OpdiffError
from opdiff.formats.graphs import write_graph
from opdiff.formats.runs import read_run
from opdiff.tools.capture import capture
from tests.capture.runs import arrays, assert_same_files, dump
from tests.support import DATA, extra, needs_shared

tf = extra("tensorflow")
v1 = tf.compat.v1
training_step = extra("tests.capture.training_step")

MODELS = DATA / "tensorflow"
FEED = {"x": MODELS / "frozen_input.npy"}
X = {"x": np.float32([1, -2, 3])}


def frozen(tmp_path, build):
    with tf.Graph().as_default() as graph:
        build(v1.placeholder(tf.float32, [None], "x"))
    (tmp_path / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return tmp_path / "model.pb"


@needs_shared
def test_frozen_capture_matches_tensorflows_own_tensors(tmp_path):
    capture(MODELS / "frozen.pb", tmp_path, inputs=FEED)
    assert_same_files(tmp_path, MODELS / "frozen_npy")


@needs_shared
@pytest.mark.parametrize(
    ("model", "prefix"), [("saved_model", "StatefulPartitionedCall/"), ("tiny.keras", "")]
)
def test_other_forms_of_the_model_give_the_same_tensors(tmp_path, model, prefix):
    saved = arrays(capture(MODELS / model, tmp_path, inputs=FEED).folder)
    for name in ("tiny/conv/convolution", "tiny/bn/batchnorm/add_1", "tiny/fc/BiasAdd"):
        (golden,) = MODELS.glob(f"frozen_npy/{name.replace('/', '_')}.0.*")
        np.testing.assert_allclose(saved[f"{prefix}{name}:0"], np.load(golden), 1e-5, 1e-6)


def test_a_keras_model_takes_several_named_inputs(tmp_path):
    a, b = (tf.keras.Input((3,), name=name) for name in "ba")
    tf.keras.Model({"b": a, "a": b}, tf.keras.layers.Subtract()([a, b])).save(tmp_path / "m.keras")
    feeds = {"b": np.full((1, 3), 5.0), "a": np.ones((1, 3))}
    saved = arrays(capture(tmp_path / "m.keras", tmp_path / "out", inputs=feeds).folder)
    assert saved["Identity:0"].tolist() == [[4, 4, 4]]


def test_a_random_tensor_is_named_and_drawn_once_for_all_its_readers(tmp_path):
    def build(x):
        x = noise = tf.add(x, tf.random.uniform([3], name="draw"), "noise")
        for _ in range(40):
            x = tf.negative(x)
        tf.subtract(x, noise, "zero")

    result = capture(frozen(tmp_path, build), tmp_path / "out", inputs=X)
    assert arrays(result.folder)["zero:0"].tolist() == [0, 0, 0]
    assert "draw/RandomUniform" in result.notes[0]


def test_tensorflow_1_branches_and_loops_give_what_has_a_value(tmp_path):
    def build(x):
        y = v1.cond(x[0] > 0, lambda: tf.abs(x, "taken"), lambda: tf.negative(x, "untaken"))
        _, z = v1.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * 2), [0, y])
        tf.identity(z, "result")

    v1.disable_control_flow_v2()
    try:
        model = frozen(tmp_path, build)
    finally:
        v1.enable_control_flow_v2()
    saved = arrays(capture(model, tmp_path / "out", inputs=X).folder)
    assert saved["result:0"].tolist() == [8, 16, 24]
    assert "cond/taken:0" in saved
    assert not {"cond/untaken:0", "while/mul:0"} & saved.keys()


@pytest.mark.parametrize("as_saved_model", [False, True])
def test_a_graph_cannot_write_a_file(tmp_path, as_saved_model):
    def build(x):
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "planted"), "text")]):
            return tf.abs(x)

    model = frozen(tmp_path, build)
    if as_saved_model:
        signature = tf.function(build, [tf.TensorSpec([None], name="x")], autograph=False)
        tf.saved_model.save(tf.Module(), model := tmp_path / "saved", signature)
    assert list(arrays(capture(model, tmp_path / "out", inputs=X).folder).values())[-1][1] == 2
    assert not (tmp_path / "planted").exists()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: v1.py_func(abs, [x], tf.float32), "is a PyFunc"),
        (lambda x: tf.io.read_file("file"), "is a ReadFile"),
        (lambda x: x + v1.Variable(1.0), "is not frozen"),
        (lambda x: tf.reshape(x, [2]), "cannot run it.*3 values"),
    ],
)
def test_a_graph_that_must_not_or_cannot_run_is_refused(tmp_path, build, message):
    with pytest.raises(OpdiffError, match=message):
        capture(frozen(tmp_path, build), tmp_path / "out", inputs=X)


@pytest.mark.parametrize("name", ["m.pb", "m.keras", "m.h5", "saved_model.pb"])
def test_a_damaged_model_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(b"\n\x7fcut short")
    with pytest.raises(OpdiffError, match="TensorFlow cannot load it"):
        capture(tmp_path / name, tmp_path / "out")


def step(folder, **options):
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        training_step.run(**options)
    return folder / "tf_reference"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return step(tmp_path_factory.mktemp("step"))


def test_the_documented_lines_record_inputs_old_weights_and_true_gradients(reference):
    saved = arrays(reference)
    np.testing.assert_array_equal(saved["input:0"], training_step.IMAGES)
    np.testing.assert_array_equal(saved["logits/ReadVariableOp:0"], training_step.DENSE)
    odds = np.exp(saved["flat:0"] @ training_step.DENSE)
    slope = (odds / odds.sum(1, keepdims=True) - np.eye(5)[training_step.LABELS]) / 2
    expected = saved["flat:0"].T @ slope
    np.testing.assert_allclose(saved["gradients/logits_grad/MatMul_1:0"], expected, atol=1e-5)
    assert saved["bn:0"].min() < 0
    assert not read_run(reference).notes


def test_with_the_optimiser_on_no_tensor_that_is_used_has_another_nodes_values(reference, tmp_path):
    optimised, plain = step(tmp_path, optimised=True), arrays(reference)
    shared = [(plain[name], array) for name, array in arrays(optimised).items() if name in plain]
    assert len(shared) > 10
    for expected, array in shared:
        np.testing.assert_allclose(array, expected, atol=1e-4)
    assert "optimiser was on" in read_run(optimised).notes[0]


def test_dropout_in_a_training_step_is_named(tmp_path):
    assert "dropout/random_uniform" in read_run(step(tmp_path, dropout=True)).notes[0]


FILTER_GRADIENT = "gradients/conv/Conv2D_grad/Conv2DBackpropFilter"


def test_two_recorded_steps_agree_gradients_included(reference, tmp_path):
    result = compare(step(tmp_path), reference)
    assert result.verdict == "agree"
    assert result.tensor(f"{FILTER_GRADIENT}:output:0").status == "agrees"


@pytest.mark.parametrize(("scale", "culprits"), [(1, []), (1.5, [FILTER_GRADIENT])])
def test_a_devices_float16_step_is_judged_against_it(reference, tmp_path, scale, culprits):
    """The device's dumps are the reference's own values, rounded."""
    graph, saved = read_run(reference).graph, arrays(reference)
    rounded = {name: x.astype("f2") if x.dtype.kind == "f" else x for name, x in saved.items()}
    rounded[f"{FILTER_GRADIENT}:0"] *= scale
    for op in graph.order:
        outputs = [rounded.get(f"{op.name}:{slot}") for slot in range(min(len(op.outputs), 3))]
        if outputs and op.type not in ("Const", "Identity", "Variable"):
            dump(tmp_path / "npu", op.type, op.name, outputs=outputs)
    write_graph(graph, tmp_path / "graph.json")
    result = compare(tmp_path / "npu", reference, graph=tmp_path / "graph.json")
    assert result.verdict == ("diverge" if culprits else "agree")
    assert [finding.op for finding in result.culprits] == culprits
