"""The rule `tie`: where it must answer, and where it must not."""

import numpy as np
import onnx
import pytest

from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, compared, emulator_of, half, normal
from tests.diagnosis.small_runs import (
    ROWS,
    SAMPLES,
    VALUES,
    Device,
    after_a_tie,
    at,
    excused,
    flipped_gate,
    in_half,
    narrow,
)


def test_the_second_best_is_no_tie_when_its_own_scores_are_clear(tmp_path):
    scores = normal(1, 600)
    scores[0, 40:42] = 5.1, 5.0
    ours = scores + normal(1, 600, seed=1, scale=0.015)
    ours[0, 40:42] = 5.15, 4.95
    run = HandMade(tmp_path).add("scores", "FullyConnection", [], (half(ours)[0], scores))
    run.add("op", "ArgMaxV2", ["scores"], (np.int32([41]), np.int64([40])))
    assert blamed(run.compare()) == [("op", "invalid_result")]


def selected_sign(net):
    hidden = net.add("Tanh", "tanh", net.add("MatMul", "fc1", "x", normal(96, 96, scale=0.1)))
    a = net.add("MatMul", "fc2", hidden, normal(96, 96, seed=1, scale=0.25))
    is_low, leak = net.add("Less", "low", a, np.float32(0)), net.add("Mul", "leak", a, VALUES[0, 0])
    return net.add("Where", "y", is_low, leak, a), normal(640, 96, seed=2)


def scores_with_one_at_half(net):
    x = normal(1, 1, 150, seed=3)
    x[0, 0, 17] = 2e-4
    return net.add("Sigmoid", "scores", "x"), x


def mask_of_scores(net):
    scores, x = scores_with_one_at_half(net)
    return net.add("Greater", "y", scores, np.float32([0.5])), x


def boxes_of_scores(net):
    scores, x = scores_with_one_at_half(net)
    boxes = np.float32(3 * np.arange(150)[None, :, None] + [0, 0, 2, 2])
    limits = np.int64([150]), np.float32([0.4]), np.float32([0.5])
    return net.add("NonMaxSuppression", "y", boxes, scores, *limits), x


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("mode", ["all", "output"])
@pytest.mark.parametrize("network", [selected_sign, mask_of_scores, boxes_of_scores])
def test_a_value_at_a_threshold_is_no_fault(tmp_path, network, mode, model):
    output, x = network(net := Builder())
    emulator_of(net, [output], x=x).write_run(tmp_path, mode=mode)
    result = compared(tmp_path, model)
    # With neither the model nor its dumped constants, nothing can vouch for a missing box.
    is_blind = network is boxes_of_scores and mode == "output" and not model
    assert (result.verdict, blamed(result)) == ("inconclusive" if is_blind else "agree", [])


def test_a_tie_is_no_fault_among_700_rows_of_a_large_vocabulary(tmp_path):
    scores = np.tile(normal(1, 50_257), (700, 1))
    scores[:, 11], scores[:, 50_000] = 7, 6
    scores[650, 50_000] = 7.001
    ours = half(scores)[0]
    run = HandMade(tmp_path).add("scores", "FullyConnection", [], (ours, scores))
    result = run.add("op", "ArgMaxV2", ["scores"], (ours.argmax(1), scores.argmax(1))).compare()
    assert (result.verdict, [x.cause for x in result.excused]) == ("agree", ["tie"])


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("kind", ["Less", "Cast"])
def test_rounding_that_flips_most_results_is_harm_and_no_tie(tmp_path, kind, model):
    net = Builder()
    if kind == "Less":
        x, y = normal(40, 20, mean=2500, scale=0.7), net.add(kind, "y", "x", np.float32(2500))
    else:
        x, y = normal(40, 20, mean=20_000, scale=3000), net.add(kind, "y", "x", to=6)
    emulator_of(net, [y], x=x).write_run(tmp_path)
    assert compared(tmp_path, model).verdict == "diverge"


@pytest.mark.parametrize(("fault", "culprits"), [(np.copy, []), (np.ones_like, ["op"])])
def test_a_fused_comparison_of_a_mask_has_no_ties(tmp_path, fault, culprits):
    net, mask = Builder(), np.float32(VALUES > 0)
    y = net.add("Equal", "op", net.add("Mul", "scaled", "x", np.float32(3)), np.float32(3))
    result = (
        NpyDevice(tmp_path, net, [y], mask).save("op", fault(VALUES > 0)).compare(min_coverage=0)
    )
    assert [culprit.op for culprit in result.culprits] == culprits


