"""Planted faults, found and named."""

import json

import numpy as np
import pytest

from opdiff.core.dtypes import BFLOAT16, FLOAT16
from opdiff.emulation.builder import Builder
from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import (
    HandMade,
    blamed,
    compared,
    demo_emulator,
    edit_reference,
    emulator_of,
    half,
    normal,
)
from tests.emulation.networks import DEMO_KINDS

VARIANTS = [(kind, variant) for kind in DEMO_KINDS for variant in DEMO_KINDS[kind]]


@pytest.fixture(scope="module")
def emulator():
    return demo_emulator()


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("mode", ["all", "output", "input"])
@pytest.mark.parametrize("options", [{}, {"precision": BFLOAT16}, {"fusion": "off"}], ids=str)
def test_a_healthy_run_agrees(tmp_path, options, mode, model):
    demo_emulator(**options).write_run(tmp_path, mode=mode)
    result = compared(tmp_path, model)
    assert (result.verdict, result.culprits) == ("agree", ())
    assert all(tensor.status != "diverges" for tensor in result.tensors)


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize(("kind", "variant"), VARIANTS)
def test_each_kind_of_fault_is_found_and_named(tmp_path, emulator, kind, variant, model):
    fits = (step.op.name for step in emulator.places(kind)[variant])
    op = "conv2" if "conv2relu2" in fits else None  # large enough to show a cause
    (planted,) = emulator.write_run(tmp_path, [Fault(kind, op, variant=variant)]).planted
    result = compared(tmp_path, model)
    assert result.verdict == "diverge"
    assert blamed(result) == [(planted.op, "unknown" if kind == "noise" else kind)]


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("kind", ["scale", "tail", "nan", "clipping", "channel"])
def test_outputs_alone_are_enough(tmp_path, emulator, kind, graph):
    (planted,) = emulator.write_run(tmp_path, [Fault(kind, "conv2")], mode="output").planted
    assert blamed(compared(tmp_path, graph=graph)) == [(planted.op, kind)]


def test_the_evidence_says_what_undoing_leaves(tmp_path, emulator):
    emulator.write_run(tmp_path, [Fault("channel_order")])
    (culprit,) = compared(tmp_path).culprits
    assert culprit.evidence == "Swapping channels 0 and 2 of axis 1 leaves 0% error."


def test_an_input_that_was_not_dumped_shows_in_its_consumer(tmp_path, emulator):
    emulator.write_run(tmp_path, [Fault("channel_order")])
    next(tmp_path.rglob("Data.*")).unlink()
    assert blamed(compared(tmp_path)) == [("image", "channel_order")]


def test_a_gap_names_the_span_and_the_layers_to_dump(tmp_path, emulator):
    layers = ["pool", "conv4relu4"]
    (planted,) = emulator.write_run(tmp_path, [Fault("scale", "conv2")], "output", layers).planted
    result = compared(tmp_path, out=tmp_path / "out")
    (culprit,) = result.culprits
    assert planted.op in culprit.span and "pool" not in culprit.span
    config = json.loads((tmp_path / "out" / "acl.json").read_text())["dump"]["dump_list"][0]
    assert config["model_name"] == "demo"
    assert config["layer"][:-2] == [*culprit.span, "conv4relu4", "scores"]  # then two conversions


@pytest.mark.parametrize("model", [False, True])
def test_independent_faults_are_all_named_with_the_most_harmful_first(tmp_path, emulator, model):
    faults = [Fault("scale", "conv1", 0.02), Fault("offset", "mix", 1.5)]
    first, second = emulator.write_run(tmp_path, faults).planted
    assert blamed(compared(tmp_path, model)) == [(second.op, "offset"), (first.op, "scale")]


def test_replay_finds_a_fault_smaller_than_the_inherited_error(tmp_path, emulator):
    faults = [Fault("noise", "conv1", 0.2), Fault("scale", "conv4", 0.01)]
    planted = emulator.write_run(tmp_path, faults).planted
    assert blamed(compared(tmp_path, model=True)) == [
        (planted[0].op, "unknown"),
        (planted[1].op, "scale"),
    ]


def test_own_error_is_a_culprit_even_if_the_outputs_agree(tmp_path, emulator):
    (planted,) = emulator.write_run(tmp_path, [Fault("spikes", "conv4", 4)]).planted
    result = compared(tmp_path)
    assert result.tensor("scores:output:0").status == "agrees"
    assert (result.verdict, blamed(result)) == ("diverge", [(planted.op, "spikes")])


def test_overwritten_memory_needs_no_reference(tmp_path, emulator):
    (planted,) = emulator.write_run(tmp_path, [Fault("overwritten", "conv2")]).planted
    for path in sorted((tmp_path / "reference").iterdir()):
        if not path.name.startswith("image."):
            path.unlink()
    assert blamed(compared(tmp_path)) == [(planted.op, "overwritten")]


@pytest.mark.parametrize("model", [False, True])
def test_other_weights_on_the_device_are_not_taken_for_amplified_noise(tmp_path, model):
    def network(gain):
        net = Builder()
        product = net.add("MatMul", "fc", "x", normal(32, 32) + gain * normal(32, 32, seed=1))
        return emulator_of(net, [net.add("Tanh", "out", product)], x=normal(20, 32, seed=2) / 9)

    network(0).write_run(tmp_path)
    (tmp_path / "npu").rename(tmp_path / "unused")
    network(0.2).write_dumps(tmp_path / "npu")
    assert blamed(compared(tmp_path, model)) == [("fc", "constant")]


