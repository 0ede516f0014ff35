"""A model reads only its own files, and a remembered one only those that were recorded."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from opdiff.core.errors import OpdiffError
from opdiff.core.run import ModelFiles
from opdiff.frameworks import tensorflow_models
from opdiff.frameworks.model_files import model_files
from opdiff.frameworks.tensorflow_safety import disarm
from opdiff.replay.sources.loading import load_network
from tests.support import extra


@pytest.fixture
def tf():
    return extra("tensorflow")


def save(tf, folder, main_op=lambda weight: None):
    """y = x * weight, where the weight is 2. `main_op` makes what runs when it is loaded."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, weight = v1.placeholder(tf.float32, [2], "x"), v1.get_variable("w", initializer=2.0)
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": x * weight})
        session.run(weight.initializer)
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session, ["serve"], {"serving_default": signature}, main_op=main_op(weight)
        )
        builder.save()
    return folder


def weights(folder):
    network = load_network(model_files("tensorflow", folder, None))
    return [network.constant(x.name) for x in network.nodes.values() if x.type == "Const"]


def test_a_table_is_not_filled_from_a_file_and_assets_are_not_read(tf, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "notes.txt").write_text("no number, so reading it would fail\n")
    (home / "broken").symlink_to("nowhere")  # and so would copying this

    def fill(weight):
        table = tf.raw_ops.HashTableV2(key_dtype=tf.int64, value_dtype=tf.int64, shared_name="t")
        return tf.raw_ops.InitializeTableFromTextFileV2(
            table_handle=table, filename=str(home / "notes.txt"), key_index=-1, value_index=0
        )

    (save(tf, tmp_path / "model", fill) / "assets").symlink_to(home)
    assert weights(tmp_path / "model") == [2]


def test_variables_are_restored_only_from_the_models_own_checkpoint(tf, tmp_path):
    other = {"prefix": str(tmp_path / "other"), "tensor_names": ["w"], "shape_and_slices": [""]}
    tf.raw_ops.SaveV2(**other, tensors=[tf.constant(7.0)])

    def restore(weight):
        return weight.assign(tf.raw_ops.RestoreV2(**other, dtypes=[tf.float32])[0]).op

    assert weights(save(tf, tmp_path / "model", restore)) == [2]


def test_linked_variables_are_read_only_if_they_were_recorded(tf, tmp_path):
    model = save(tf, tmp_path / "model")
    moved = (model / "variables").rename(tmp_path / "elsewhere")
    without = model_files("tensorflow", model, None)
    (model / "variables").symlink_to(moved)
    with pytest.raises(OpdiffError, match="did not record"):
        load_network(without)
    assert weights(model) == [2]


@pytest.mark.parametrize(
    "kind",
    ["RestoreV2", "GenerateVocabRemapping", "CacheDataset", "DatasetFromGraph", "XlaCustomCall"],
)
@pytest.mark.parametrize("is_in_function", [False, True])
def test_nodes_that_could_reach_a_file_are_refused(tf, tmp_path, kind, is_in_function):
    graph = tf.compat.v1.GraphDef()
    (graph.library.function.add().node_def if is_in_function else graph.node).add(op=kind)
    with pytest.raises(OpdiffError, match=kind):
        disarm(graph, tmp_path)


def test_keras_does_not_read_weights_that_lie_in_another_file(tf, tmp_path):
    keras, h5py = extra("keras"), extra("h5py")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="d")], name="s")
    model.save(path := tmp_path / "net.h5")
    np.float32([7]).tofile(tmp_path / "other.bin")
    with h5py.File(path, "r+") as file:
        del file[name := "model_weights/d/s/d/bias"]
        file.create_dataset(name, (1,), "f4", external=[(str(tmp_path / "other.bin"), 0, 4)])
    with pytest.raises(OpdiffError, match="external"):
        tensorflow_models.load(path)


def onnx_model(path, place):
    """Its one weight lies in w.bin, and is stated at `place`."""
    weight = TensorProto(name="w", dims=[1], data_type=1, data_location=TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="w.bin")
    sparse = helper.make_sparse_tensor(weight, helper.make_tensor("i", 7, [1], [0]), [1])
    x, y = (helper.make_tensor_value_info(name, 1, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "net", [x], [y])
    model = helper.make_model(graph)
    if place == "initializer":
        model.graph.initializer.append(weight)
    elif place == "sparse":
        model.graph.sparse_initializer.append(sparse)
    elif place == "sparse constant":
        model.graph.node.append(helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        body = [helper.make_node("Constant", [], ["w"], value=weight)]
        model.functions.append(helper.make_function("own", "W", [], ["w"], body, []))
        model.graph.node.append(helper.make_node("W", [], ["w"], domain="own"))
    path.parent.mkdir()
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("place", ["initializer", "sparse", "sparse constant", "function"])
def test_onnx_weights_come_only_from_recorded_files_beside_the_model(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    np.float32([7]).tofile("w.bin")
    path = onnx_model(tmp_path / "model/net.onnx", place)
    with pytest.raises(OpdiffError, match=r"model/w\.bin"):
        load_network(ModelFiles(str(path)))
    np.float32([2]).tofile("model/w.bin")
    files = model_files("onnx", path, None)
    assert load_network(files).outputs == ["y"]
    with pytest.raises(OpdiffError, match="did not record"):
        load_network(files._replace(checksums={str(path): files.checksums[str(path)]}))


@pytest.mark.parametrize("name", ["other.onnx", "other.pb", "other.keras", "other.prototxt"])
def test_a_manifest_cannot_name_one_file_and_vouch_for_another(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(OpdiffError, match="did not record"):
        load_network(ModelFiles(str(tmp_path / name), None, {str(tmp_path / "own"): "0:0"}))
