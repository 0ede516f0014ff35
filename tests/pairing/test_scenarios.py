"""Every pair of kinds of run: devices, arrays, quantised models, Hi3403 and MindSpore."""

import shutil

import numpy as np
import pytest

from opdiff.api.compare import compare
from opdiff.core.graph import Port
from tests.emulation.networks import demo
from tests.formats.samples import TIME, board_bytes, on_device
from tests.pairing.networks import paired, tensor, values
from tests.support import DATA, needs_shared

X, Y, Z = values(0), values(1), values(2)
CODES = np.rint(X * 20).astype(np.int8)


def test_two_device_runs_pair_by_slot_and_list_what_only_one_has(net, other):
    net.data().op("a", "Split", ["x"], [Y]).op("ours", "Abs", ["a"], [Y]).op("z", "Abs", ["x"], [Y])
    other.data().op("a", "Split", ["x"], [Y, Z]).op("z", "Abs", ["x"], [Y]).data("theirs")
    found = paired(net.compare(other.npu, graph=False))
    assert [found[x] for x in ("a:output:0", "a:output:1", "ours:output:0", "theirs")] == [
        *("a:0", "not_dumped", "no_reference", "not_dumped")
    ]


def test_outputs_of_another_shape_keep_their_rows_though_the_inputs_match(net, other):
    net.data().op("a", "Abs", ["x"], [Y])
    result = net.compare(other.data().op("a", "Abs", ["x"], [Y[:, :2]]).npu, graph=False)
    assert (result.verdict, paired(result)["a:output:0"]) == ("diverge", "shape_mismatch")


@pytest.mark.parametrize("graph", [True, False])
def test_two_device_runs_may_differ_in_layout_and_in_their_padding(net, other, graph):
    cube = values(0, 1, 4, 4, 4)
    tiled = on_device(cube, "NC1HWC0", "NHWC", origin="a")
    stored = tiled.stored()
    stored[..., 4:] = 7
    dirty = tiled._replace(fetch=tensor(stored).fetch)
    net.op("a", "Abs", (), [tiled]).op("b", "Abs", ["a"], [on_device(Y, "NC1HWC0")])
    other.op("a", "Abs", (), [dirty]).op("b", "Abs", ["a"], [on_device(Y, "NHWC")])
    result = net.compare(other.npu, graph=graph)
    assert [x.stats.max_abs_error for x in result.tensors] == [0, 0, 0]


def test_a_fusion_is_not_the_twin_of_its_first_member(net, other):
    net.data().op("conv", "Conv2D", ["x"], [tensor(Z, origin=Port("relu", 0))])
    other.data().op("conv", "Conv2D", ["x"], [Y]).op("relu", "Relu", ["conv"], [Z])
    result = net.compare(other.npu, graph=False)
    assert (result.verdict, paired(result)["conv:output:0"]) == ("agree", "relu:0")
    assert paired(other.compare(net.npu, graph=False))["conv:output:0"] == "no_reference"


def test_conversions_of_two_compilations_are_not_twins(net, other):
    net.data().op("trans_Cast_0", "Cast", ["x"], [X], originals=()).op("a", "Abs", ["x"], [Y])
    other.data().op("a", "Abs", ["x"], [Y]).op("trans_Cast_0", "Cast", ["a"], [Y], originals=())
    net.op("trans_Cast_1", "Cast", ["a"], [Y], originals=())
    other.op("trans_Cast_2", "Cast", ["a"], [Y], originals=())
    assert [net.compare(other.npu, graph=x).verdict for x in (True, False)] == ["agree"] * 2


def test_fusion_off_is_found_through_its_graph_even_at_the_end_of_a_split(net, other):
    split = {"originals": ("norm",), "is_multiop": True}
    net.data(dumped=False).op("f", "Norm", ["x"], [Y], originals=("a", "norm"), origins=["norm"])
    other.data(dumped=False).op("a", "Abs", ["x"], [Z]).op("n1", "Mean", ["a"], [X], **split)
    other.op("n2", "Mul", ["n1"], [Y], origins=["norm"], **split)
    result = net.compare(other.npu, reference_graph=other.graph)
    assert result.verdict == "agree"
    assert list(paired(result).values()) == ["not_dumped", "x:0", "norm:0"]