@pytest.mark.parametrize(("is_sorted", "check"), [(False, "sound"), (True, "wrong")])
def test_top_k_may_give_any_order_unless_it_is_sorted(tmp_path, is_sorted, check):
    best = np.argsort(-VALUES)[:, :4]
    values, order = np.take_along_axis(VALUES, best, 1), [2, 0, 3, 1]
    pairs = (half(values[:, order])[0], values), (best[:, order], best)
    attrs = {"dim": -1, "largest": True, "sorted": is_sorted}
    run = HandMade(tmp_path).add("x", "Data", [], half(VALUES))
    result = run.add("op", "TopKD", ["x"], *pairs, attrs=attrs).compare()
    assert (result.ops[-1].check, bool(result.culprits)) == (check, is_sorted)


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


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (np.copy, "agree"),
        (at((0, 0), 5000), "diverge"),
        (lambda values: values * (1 + normal(64, 256, seed=5, scale=0.025)), "diverge"),
    ],
)
def test_a_flipped_gate_passes_the_gradient_and_nothing_else(tmp_path, fault, verdict):
    assert flipped_gate(tmp_path, fault)[0].compare().verdict == verdict


@pytest.mark.parametrize(("fault", "agrees"), [(np.copy, True), (at(slice(100, 102), 500), False)])
def test_after_a_flipped_gate_a_transpose_may_add_nothing(tmp_path, fault, agrees):
    run, (ours, theirs) = flipped_gate(tmp_path)
    run.add("t", "Transpose", ["gate"], (fault(ours.T.copy()), theirs.T.copy()))
    assert (run.compare().verdict == "agree") == agrees


@pytest.mark.parametrize(("moved", "verdict"), [(0, "agree"), (1000, "diverge")])
def test_level_neighbours_may_trade_a_gradient_but_not_make_one(tmp_path, moved, verdict):
    x, gradient = normal(1, 8, 32, 32), normal(1, 8, 16, 16, seed=1)
    x[0, 0, 0, :2], gradient[0, 0, 0, 0] = (9, 9.001), 3

    def routed(x):
        windows = x.reshape(8, 16, 2, 16, 2).swapaxes(2, 3).reshape(8, 16, 16, 4)
        chosen = np.eye(4, dtype=np.float32)[windows.argmax(-1)] * gradient[0, ..., None]
        return chosen.reshape(8, 16, 16, 2, 2).swapaxes(2, 3).reshape(x.shape)

    ours = routed(narrow(x))
    ours[0, 0, 0, :2] += moved, -moved
    run = HandMade(tmp_path).add("x", "Data", [], half(x)).add("dy", "Data", [], half(gradient))
    result = run.add("g", "MaxPoolGrad", ["x", "dy"], (narrow(ours), routed(x))).compare()
    assert (result.verdict, len(result.excused)) == (verdict, verdict == "agree")


@pytest.mark.parametrize("zeroed", [False, True])
def test_after_a_tie_a_gather_may_differ_only_where_the_indices_do(tmp_path, zeroed):
    scores, table = normal(16, 8), normal(8, 64, seed=3)
    scores[0, :2] = 5, 5.001
    ours, theirs = (side.argmax(1).astype(np.int32) for side in half(scores))
    run = HandMade(tmp_path).add("s", "Data", [], half(scores)).add("t", "Data", [], half(table))
    run.add("best", "ArgMaxV2", ["s"], (ours, theirs))
    run.add("out", "GatherNd", ["t", "best"], (half(table[ours] * (not zeroed))[0], table[theirs]))
    assert run.compare().verdict == ("diverge" if zeroed else "agree")


def test_a_masks_rounding_does_not_make_every_choice_a_tie(tmp_path):
    scores = normal(16, 1000)
    scores[:, :50] -= 10000
    stuck = np.full(16, 999, np.int32), scores.argmax(1).astype(np.int32)
    run = (
        HandMade(tmp_path).add("s", "Data", [], half(scores)).add("best", "ArgMaxV2", ["s"], stuck)
    )
    assert [culprit.op for culprit in run.compare().culprits] == ["best"]


def test_a_winners_rounding_does_not_make_the_runners_up_a_tie(tmp_path):
    powers = np.exp(normal(1, 1000))
    powers[0, 7] = np.exp(14)
    shares = powers / powers.sum()
    top = np.argsort(-shares)[:, :5].astype(np.int32)
    run = HandMade(tmp_path).add("p", "Data", [], half(shares))
    run.add("top", "TopKV2", ["p"], half(shares[0, top]), (np.int32([[7, 0, 1, 2, 3]]), top))
    assert [culprit.op for culprit in run.compare().culprits] == ["top"]


