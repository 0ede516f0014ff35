import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import parser

from opdiff.core.errors import OpdiffError
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import reads
from tests.emulation.networks import f32, model_of, normal

HEADER = '<ir_version: 8, opset_import: ["" : 15, "local" : 1]>\n'
BRANCHING = """
g (float[n, 2] x, bool c) => (float[n, 2] z) <float[2] w = {1, 2}> {
    z = If (c) <then_branch = t () => (float[n, 2] a) { a = Add (y, w) },
                else_branch = e () => (float[n, 2] b) { b = Neg (y) }>
    y = local.Twice (x)
}
<domain: "local", opset_import: ["" : 15]>
Twice (p) => (q) { q = Add (p, p) }
"""


def parsed(text):
    return OnnxModel(parser.parse_model(HEADER + text))


def test_unnamed_nodes_share_one_counter_and_repeated_names_are_made_unique():
    graph = "g (float[1] x) => (float[1] d) { a = Relu(x) b = Neg(a) c = Abs(b) d = Neg(c) }"
    proto = parser.parse_model(HEADER + graph)
    proto.graph.node[1].name = proto.graph.node[3].name = "n"
    model = OnnxModel(proto)
    assert [node.name for node in model.nodes] == ["Relu_0", "n", "Abs_1", "n_1"]
    assert model.producers["c"] == ("Abs_1", 0)


def test_values_captured_by_a_branch_order_the_nodes():
    model = parsed(BRANCHING)
    assert [node.op_type for node in model.nodes] == ["Twice", "If"]
    assert reads(model.nodes[1]) == ["c", "y", "w"]
    assert model.inputs[0] == ("x", np.float32, ("n", 2))


def test_a_submodel_keeps_captured_constants_and_local_functions():
    model, feeds = parsed(BRANCHING), {"x": f32([[1, 1]]), "c": np.array(True)}
    proto = model.submodel(model.nodes, feeds)
    onnx.checker.check_model(proto)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert session.run(None, feeds)[0].tolist() == [[3, 4]]
    assert model.run(model.nodes[1:], {**feeds, "y": f32([[5, 5]])})["z"].tolist() == [[6, 7]]


@pytest.mark.parametrize(
    ("body", "message"), [("y = Add (x, q)", "nothing produces q"), ("y = Add (x, y)", "itself")]
)
def test_a_broken_dataflow_is_refused(body, message):
    with pytest.raises(OpdiffError, match=message):
        parsed(f"g (float[1] x) => (float[1] y) {{ {body} }}")


@pytest.mark.parametrize("content", [b"", b"not a model", b"\x08\x08:\xff\x01"])
def test_other_files_are_refused_by_name(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(OpdiffError, match=r"m\.onnx: is not an ONNX model"):
        OnnxModel.load(tmp_path / "m.onnx")


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    proto = model_of(lambda net, x: net.add("Add", "add", x, normal(512)), normal(512))
    onnx.save(proto, path, save_as_external_data=True, location="weights")
    return path


def test_external_weights_are_read(external):
    assert np.array_equal(OnnxModel.load(external).constant("add.1"), normal(512))


def test_truncated_external_weights_are_refused(external):
    (external.parent / "weights").write_bytes(b"1234")
    with pytest.raises(OpdiffError, match="too short"):
        OnnxModel.load(external)


def test_weights_outside_the_models_folder_are_refused(external, tmp_path):
    (external.parent / "weights").rename(tmp_path / "weights")
    proto = onnx.load(external, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "../weights"
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(OpdiffError, match="outside the model's folder"):
        OnnxModel.load(external)