@pytest.mark.parametrize("given", ["", "graph", "graph reference_graph"])
def test_an_emulated_fused_run_agrees_with_its_unfused_run(tmp_path, given):
    demo().write_run(on := tmp_path / "on")
    demo(fusion="off").write_run(off := tmp_path / "off")
    graphs = dict(zip(given.split(), (on / "graph.json", off / "graph.json"), strict=False))
    result = compare(on / "npu", off / "npu", **graphs)
    assert (result.verdict, result.coverage.share > 0.8) == ("agree", True)


def test_two_folders_of_arrays_pair_every_output(net, other):
    net.golden("a", X).golden("b:0", Y).golden("b:1", Z)
    other.golden("a", X).golden("b:0", Y).golden("b:1", -Z)
    result = compare(net.reference, other.reference)
    assert [x.status for x in result.tensors] == ["agrees", "agrees", "diverges"]


def test_a_run_against_itself_is_pointed_out(net):
    result = net.data().compare(net.npu)
    assert result.verdict == "inconclusive" and "With no reference" in result.summary


@pytest.fixture
def quantised(net, other):
    """`net` is compiled from a quantised model, and `other` holds that model's rules."""
    net.data().op("c_quant_layer", "AscendQuant", ["x"], [CODES])
    net.op("c", "Conv2D", ["c_quant_layer"], [CODES.astype(np.int32)])
    net.op("c_dequant_layer", "AscendDequant", ["c"], [Y]).op(
        "relu", "Relu", ["c_dequant_layer"], [Z]
    )
    for op in net.ops.values():
        layer = {"originals": ("c",)} if op.name.startswith("c") else {}
        other.ops[op.name] = op._replace(outputs=(op.outputs[0]._replace(dtype=None),), **layer)
    return net.golden("c", Y).golden("relu", Z)


def outputs(result):
    return [found for name, found in paired(result).items() if ":output:" in name]


def test_rules_lead_to_the_original_model_and_a_float32_dequantiser_ends_the_region(
    quantised, other
):
    result = quantised.compare(quant_rules=other.graph)
    assert result.verdict == "agree"
    assert outputs(result) == ["x:0", "x:0", "quantised", "c:0", "relu:0"]
    assert [op.group for op in result.ops] == [0, 1, 1, 1, 2]
    assert [result.tensor(f"{x}:output:0").precision for x in ("x", "relu")] == ["float32", "int8"]


@pytest.mark.parametrize("graph", [True, False])
def test_without_rules_a_folded_layer_is_left_out_and_the_rules_are_asked_for(quantised, graph):
    result = quantised.golden("batch_norm", Y).compare(graph=graph)
    assert outputs(result)[2:] == ["quantised", "no_reference", "relu:0"]
    assert "-q" in result.tensor("c_dequant_layer:output:0").reason


@pytest.mark.parametrize("with_rules", [True, False])
def test_a_quantised_reference_needs_no_rules_and_is_not_harmed_by_them(
    quantised, other, with_rules
):
    quantised.golden("c", CODES * 1.0).golden("c_dequant_layer", Y)
    result = quantised.compare(quant_rules=other.graph if with_rules else None)
    assert (result.verdict, outputs(result)[3]) == ("agree", "c_dequant_layer:0")


@pytest.mark.parametrize("codes", [CODES, CODES.astype(np.float32)])
def test_a_quantised_models_arrays_are_compared_through_rules_without_dtypes(
    quantised, other, codes
):
    other.golden("x", X).golden("c_quant_layer", codes).golden("c", codes * np.ones(1, np.int32))
    other.golden("c_dequant_layer", Y).golden("relu", Z)
    result = compare(other.reference, quantised.reference, quant_rules=other.graph)
    assert result.verdict == "agree"
    assert outputs(result) == ["x:0", "x:0", "quantised", "c:0", "relu:0"]


def test_a_quantised_device_run_and_a_plain_one_never_hold_codes_against_values(quantised, other):
    other.ops = {}
    other.data().op("c", "Conv2D", ["x"], [Y]).op("relu", "Relu", ["c"], [Z])
    for ours, theirs, skip in ((quantised, other, "quantised"), (other, quantised, "no_reference")):
        result = ours.compare(theirs.npu, graph=False)
        assert result.verdict != "diverge"
        assert [paired(result)[f"{x}:output:0"] for x in ("c", "relu")] == [skip, "relu:0"]