@pytest.mark.parametrize(("step", "culprits"), [(0, []), (1, ["best"])])
def test_a_dump_may_start_with_a_tie(tmp_path, step, culprits):
    net, weights, table = Builder(), normal(32, 64, seed=1), normal(64, 8, seed=2)
    best = net.add("ArgMax", "best", net.add("MatMul", "scores", "x", weights), axis=1, keepdims=0)
    device = NpyDevice(tmp_path, net, [net.add("Gather", "rows", table, best)], SAMPLES)
    next(device.folder.glob("x.*")).unlink()
    ours = in_half(SAMPLES, weights).argmax(1)
    assert (ours != (SAMPLES @ weights).argmax(1)).any()
    ours[:3] = (ours[:3] + step) % 64
    result = device.save("best", ours).save("rows", np.float16(table[ours])).compare()
    assert [op for op, _ in blamed(result)] == culprits
    assert result.verdict == ("diverge" if culprits else "agree")


@pytest.mark.parametrize("use_model", [True, False])
@pytest.mark.parametrize(("last", "culprits"), [(7, []), (2, ["indices"])])
def test_an_index_that_is_computed_from_constants_is_no_tie(tmp_path, use_model, last, culprits):
    net = Builder()
    joined = net.add("Concat", "joined", np.arange(4), np.arange(4, 8), axis=0)
    indices = net.add("Cast", "indices", joined, to=onnx.TensorProto.INT32)
    device = NpyDevice(tmp_path, net, [net.add("Gather", "picked", "x", indices, axis=1)], ROWS)
    ours = np.int32([*range(7), last])
    device.save("joined", np.arange(8)).save("indices", ours).save(
        "picked", np.float16(ROWS[:, ours])
    )
    result = device.compare(use_model=use_model)
    assert [op for op, _ in blamed(result)] == culprits
    assert result.verdict == ("diverge" if culprits else "agree")


@pytest.mark.parametrize(("dtype", "verdict"), [(np.int32, "diverge"), (np.float16, "agree")])
def test_a_comparison_can_tie_only_if_it_reads_floats(tmp_path, dtype, verdict):
    values, mask = np.arange(100), np.arange(100) > 50
    sides = half(values) if dtype is np.float16 else (np.int32(values), np.int32(values))
    run = HandMade(tmp_path).add("x", "Data", [], sides)
    run.add("limit", "Const", [], (dtype(50), None), dumped=False)
    run.add("mask", "Greater", ["x", "limit"], (values >= 50, mask), with_inputs=False)
    assert run.compare().verdict == verdict


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.05, [("roots", "scale")])])
def test_a_fault_is_found_after_a_tie_has_changed_the_number_of_items(tmp_path, gain, culprits):
    net, x = Builder(), ROWS.copy()
    x[0, 0] = 1.0001  # which float16 rounds to the threshold
    places = net.add("NonZero", "places", net.add("Greater", "large", "x", np.float32(1)))
    picked = net.add("GatherND", "picked", "x", net.add("Transpose", "rows", places))
    mean = net.add("ReduceMean", "mean", net.add("Sqrt", "roots", picked))
    device, ours = NpyDevice(tmp_path, net, [mean], x), np.float16(x)
    where, roots = np.argwhere(ours > 1), np.float16(gain * np.sqrt(np.float32(ours[ours > 1])))
    device.save("x", ours).save("large", ours > 1).save("places", where.T.copy())
    device.save("rows", where).save("picked", ours[ours > 1]).save("roots", roots)
    result = device.save("mean", np.float16([roots.mean(dtype=np.float32)])).compare()
    assert blamed(result) == culprits
    assert result.verdict == ("diverge" if culprits else "agree")


def test_suppression_that_keeps_no_box_at_all_is_a_fault(tmp_path):
    net, corners = Builder(), np.float32([[[n, n, n + 1, n + 1] for n in range(20)]])
    kept = net.add("NonMaxSuppression", "kept", corners, "x", np.int64([5]), np.float32([0.5]))
    device = NpyDevice(tmp_path, net, [kept], ROWS[:1, None, :20])
    result = device.save("kept", np.zeros((0, 3), np.int64)).compare()
    assert blamed(result) == [("kept", "invalid_result")]


def test_a_ranking_that_gives_nothing_is_no_tie(tmp_path):
    net = Builder()
    device = NpyDevice(tmp_path, net, [net.add("ArgMax", "best", "x", axis=0)], ROWS)
    assert device.save("best", np.zeros((0, 32), np.int64)).compare().verdict == "inconclusive"


def test_a_tie_is_recognised_without_a_graph(tmp_path):
    assert after_a_tie(tmp_path).compare(graph=False).verdict == "agree"


def test_a_relu_that_flips_near_zero_does_not_condemn_the_gradients(tmp_path):
    features = normal(64, 64)
    features[3, 5] = 1e-9
    run = Device(tmp_path, x=features, gradients=normal(64, 64, seed=1, mean=1))
    run.compute("back", "ReluGrad", ["gradients", "x"], lambda g, x: g * (x > 0))
    assert run.compute("step", "MatMul", ["x", "back"], np.matmul).compare().verdict == "agree"
