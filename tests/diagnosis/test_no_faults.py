"""Differences that are no fault, and faults that look like them."""

import numpy as np
import pytest

from opdiff.emulation.builder import Builder
from opdiff.emulation.planting import Fault
from opdiff.replay.compiled.backend import TYPES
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


def excused(result):
    return [(finding.op, finding.cause) for finding in result.excused]


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("mode", ["all", "output"])
@pytest.mark.parametrize("is_output", [False, True])
def test_a_softmax_that_amplifies_rounding_is_sound_and_blamed_only_for_harm(
    tmp_path, mode, model, is_output
):
    net = Builder()
    last = net.add("Softmax", "soft", "x")
    if not is_output:
        last = net.add("Add", "sum", last, normal(30, 20, seed=1))
    emulator_of(net, [last], x=normal(30, 20, mean=300)).write_run(tmp_path, mode=mode)
    result = compared(tmp_path, model)
    assert {op.name: op.check for op in result.ops}["soft"] == "sound"
    if is_output:
        assert blamed(result) == [("soft", "cancellation")]
    else:
        assert (result.verdict, excused(result)) == ("agree", [("soft", "amplified")])


@pytest.mark.parametrize("model", [False, True])
def test_cancellation_that_spoils_the_output_is_a_divergence(tmp_path, model):
    net = Builder()
    centred = net.add("Sub", "centre", "x", net.add("ReduceMean", "mean", "x", axes=[1]))
    outputs = [net.add("Tanh", "out", centred)]
    emulator_of(net, outputs, x=normal(30, 64, mean=3000)).write_run(tmp_path)
    result = compared(tmp_path, model)
    assert blamed(result) == [("centre", "cancellation")]
    assert {"centre", "mean"} <= set(result.culprits[0].remedy.content.split())


def attention(tmp_path, faults=(), **options):
    net, mask = Builder(), np.float32([[0] * 20 + [1] * 12])
    bias = net.add("Mul", "bias", "mask", np.finfo(np.float32).min)
    scores = net.add("Add", "masked", net.add("Tanh", "scores", "x"), bias)
    outputs = [net.add("Softmax", "soft", scores)]
    emulator_of(net, outputs, x=normal(32, 32), mask=mask, **options).write_run(tmp_path, faults)


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("overflow", ["saturate", "inf"])
def test_a_saturated_attention_mask_is_no_divergence(tmp_path, overflow, model):
    attention(tmp_path, _overflow=overflow)
    result = compared(tmp_path, model)
    assert result.verdict == "agree"
    assert result.tensor("masked:output:0").stats.actual.min == -65504


def test_a_fault_beside_a_mask_is_still_found(tmp_path):
    attention(tmp_path, [Fault("scale", "scores", 0.1)])
    assert blamed(compared(tmp_path)) == [("scores", "scale")]


def test_negative_overflow_that_feeds_no_softmax_is_a_fault(tmp_path):
    x = normal(20, 30)
    y = np.where(x < -1, -3e5, x).astype(np.float32)
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("y", "Custom", ["x"], (y.clip(-65504).astype(np.float16), y))
    assert blamed(run.compare()) == [("y", "overflow")]


def close_scores():
    scores = normal(6, 50)
    scores[:, 7], scores[:, 30] = 5.0, 5.0005  # equal in float16
    return scores


@pytest.mark.parametrize("kind", ["ArgMax", "TopK"])
@pytest.mark.parametrize("model", [False, True])
def test_a_tie_decided_the_other_way_is_no_fault(tmp_path, kind, model):
    net = Builder()
    indices = net.add(kind, "pick", "x", *[np.int64([3])] * (kind == "TopK"), axis=1)
    if kind == "TopK":
        net.nodes[-1].output.append(indices := "indices")
    outputs = [net.add("Gather", "lookup", normal(50, 8), indices)]
    scores = np.vstack([close_scores(), 10 * normal(60, 50, seed=1).argsort().astype("f4")])
    (emulator := emulator_of(net, outputs, x=scores)).write_run(tmp_path)
    result = compared(tmp_path, model)
    assert (result.verdict, excused(result)) == ("agree", [(emulator.operator("pick"), "tie")])


