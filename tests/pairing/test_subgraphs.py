"""The dataflow through calls, branches, gears and loops, and nodes that ATC expanded."""

from itertools import pairwise

import numpy as np
import pytest

from opdiff.core.graph import Graph, Op, Port
from opdiff.formats.graphs import read_graph
from opdiff.pairing.groups import number_groups
from opdiff.pairing.origins import Origins
from tests.pairing.networks import paired, values
from tests.support import DATA, needs_shared

X = values(0)


def entry(net, body, slot, value, dumped=False):
    attrs = {"_parent_node_index": slot}
    return net.op(
        f"{body}_in{slot}", "Data", (), [value], subgraph=body, attrs=attrs, dumped=dumped
    )


def leave(net, body, *results):
    return net.op(f"{body}_out", "NetOutput", results, subgraph=body, dumped=False)


def blamed(result):
    return [culprit.op for culprit in result.culprits]


@needs_shared
def test_a_real_dynamic_model_has_one_result_and_edges_across_its_parts():
    graph = read_graph(DATA / "graphs/ge_proto_subgraphs_Build.txt")
    assert graph.outputs == [Port("GatherV2", 0)]
    sources = [port.op for name in ("Unique", "GatherV2") for port in graph.ops[name].inputs]
    assert sources == ["Variable", "Unique", "GatherV2/indices", "GatherV2/axis"]


@pytest.mark.parametrize("dumped", [False, True], ids=["bare", "with its Data dumped"])
def test_error_that_enters_a_subgraph_is_not_blamed_on_its_first_operator(net, dumped):
    wrong = 1.5 * np.abs(X)
    net.data().op("a", "Abs", ["x"], [wrong]).golden("a", np.abs(X))
    net.op("call", "PartitionedCall", ["a"], [-wrong], subgraphs=("sub",), dumped=False)
    entry(net, "sub", 0, wrong, dumped).op("b", "Custom", ["sub_in0"], [-wrong], subgraph="sub")
    leave(net, "sub", "b").op("c", "Custom", ["call"], [wrong])
    result = net.golden("b", -np.abs(X)).golden("c", np.abs(X)).compare()
    assert blamed(result) == ["a"]
    assert paired(result)["c:input:0"] == "b:0"


def test_the_gear_that_ran_pairs_under_the_models_names(net):
    case, gears = "ascend_mbatch_shape_case", ("Batch_0", "Batch_1")
    net.data().op("ascend_mbatch_shape_data", "Data", (), [np.int32([1])])
    net.op(case, "Case", ["ascend_mbatch_shape_data", "x"], [X], subgraphs=gears, dumped=False)
    for k, body in enumerate(gears):
        a, b = (f"{name}_ascend_mbatch_batch_{k}" for name in "ab")
        entry(net, body, 1, X).op(a, "Abs", [f"{body}_in1"], [np.abs(X)], subgraph=body, dumped=k)
        fused = {"originals": (f"n_ascend_mbatch_batch_{k}", b), "origins": [b]}
        leave(net.op(b, "Neg", [a], [-np.abs(X)], subgraph=body, dumped=k, **fused), body, b)
    net.op("out", "NetOutput", [case], dumped=False)
    result = net.golden("a", np.abs(X)).golden("b", -np.abs(X)).compare()
    assert (result.verdict, result.coverage.compared, result.coverage.activations) == (
        "agree",
        3,
        3,
    )
    assert [
        op.originals for op in result.ops if "batch_" in op.name and "shape" not in op.name
    ] == [("a",), ("n", "b")]


def test_the_branch_that_ran_gives_the_result_of_the_models_if(net):
    net.data().op("if", "If", ["x", "x"], [-X], subgraphs=("then", "else"), dumped=False)
    for body in ("then", "else"):
        name = f"if_0_{body}/f"
        entry(net, body, 1, X).op(
            name, "Neg", [f"{body}_in1"], [-X], subgraph=body, dumped=body == "else"
        )
        leave(net, body, name)
    result = net.op("z", "Neg", ["if"], [X]).golden("if", -X).golden("z", X).compare()
    assert (result.verdict, paired(result)["if_0_else/f:output:0"]) == ("agree", "if:0")


def test_a_loops_last_turn_is_not_replayed_on_its_first_input(net):
    net.data().op("loop", "While", ["x"], [X], subgraphs=("cond", "body"), dumped=False)
    leave(entry(net, "cond", 0, X), "cond", "cond_in0")
    entry(net, "body", 0, X)
    net.op(
        "twice", "Muls", ["body_in0"], [8 * X], subgraph="body", attrs={"value": 2.0}, read=[4 * X]
    )
    leave(net, "body", "twice").op("z", "Neg", ["loop"], [-8 * X], read=[8 * X])
    result = net.golden("loop", 8 * X).golden("z", -8 * X).compare()
    assert (blamed(result), paired(result)["twice:output:0"]) == ([], "loop:0")
    assert paired(result)["twice:input:0"] == "internal"


def test_a_fusion_that_ends_in_a_piece_of_a_node_holds_that_nodes_result(net):
    first, last = "PartitionedCall_norm_square_1", "PartitionedCall_norm_neg_2"
    net.data().op(first, "Square", ["x"], [X * X], originals=("norm",))
    net.op("trans_Cast_1", "Cast", [first], [X * X], originals=())
    net.op(
        f"trans_Cast_2{last}",
        "Custom",
        ["trans_Cast_1"],
        [-X * X],
        originals=("norm",),
        origins=[last],
    )
    found = paired(net.golden("norm", -X * X).compare())
    assert [found[f"{x}:output:0"] for x in (first, f"trans_Cast_2{last}")] == [
        "internal",
        "norm:0",
    ]


def test_a_chain_of_conversions_is_walked_once(monkeypatch):
    names = ["x", *(f"cast{k}" for k in range(300))]
    casts = (Op(b, "Cast", 0, (Port(a, 0),), originals=()) for a, b in pairwise(names))
    graph = Graph("", {op.name: op for op in (Op("x", "Data"), *casts)})
    origins, steps = Origins(graph, number_groups(graph), {}), []
    own = origins.own
    monkeypatch.setattr(origins, "own", lambda *args: steps.append(args) or own(*args))
    assert {origins.trace(Port(x, 0), bool).origin for x in names} == {Port("x", 0)}
    assert len(steps) == len(names)
