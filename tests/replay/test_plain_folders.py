"""Folders of `.npy` files, whose names have lost their slashes and which hold no dataflow."""

import numpy as np
import pytest

import opdiff
from opdiff.formats import names
from tests.support import extra

onnx = extra("onnx")
NODES = {"/a/Tanh": np.tanh, "/b/Exp": np.exp, "/c/Neg": np.negative}
X = np.random.default_rng(0).normal(size=(16, 64)).astype("f4")


def folder(path, faulty=None):
    path.mkdir()
    np.save(path / names.reference_name("x", 0, 1), value := X)
    # In reverse, so that the files' order says nothing of the dataflow.
    for time, (name, function) in zip((4, 3, 2), NODES.items(), strict=True):
        value = function(value) * np.float32(1.01 if name == faulty else 1)
        np.save(path / names.reference_name(name, 0, time), value)
    return path


@pytest.mark.parametrize("faulty", [None, *NODES])
def test_the_model_gives_the_dataflow_and_the_true_names(tmp_path, faulty):
    make, values = onnx.helper, ["x", "a", "b", "c"]
    nodes = [make.make_node(x[3:], [values[k]], [values[k + 1]], x) for k, x in enumerate(NODES)]
    ends = ([make.make_tensor_value_info(x, 1, X.shape)] for x in "xc")
    model = make.make_model(
        make.make_graph(nodes, "g", *ends), opset_imports=[make.make_opsetid("", 17)], ir_version=8
    )
    onnx.save(model, tmp_path / "m.onnx")
    runs = folder(tmp_path / "ours", faulty), folder(tmp_path / "theirs")
    result = opdiff.compare(*runs, model=tmp_path / "m.onnx", jobs=1)
    assert [culprit.op for culprit in result.culprits] == [faulty] * bool(faulty)
    assert [(op.name, op.basis) for op in result.ops[1:]] == [(name, "model") for name in NODES]