def test_indices_whose_scores_differ_are_a_fault(tmp_path):
    scores = close_scores()
    run = HandMade(tmp_path).add("x", "Data", [], half(scores))
    run.add("pick", "ArgMaxD", ["x"], (np.int32([30, 30, 30, 7, 2, 30]), scores.argmax(1)))
    assert [culprit.op for culprit in run.compare().culprits] == ["pick"]


@pytest.mark.parametrize(("second", "verdict"), [(30, "agree"), (31, "diverge")])
def test_suppression_may_keep_either_of_two_equal_boxes(tmp_path, second, verdict):
    run = HandMade(tmp_path).add("scores", "Data", [], half(close_scores()[None]))
    kept = [np.int32([[0, 0, 7], [0, 1, box], [-1, -1, -1]]) for box in (second, 7)]
    assert run.add("nms", "NonMaxSuppressionV6", ["scores"], kept).compare().verdict == verdict


@pytest.mark.parametrize(("shift", "verdict"), [(0, "agree"), (40, "diverge")])
def test_proposals_are_compared_as_sets(tmp_path, shift, verdict):
    boxes = np.random.default_rng(0).uniform(0, 500, (20, 5)).astype(np.float32)
    ours = boxes[[1, 0, *range(2, 20)]]
    ours[9] += shift
    run = HandMade(tmp_path).add("scores", "Data", [], half(close_scores()))
    assert (
        run.add("rois", "Proposal", ["scores"], (half(ours)[0], boxes)).compare().verdict == verdict
    )


@pytest.mark.parametrize(("kind", "verdict"), [("Add", "agree"), ("Custom", "inconclusive")])
def test_what_follows_a_random_operator_agrees_only_if_it_is_replayed(tmp_path, kind, verdict):
    x, ours, theirs = (normal(30, 30, seed=seed) for seed in range(3))
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("noise", "RandomStandardNormal", [], (half(ours)[0], theirs))
    run.add("sum", kind, ["x", "noise"], (half(x)[0] + half(ours)[0], x + theirs))
    result = run.compare()
    assert (result.verdict, excused(result)) == (verdict, [("noise", "random")])


@pytest.mark.parametrize("model", [False, True])
def test_an_in_place_reference_is_recognised(tmp_path, model):
    demo_emulator(fusion="off").write_run(tmp_path)
    rectified = np.load(next((tmp_path / "reference").glob("relu2.*")))
    for name in ("conv2", "bn2"):
        edit_reference(tmp_path, name, lambda _: rectified)
    result = compared(tmp_path, model)
    assert result.verdict == "agree"
    assert excused(result) == [("conv2", "wrong_reference"), ("bn2", "wrong_reference")]


def test_references_of_two_inputs_in_the_wrong_order_are_recognised(tmp_path):
    x, y = normal(20, 20), normal(20, 20, seed=1)
    run = (
        HandMade(tmp_path)
        .add("x", "Data", [], (half(x)[0], y))
        .add("y", "Data", [], (half(y)[0], x))
    )
    result = run.add("difference", "Sub", ["x", "y"], (half(x)[0] - half(y)[0], x - y)).compare()
    assert (result.culprits, excused(result)) == (
        (),
        [("x", "wrong_reference"), ("y", "wrong_reference")],
    )


@pytest.mark.parametrize("model", [False, True])
def test_a_reference_that_replay_and_the_consumers_contradict_is_wrong(tmp_path, model):
    demo_emulator().write_run(tmp_path)
    edit_reference(tmp_path, "pool", lambda x: normal(*x.shape))
    result = compared(tmp_path, model)
    assert (result.culprits, excused(result)) == ((), [("pool", "wrong_reference")])