def test_overflow_writes_the_nodes_to_keep_in_float32(tmp_path):
    net = Builder()
    large = net.add("Mul", "grow", "x", np.float32(40000))
    emulator_of(
        net, [net.add("Div", "shrink", large, np.float32(40000))], x=normal(9, 40)
    ).write_run(tmp_path)
    (culprit,) = compared(tmp_path, out=tmp_path / "out", advisor=True).culprits
    assert (culprit.cause, culprit.remedy.flag) == ("overflow", "--keep_dtype=keep_dtype.cfg")
    keep = (tmp_path / "out" / "keep_dtype.cfg").read_text().split()
    assert keep == ["grow", "shrink"]
    advice = (tmp_path / "out" / "advisor_summary.txt").read_text()
    assert advice.startswith("Detection Type: FP16 Overflow\nOperator Index: ")
    mended = emulator_of(net, ["shrink.out"], x=normal(9, 40), _keep=keep)
    mended.write_run(tmp_path / "mended")
    assert compared(tmp_path / "mended").verdict == "agree"


def test_sums_that_a_culprits_values_overflow_part_way_are_no_second_fault(tmp_path):
    x, weights = np.float16(normal(40, 30)), np.float16(normal(30, 20, seed=1))
    wrong = np.sign(x) * np.float16(20000)
    sums = np.cumsum(np.float32(wrong)[:, :, None] * weights, axis=1)
    product = np.where(np.abs(sums).max(1) < 65504, sums[:, -1], np.inf).astype(np.float16)
    run = HandMade(tmp_path).add("x", "Data", [], half(x)).add("w", "Data", [], half(weights))
    run.add("copy", "Identity", ["x"], (wrong, np.float32(x)))
    plain = {"transpose_x1": False, "transpose_x2": False}
    run.add("product", "MatMulV2", ["copy", "w"], (product, np.float32(x) @ weights), attrs=plain)
    result = run.compare()
    assert [each.op for each in result.culprits] == ["copy"]
    assert (result.ops[-1].check, result.ops[-1].basis) == ("sound", "operator")


def test_one_value_that_a_culprit_drives_out_of_range_excuses_no_other_nan(tmp_path):
    x = np.float16(normal(64, 64))
    wrong = x.copy()
    wrong[0, 0] = 300
    with np.errstate(over="ignore"):
        squares = wrong * wrong
    squares[32:] = np.nan
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("copy", "Identity", ["x"], (wrong, np.float32(x)))
    run.add("square", "Square", ["copy"], (squares, np.float32(x) ** 2))
    assert {each.op for each in run.compare().culprits} == {"copy", "square"}


def test_a_training_graph_gets_a_mixlist(tmp_path):
    x = normal(300, scale=200)
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    squares = np.float32(np.float16(x)) ** 2
    run.add("square", "Square", ["x"], (squares.clip(0, 65504).astype(np.float16), x * x))
    run.add("update", "ApplyMomentum", ["square"], dumped=False)
    (culprit,) = run.compare().culprits
    assert json.loads(culprit.remedy.content) == {
        "black-list": {"to-add": ["ApplyMomentum", "Square"]}
    }


def test_a_fault_in_a_fused_operator_gets_the_fusion_switch(tmp_path, emulator):
    emulator.write_run(tmp_path, [Fault("tail", "conv2")])
    result = compared(tmp_path, out=tmp_path / "out")
    assert result.culprits[0].originals == ("conv2", "bn2", "relu2")
    assert json.loads((tmp_path / "out" / "fusion_switch.cfg").read_text())["Switch"][
        "UBFusion"
    ] == {"TbeCommonRules0FusionPass": "off"}


def test_bytes_of_another_dtype_are_recognised(tmp_path):
    x = normal(4, 50)
    run = HandMade(tmp_path).add(
        "x", "Data", [], (x.view(np.float16).ravel()[:200].reshape(4, 50), x)
    )
    assert blamed(run.compare()) == [("x", "input_dtype")]


def test_another_sample_is_blamed_on_the_input(tmp_path, emulator):
    emulator.write_run(tmp_path)
    edit_reference(tmp_path, "image", lambda x: normal(*x.shape))
    assert blamed(compared(tmp_path))[0] == ("image", "input")


def test_an_operator_of_unknown_meaning_is_judged_by_its_jump(tmp_path):
    x, y = normal(40, 50), normal(40, 50, seed=1)
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("odd", "Custom", ["x"], (half(y * 1.08)[0], y)).add("next", "Custom", ["odd"], half(x))
    (culprit,) = run.compare().culprits
    assert (culprit.op, culprit.cause, culprit.replayed) == ("odd", "scale", False)


def test_a_replay_that_cannot_reproduce_the_reference_accuses_nobody(tmp_path):
    x, y = normal(40, 50), normal(40, 50, seed=1)
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("odd", "Relu", ["x"], (half(y + normal(40, 50, seed=2) / 400)[0], y))
    assert run.compare().verdict == "agree"


def test_tolerance_and_precision_can_be_set(tmp_path):
    x = normal(40, 50)
    run = HandMade(tmp_path).add("x", "Data", [], (x, x))
    run.add("y", "Custom", ["x"], (x + normal(40, 50, seed=1) / 250, x))
    assert run.compare().verdict == "diverge"
    assert compared(tmp_path, tolerance=0.01).verdict == "agree"
    assert compared(tmp_path, precision="float16").verdict == "agree"


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_a_final_cast_to_float32_keeps_the_narrow_tolerance(tmp_path, dtype):
    demo_emulator(precision=dtype).write_run(tmp_path)
    last = [t for t in compared(tmp_path).tensors if t.stats][-1]
    assert (last.actual.dtype, last.precision) == ("float32", dtype.name)
