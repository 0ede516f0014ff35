"""A remedy is tried before it is given, and is in the words of the user's toolchain."""

import json

import numpy as np
import onnx
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.remedies import toolchains
from tests.diagnosis.runs import HandMade, compared, emulator_of, half, model_of, normal

X = normal(9, 40)
f32 = np.float32


def two_overflows():
    """The first squashes its values so that, on the device, the second does not show."""
    net, x = Builder(), "x"
    for name in "ab":
        large = net.add("Mul", f"{name}_grow", x, f32(6e4))
        x = net.add("Div", f"{name}_shrink", net.add("Neg", f"{name}_neg", large), f32(6e4))
    return net, x


def written(folder, keep=()):
    net, output = two_overflows()
    emulator_of(net, [output], x=X, _keep=keep, _fusion="off").write_run(folder)
    return folder


def test_with_a_model_the_list_cures_in_one_round(tmp_path):
    run = written(tmp_path / "first")
    alone, confirmed = (compared(run, model).culprits[0].remedy for model in (False, True))
    assert "untested" in alone.advice and "Emulation confirms" in confirmed.advice
    assert compared(written(tmp_path / "short", alone.content.split())).verdict == "diverge"
    assert compared(written(tmp_path / "whole", confirmed.content.split())).verdict == "agree"


@pytest.mark.parametrize("model", [False, True])
def test_a_new_list_holds_the_nodes_that_are_already_wide(tmp_path, model):
    kept = ["a_grow", "a_neg", "a_shrink"]
    remedy = compared(written(tmp_path, kept), model).culprits[0].remedy
    assert {*kept, "b_grow"} <= set(remedy.content.split())


def test_with_a_model_the_culprit_is_among_the_nodes_that_must_stay_wide(tmp_path):
    """Both branches lose digits. The one that loses more hardly reaches the result."""
    net = Builder()
    idle, main = (
        net.add("Sub", f"{name}_down", net.add("Add", f"{name}_up", "x", f32(lift)), f32(lift))
        for name, lift in (("idle", 2000), ("main", 500))
    )
    output = net.add("Add", "sum", main, net.add("Mul", "faint", idle, f32(0.01)))
    emulator_of(net, [output], x=X, _fusion="off").write_run(tmp_path)
    (culprit,) = compared(tmp_path, model=True).culprits
    assert (culprit.op, culprit.cause) == ("main_down", "cancellation")
    assert culprit.remedy.content.split() == ["main_up", "main_down"]


def saved(folder, net, output, x):
    onnx.save(model_of(net, [output], {"x": x}), folder / "model.onnx")
    return folder / "model.onnx"


def test_a_users_own_list_is_tried_and_never_lost(tmp_path):
    model, own = saved(tmp_path, *two_overflows(), X), tmp_path / "keep_dtype.cfg"
    own.write_bytes(text := b"\xef\xbb\xbfa_grow\r\n\r\nOpType::Neg \r\n")
    options = {"inputs": {"x": X}, "fusion": "off", "keep_dtype": own}
    tried = opdiff.emulate(model, tmp_path, **options)
    assert tried.broken and tried.kept == ("a_grow", "a_neg", "b_neg")
    assert text in [path.read_bytes() for path in tmp_path.glob("keep_dtype*")]
    assert not opdiff.emulate(model, tmp_path, **options).broken
    own.write_text("a_grw\n")
    with pytest.raises(opdiff.OpdiffError, match=r"no node 'a_grw'.*a_grow"):
        opdiff.emulate(model, tmp_path, **options)


@pytest.mark.parametrize(("at_the_threshold", "is_broken"), [(1, False), (150, True)])
def test_emulate_judges_a_tie_as_compare_does(tmp_path, at_the_threshold, is_broken):
    x, net = normal(1, 200), Builder()
    x[0, :at_the_threshold] = 1e-4
    output = net.add("Greater", "mask", net.add("Sigmoid", "score", "x"), f32([0.5]))
    result = opdiff.emulate(saved(tmp_path, net, output, x), tmp_path / "o", inputs={"x": x})
    assert bool(result.broken) == is_broken


def overflowing(folder):
    x = normal(300, scale=200)
    squares = (f32(np.float16(x)) ** 2).clip(0, 65504).astype("f2")
    return (
        HandMade(folder).add("x", "Data", [], half(x)).add("op", "Square", ["x"], (squares, x * x))
    )


@pytest.mark.parametrize(
    ("toolchain", "file", "words"),
    [
        ("tensorflow", "mixlist.json", "precision_mode to allow_mix_precision"),
        ("mindspore-lite", "mixlist.json", "mixprecision_list_path"),
    ],
)
def test_only_atc_is_given_a_flag(tmp_path, toolchain, file, words):
    remedy = overflowing(tmp_path).compare(toolchain=toolchain).culprits[0].remedy
    assert (remedy.flag, remedy.file) == (None, file) and words in remedy.advice


def test_hi3403_is_given_the_flags_of_its_own_atc(tmp_path):
    remedy = overflowing(tmp_path).compare(toolchain="hi3403").culprits[0].remedy
    assert (remedy.flag, remedy.file) == ("--force_to_cpu=op", None)
    assert toolchains.keep_wide("hi3403", ["a", "b"], []).flag == "--force_to_cpu='a;b'"
    flags = toolchains.no_fusion("hi3403", []).flag
    assert flags == "--layer_fusion_enable=0 --net_optimize_enable=0"


def test_a_training_graph_needs_no_option(tmp_path):
    run = overflowing(tmp_path).add("update", "ApplyMomentum", ["op"], dumped=False)
    assert "NpuOptimizer" in run.compare().culprits[0].remedy.advice


@pytest.mark.parametrize(
    ("attrs", "switch"),
    [
        ({"pass_name": "TbeOld"}, {"UBFusion": {"TbeOld": "off"}}),
        (
            {"pass_name": ["HostBNFusionPass", "Conv", "Tbe"], "pass_name_ub": "Tbe"},
            {"GraphFusion": {"Conv": "off"}, "UBFusion": {"Tbe": "off"}},
        ),
        ({"pass_name": ["HostBNFusionPass"]}, None),
    ],
)
def test_only_the_passes_that_the_graph_names_are_turned_off(tmp_path, attrs, switch):
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    run.add("op", "Custom", ["x"], (half(2 * X)[0], X), attrs=attrs)
    remedy = run.compare().culprits[0].remedy
    assert (remedy.content and json.loads(remedy.content)["Switch"]) == switch
    assert ("not let you turn off HostBN" in remedy.advice) == ("HostBN" in str(attrs))


def test_a_shared_file_is_not_repeated_for_every_culprit(tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    for number in range(40):
        run.add(f"gap{number}", "Custom", ["x"], half(X), dumped=False)
        run.add(f"op{number}", "Custom", [f"gap{number}"], (half(2 * X)[0], X), dumped=False)
        run.add(f"end{number}", "Custom", [f"op{number}"], (half(2 * X)[0], X))
    remedies = [culprit.remedy for culprit in run.compare().culprits]
    assert [x.file for x in remedies] == ["acl.json"] * 40 and "gap39" in remedies[0].content
    assert sum(x.content is not None for x in remedies) == 20