def test_raw_pixels_before_aipp_are_left_to_the_next_operator(tmp_path):
    x = normal(1, 3, 8, 8)
    run = HandMade(tmp_path).add("x", "Data", [], (np.zeros((1, 12, 8), np.uint8), x))
    result = run.add("aipp", "Aipp", ["x"], half(x)).add("y", "Neg", ["aipp"], half(-x)).compare()
    assert result.verdict == "agree"
    assert "AIPP" in result.tensor("x:output:0").reason


@pytest.mark.parametrize("reference", ["reference", "quantised_reference"])
def test_a_healthy_int8_network_agrees(tmp_path, reference):
    import opdiff

    demo_emulator(int8=True).write_run(tmp_path)
    paths = (tmp_path / "npu", tmp_path / reference, tmp_path / "graph.json")
    for model in (None, tmp_path / "model.onnx"):
        result = opdiff.compare(*paths, quant_rules=tmp_path / "quant.json", model=model)
        assert result.verdict == "agree"


def test_amplified_noise_does_not_cover_a_fault_after_it(tmp_path):
    x = normal(30, 20, mean=300)
    soft = [np.exp(v - v.max(1, keepdims=True)) for v in (np.float32(np.float16(x)), x)]
    ours, theirs = (v / v.sum(1, keepdims=True) for v in soft)
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("soft", "SoftmaxV2", ["x"], (half(ours)[0], theirs), attrs={"axes": [1]})
    run.add("next", "Custom", ["soft"], (half(ours * 1.12)[0], theirs))
    assert [culprit.op for culprit in run.compare().culprits] == ["next"]


def test_error_that_creeps_past_the_tolerance_is_a_divergence(tmp_path):
    x = normal(40, 50)
    run = HandMade(tmp_path).add("n0", "Data", [], half(x))
    for depth in range(1, 9):
        noisy = x + normal(40, 50, seed=depth) * 2**depth / 4000
        run.add(f"n{depth}", "Custom", [f"n{depth - 1}"], (half(noisy)[0], x))
    result = run.compare()
    assert (result.verdict, result.culprits) == ("diverge", ())


def test_a_mask_that_leaves_only_small_values_adds_no_error(tmp_path):
    x = normal(8, 64) * np.float32([0.05] + [1] * 63)
    noisy, kept = x + normal(8, 64, seed=2, scale=2e-3), np.arange(64) == 0
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("y", "Custom", ["x"], (half(noisy)[0], x))
    ours, theirs = (np.where(kept, side, np.float32(-1e4)) for side in (noisy, x))
    result = run.add("masked", "MaskedFill", ["y"], (half(ours)[0], theirs)).compare()
    assert result.ops[-1].check == "sound"


@pytest.mark.parametrize("overflow", ["saturate", "inf"])
def test_a_nan_in_a_masked_softmax_did_not_leak_from_the_mask(tmp_path, overflow):
    attention(tmp_path, [Fault("nan", "soft", 0.01, "scattered")], _overflow=overflow)
    assert blamed(compared(tmp_path)) == [("soft", "nan")]


@pytest.mark.parametrize("shapes", [[(4, 0)], [(4, 0), (0, 4)], [(0, 4), (4, 4)]], ids=str)
@pytest.mark.parametrize("result", [(4, 0), (4, 4)], ids=str)
def test_no_type_of_operator_fails_on_empty_tensors(tmp_path, shapes, result):
    run, zeros = HandMade(tmp_path), np.zeros(result, np.float32)
    names = [f"x{number}" for number in range(len(shapes))]
    for name, shape in zip(names, shapes, strict=True):
        run.add(name, "Data", [], (normal(*shape), normal(*shape)))
    for kind in sorted(TYPES):
        run.add(f"op_{kind}", kind, names, (zeros, zeros))
    assert blamed(run.add("y", "Data", [], (normal(8), normal(8))).compare()) == []


