"""The emulator's graphs have the gaps and the nesting of ATC's."""

import json

import numpy as np
import pytest

from opdiff.core.dtypes import FLOAT32
from opdiff.core.errors import OpdiffError
from opdiff.emulation.planting import Fault
from opdiff.formats.graphs import read_graph
from tests.emulation import networks as n
from tests.support import DATA, needs_shared


def gemm(net, x):
    product = net.add(
        "Gemm", "fc", x, n.normal(8, 32), n.normal(1, 8), alpha=0.5, beta=3.0, transB=1
    )
    return net.add("Tanh", "after", product)


def norm(net, x):
    return net.add("Div", "unit", x, net.add("ReduceL2", "length", x, axes=[1]))


def varied(net, x):
    x = net.add("Conv", "conv", net.add("Transpose", "turn", x, perm=[0, 2, 1]), n.normal(8, 4, 3))
    x = net.add("Gather", "pick", net.add("LeakyRelu", "leak", x), np.array([1, 0, 5]), axis=1)
    x = net.add("Add", "bias", net.add("MatMul", "mix", x, n.normal(18, 6)), n.normal(6))
    return net.add("ReduceMean", "mean", net.add("Relu", "relu", x), axes=[1])


def habits(op):
    """How much an operator says about where it came from."""
    return (
        op.name.startswith("PartitionedCall_"),
        op.originals and len(op.originals),
        bool(op.outputs[0].origin),
    )


@needs_shared
@pytest.mark.parametrize(
    ("node", "file", "name"),
    [
        ("turn", "test.om.json", "PartitionedCall_Transpose_0_Transpose_1"),
        ("conv", "test.om.json", "PartitionedCall_Conv_52_Conv2D_12"),
        ("leak", "test.om.json", "LeakyRelu_54"),
        ("mean", "test.om.json", "PartitionedCall_ReduceMin_328_ReduceMin_181"),
        ("pick", "model.json", "PartitionedCall_Gather_1221_gatherv2_3"),
    ],
)
def test_an_operator_says_as_much_of_its_origin_as_a_real_one(node, file, name):
    emulator = n.emulated(varied, n.normal(1, 20, 4))
    real = next(
        op
        for graph in json.loads((DATA / "graphs" / file).read_text())["graph"]
        for op in graph["op"]
        if op["name"] == name
    )
    stated = {x["key"]: x["value"] for x in (*real["attr"], *real["output_desc"][0]["attr"])}
    originals = stated.get("_datadump_original_op_names")
    assert habits(emulator.graph.ops[emulator.operator(node)]) == (
        name.startswith("PartitionedCall_"),
        originals and len(originals["list"]["s"]),
        "_datadump_origin_name" in stated,
    )


@needs_shared
def test_a_fused_product_keeps_only_the_passes_as_a_real_one_does():
    real = read_graph(DATA / "graphs/test.om.json").ops["MatMul_344LeakyRelu_347"]
    op = n.emulated(varied, n.normal(1, 20, 4)).graph.ops["mixrelu"]
    assert op.originals == ("bias", "mix", "relu")
    assert op.attrs == {key: real.attrs[key] for key in ("pass_name", "pass_name_ub")}
    assert "adj_x1" not in real.attrs and op.original_types == real.original_types == ()


def test_netoutput_is_in_the_graph_but_not_dumped(tmp_path):
    n.demo().write_run(tmp_path)
    assert "Node_Output" in read_graph(tmp_path / "graph.json").ops
    assert not list(tmp_path.rglob("NetOutput.*"))


@pytest.mark.parametrize(
    ("build", "types"),
    [(gemm, ["MatMulV2", "Mul", "Add"]), (norm, ["Mul", "ReduceSumD", "Sqrt"])],
)
def test_the_pieces_of_a_node_compute_it_together(build, types):
    emulator = n.emulated(build, n.normal(4, 32), FLOAT32)
    pieces = [op for op in emulator.graph.ops.values() if op.name.startswith("PartitionedCall_")]
    assert [op.type for op in pieces] == types
    assert not any(op.outputs[0].origin for op in pieces)
    assert n.error(n.only(emulator.run().outputs), n.only(emulator.expected)) < 1e-6


def sections(folder):
    return {x["name"]: x["op"] for x in json.loads((folder / "graph.json").read_text())["graph"]}


@pytest.mark.parametrize("parts", [1, 3, 500])
def test_subgraphs_hold_every_operator_once_and_no_edge_leaves_one(tmp_path, parts):
    emulator = n.demo(subgraphs=parts)
    emulator.write_graph(tmp_path / "graph.json")
    graphs = sections(tmp_path)
    for ops in graphs.values():
        read = {edge.rpartition(":")[0] for op in ops for edge in op.get("input", ())}
        assert read <= {op["name"] for op in ops}
    names = [op["name"] for ops in graphs.values() for op in ops]
    assert all(names.count(name) == 1 for name in emulator.graph.ops)
    assert [name for op in graphs["demo"] for name in op.get("subgraph_name", ())] == [*graphs][1:]


def test_each_gear_is_a_copy_for_its_batch_size_and_only_one_runs(tmp_path):
    emulator = n.emulated(varied, n.normal(2, 20, 4), gears=(4, 1, 2))
    emulator.write_run(tmp_path)
    graphs = sections(tmp_path)
    for gear, size in enumerate((1, 2, 4)):
        suffix = f"_ascend_mbatch_batch_{gear}"
        op = next(x for x in graphs[f"Batch_{gear}"] if x["name"] == f"mix{suffix}relu{suffix}")
        assert op["output_desc"][0]["shape"]["dim"][0] == size
    dumped = n.dumped(tmp_path / "npu")
    assert {name[-1] for name in dumped if "_batch_" in name} == {"1"}
    assert dumped["ascend_mbatch_shape_data"].outputs[0].read().tolist() == [2]
    assert dumped["ascend_mbatch_shape_mapindex"].outputs[0].read() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gears": (2, 4)}, "batch of 1"),
        ({"gears": (1, 1)}, "different batch sizes"),
        ({"gears": (0, 1)}, "1 or more"),
        ({"gears": (1, 2), "subgraphs": 2}, "no gears"),
        ({"subgraphs": -1}, "positive"),
    ],
)
def test_nesting_that_cannot_be_is_refused(options, message):
    with pytest.raises(OpdiffError, match=message):
        n.demo(**options)


@pytest.mark.parametrize("kind", ["nan", "tail", "range", "overwritten"])
def test_a_fault_with_no_operator_always_changes_something(kind):
    # Ten values in a padded block of 256, beside an operator with no padding.
    def build(net, x):
        return net.add("MatMul", "fc", net.add("Exp", "exp", x), n.normal(16, 10))

    emulator = n.emulated(build, n.normal(1, 16))
    for seed in range(12):
        for fault in (Fault(kind, seed=seed), emulator.draw(seed, [kind])):
            assert emulator.run([fault]).planted[0].is_beyond_rounding


def test_a_fault_in_a_named_operator_moves_off_its_padding():
    emulator = n.demo()
    for seed in range(4):
        outcome = emulator.run([Fault("nan", "fc", variant="block", seed=seed)])
        assert np.isnan(n.only(outcome.outputs)).any()
