"""A model whose weights stay on the disk is the same model."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from opdiff.core.errors import OpdiffError
from opdiff.frameworks.onnx_model import OnnxModel

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "large": RANDOM.standard_normal((96, 96), np.float32),
    "small": np.arange(4),
    "half": RANDOM.standard_normal((128, 96)).astype(np.float16),
}


@pytest.fixture
def model():
    stored = [numpy_helper.from_array(array, name) for name, array in WEIGHTS.items()]
    stored.append(helper.make_tensor("listed", TensorProto.FLOAT, [9216], WEIGHTS["large"].ravel()))
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [96])] for name in "xy"]
    node = helper.make_node("MatMul", ["x", "large"], ["y"])
    return helper.make_model(helper.make_graph([node], "graph", *ends, stored))


@pytest.mark.parametrize("is_external", [False, True])
def test_an_outline_gives_every_weight_and_holds_no_large_one(tmp_path, model, is_external):
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=is_external)
    outline = OnnxModel.load(path, is_outline=True)
    assert sum(len(tensor.raw_data) for tensor in outline.proto.graph.initializer) == 32
    for name, array in {**WEIGHTS, "listed": WEIGHTS["large"].ravel()}.items():
        np.testing.assert_array_equal(outline.constant(name), array, strict=True)
    assert outline.whole().proto == OnnxModel.load(path).proto


def test_a_truncated_file_is_no_model(tmp_path, model):
    content = model.SerializeToString()
    for length in (0, 1, 40, len(content) // 2, len(content) - 1):
        (path := tmp_path / "model.onnx").write_bytes(content[:length])
        with pytest.raises(OpdiffError, match="ONNX"):
            OnnxModel.load(path, is_outline=True)