@pytest.mark.parametrize("gain", [1, 1.02])
def test_a_reduction_to_one_number_is_replayed_past_axes_that_do_not_fit(tmp_path, gain):
    x = normal(1, 1, 64, mean=1)
    run = HandMade(tmp_path).add("x", "Data", [], (x, x))
    run.add("sum", "ReduceSum", ["x"], (np.float32(gain * x.sum()), x.sum()))
    assert [x.op for x in run.compare().culprits] == ["sum"] * (gain != 1)


@pytest.mark.parametrize("model", [False, True])
def test_rounding_that_grows_in_many_operators_is_put_in_none(tmp_path, model):
    """Each step of the logistic map doubles the error, and adds one rounding."""
    net, value = Builder(), "x"
    for n in range(8):
        square = net.add("Mul", f"square{n}", value, value)
        value = net.add("Sub", f"next{n}", square, np.float32(2))
    x = 2 * np.cos(normal(40, 50, scale=9))
    emulator_of(net, [value], x=x, _fusion="off").write_run(tmp_path)
    result = compared(tmp_path, model)
    assert (result.verdict, result.culprits) == ("diverge", ())
    assert "rounding errors add up" in result.summary and "opdiff emulate" in result.summary


def test_a_saved_inf_that_its_reader_never_saw_is_no_evidence_against_the_reader(tmp_path):
    """The runtime passes float32 on, and saves a rounded copy."""
    x = normal(30, 20)
    ours, theirs = (
        60000 + 6000 * (x[:, :1] > 1) + 8 * y for y in (x + normal(30, 20, seed=1) / 9, x)
    )
    soft = [np.exp(v - v.max(1, keepdims=True)) for v in (ours, theirs)]
    soft = [v / v.sum(1, keepdims=True) for v in soft]
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    with np.errstate(over="ignore"):
        run.add("scores", "Custom", ["x"], (half(ours)[0], np.float32(theirs)))
    run.add(
        "soft", "SoftmaxV2", ["scores"], (half(soft[0])[0], half(soft[1])[1]), attrs={"axes": [1]}
    )
    assert blamed(run.compare()) == [("scores", "overflow")]


def test_an_operator_that_only_picks_values_may_add_only_their_rounding(tmp_path):
    table, indices = normal(50, 64), np.arange(30, dtype=np.int32)
    for noise, culprits in ((0, []), (0.003, ["lookup"])):
        run = HandMade(tmp_path / str(noise)).add("indices", "Data", [], (indices, indices))
        ours = table[indices] + noise * normal(30, 64, seed=1)
        run.add("lookup", "Embedding", ["indices"], (half(ours)[0], table[indices]))
        assert [culprit.op for culprit in run.compare().culprits] == culprits


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.1, ["soft"])])
def test_a_softmax_may_have_read_finer_scores_than_were_saved(tmp_path, gain, culprits):
    """At 12,000, float16's step is 8, so one rounding can change which score is the best."""
    x = normal(400, 48, mean=12000, scale=30)
    soft = np.exp(x - x.max(1, keepdims=True))
    soft /= soft.sum(1, keepdims=True)
    scores = x + normal(400, 48, seed=1, scale=8)  # the reference's
    theirs = np.exp(scores - scores.max(1, keepdims=True))
    theirs /= theirs.sum(1, keepdims=True)
    run = HandMade(tmp_path).add("x", "Custom", [], (half(x)[0], scores))
    run.add("soft", "SoftmaxV2", ["x"], (half(gain * soft)[0], theirs), attrs={"axes": [1]})
    assert [op.name for op in run.compare().ops if op.check == "wrong"] == culprits


def test_an_operator_may_pick_the_faint_column_that_is_most_wrong(tmp_path):
    x = normal(64, 8, mean=1, scale=0.1) * np.float32([0.05] + [1] * 7)
    ours = half(x + np.float32([1e-3] + [0] * 7))[0]
    run = HandMade(tmp_path).add("x", "Custom", [], (ours, x))
    run.add("column", "GatherElements", ["x"], (ours[:, 0].copy(), x[:, 0]))
    assert run.add("sum", "Custom", ["column", "x"], half(x)).compare().culprits == ()