def test_the_float_output_of_a_fusion_that_also_quantises_is_compared(quantised):
    fused = {"originals": ("add", "d_quant_layer"), "origins": ["add", "d_quant_layer"]}
    result = quantised.op("f", "Add", ["relu"], [-X, CODES], **fused).golden("add", X).compare()
    assert (result.verdict, outputs(result)[-2:]) == ("diverge", ["add:0", "add:0"])


@pytest.mark.parametrize("name", ["my_quantile", "vae.quant_conv", "vq.quant", "vq_quant_layer"])
def test_a_layer_merely_named_quant_hides_nothing_and_loosens_nothing(net, name):
    net.data().op(name, "Conv2D", ["x"], [Y]).op("b", "Abs", [name], [Z * 1.02])
    result = net.golden(name, Y).golden("b", Z).compare()
    assert (result.verdict, result.tensor("b:output:0").precision) == ("diverge", "float32")


@pytest.mark.parametrize(
    ("reference", "rules"), [("reference", "quant.json"), ("quantised_reference", None)]
)
def test_an_emulated_int8_run_agrees_with_both_its_references(tmp_path, reference, rules):
    demo(int8=True).write_run(tmp_path)
    sides = (tmp_path / name for name in ("npu", reference, "graph.json"))
    result = compare(*sides, quant_rules=rules and tmp_path / rules)
    assert (result.verdict, result.coverage.share) == ("agree", 1)
    assert "quantised" not in result.coverage.skipped


def hi3403(folder, kind, second):
    """A fused layer, then a layer with two outputs."""
    folder.mkdir()
    for time, (layer, slot, array) in enumerate([("a/ab", 0, X), ("s", 0, Y), ("s", 1, second)]):
        stem = f"{layer.replace('/', '_')}.{slot}.{123456789000 + time}"
        name = f"Op.{stem}" if kind == "board" else f"{stem}.dump"
        (folder / name).write_bytes(board_bytes(layer, array))
    return folder


@pytest.mark.parametrize(("second", "verdict"), [(Z, "agree"), (-Z, "diverge")])
@pytest.mark.parametrize(
    ("ours", "theirs", "has_graph"),
    [
        *((kind, caffe, True) for kind in ("board", "simulator") for caffe in ("caffe", "quant")),
        *((kind, "simulator", graph) for kind in ("board", "simulator") for graph in (False, True)),
    ],
)
def test_hi3403_runs_pair_output_by_output(net, tmp_path, ours, theirs, has_graph, second, verdict):
    net.op("a/ab", "Op", (), [X], originals=("a", "b"), origins=["b"], dumped=False)
    net.op("s", "Op", ["a/ab"], [Y, Z], dumped=False)
    if theirs == "quant":
        for name, array in (("b.0", X), ("s.0", Y), ("s.1", Z)):
            (net.reference / f"{name}.{TIME}.quant").write_bytes(board_bytes("", array))
    else:
        net.golden("a", Y).golden("b", X).golden("s:0", Y).golden("s:1", Z)
    reference = hi3403(tmp_path / "g", theirs, Z) if theirs == "simulator" else net.reference
    result = compare(
        hi3403(tmp_path / "m", ours, second), reference, net.graph if has_graph else None
    )
    assert (result.verdict, result.coverage.compared) == (verdict, 3)
    assert [x.status for x in result.tensors[:2]] == ["agrees"] * 2


def test_a_board_that_dumps_floats_is_judged_as_int8_where_the_rules_say_so(quantised, other):
    shutil.rmtree(quantised.npu)
    quantised.ops = {}
    quantised.op("x", "Data", (), [X], dumped=False)
    quantised.op("c", "Conv", ["x"], [Y], dumped=False).npu.mkdir()
    (quantised.npu / "Conv.c.0.123456789012").write_bytes(board_bytes("c", np.round(Y * 8) / 8))
    result = quantised.compare(quant_rules=other.graph)
    assert (result.verdict, result.tensor("c:output:0").precision) == ("agree", "int8")


@needs_shared
@pytest.mark.parametrize("job", ["infer", "longname"])
def test_mindspore_against_mindspore_pairs_every_input_and_output(tmp_path, job):
    run = DATA / "mindspore" / job / "rank_0/Tiny/0/0"
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copyfile)
    result = compare(copy, run)
    assert result.verdict == "agree"
    assert sum(x.status == "agrees" for x in result.tensors) == len(list(run.glob("*.npy")))
    file = next(copy.glob("Parameter.x.*"))
    np.save(file, np.load(file) * 2)
    assert compare(copy, run).verdict == "diverge"
