import struct

import numpy as np
import pytest

from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.formats.graphs import read_graph
from opdiff.pairing.weights import weight
from tests.formats.samples import attr, dims, om_bytes, on_device, wire

VALUES = np.float16([[1, 2, 3]])


def model(*graphs):
    """Each graph has one constant, named after it, held as given."""
    desc = wire((2, 2), (3, dims(1, 3)), (4, "ND"))
    ops = {
        x: wire((1, x), (2, "Const"), (10, attr("value", (12, held))), (34, desc))
        for x, held in graphs
    }
    return wire((1, "net"), *((7, wire((1, name), (6, op))) for name, op in ops.items()))


def at(offset):
    return wire((1, wire((18, offset))))


def constants(tmp_path, content):
    (tmp_path / "m.om").write_bytes(content)
    ops = read_graph(tmp_path / "m.om").ops
    return {name: op.value and op.value.read().tolist() for name, op in ops.items()}


@pytest.mark.parametrize("wide", [False, True])
def test_a_constant_lies_among_the_weights_or_in_the_graph(tmp_path, wide):
    held = model(("a", at(4)), ("b", wire((2, (-VALUES).tobytes()))), ("beyond", at(6)))
    found = constants(tmp_path, om_bytes(held, wide, weights=bytes(4) + VALUES.tobytes()))
    assert found == {"a": [[1, 2, 3]], "b": [[-1, -2, -3]], "beyond": None}


def test_a_static_subgraph_of_a_dynamic_model_has_its_own_weights(tmp_path):
    root = model(("root", at(0)), ("static", at(0)), ("lost", at(0)))
    content = bytearray(om_bytes(root, weights=VALUES.tobytes()))
    content += om_bytes(model(("static", at(0))), weights=(2 * VALUES).tobytes())[256:]
    struct.pack_into("<I", content, 156, 2)
    assert constants(tmp_path, content) == {
        "root": [[1, 2, 3]],
        "static": [[2, 4, 6]],
        "lost": None,
    }


def test_grouped_filters_unpack_though_the_graph_dropped_their_groups():
    filters = np.random.default_rng(0).normal(size=(32, 2, 3, 3)).astype("f2")
    held = on_device(filters, "FRACTAL_Z", groups=16)._replace(groups=1)
    image = TensorInfo(origin_layout="NCHW", origin_shape=(1, 32, 8, 8))
    conv = Op("conv", "Conv2D", 0, (Port("x", 0), Port("w", 0)), (image,), (image, TensorInfo()))
    graph = Graph("", {"w": Op("w", "Const", value=held), "conv": conv})
    assert np.array_equal(weight(graph, conv, 1).read(), filters)
