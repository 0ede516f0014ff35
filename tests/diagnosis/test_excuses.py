"""A tie or a random number explains what it changed, and nothing else."""

import numpy as np
import pytest

from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, compared, emulator_of, half, normal

X = normal(24, 80)
DROPPED = [X * (normal(24, 80, seed=seed) > -0.84) / 0.8 for seed in (1, 2)]
DRAWN = half(DROPPED[0])[0], DROPPED[1]


def inserted(run, name):
    run.ops[name] = run.ops[name]._replace(originals=())
    return run


def undumped_dropout(run):
    run.add("drop", "DropOutDoMask", ["x"], DRAWN, dumped=False)
    return inserted(run.add("choice", "TransData", ["drop"], (DRAWN[0], None)), "choice")


def inserted_dropout(run):
    return inserted(run.add("choice", "DropOutDoMask", ["x"], DRAWN), "choice")


def inserted_tie(run):
    run.add("scores", "Data", [], half([[0, 3, 1, 3.0002]]))
    return inserted(run.add("choice", "ArgMaxV2", ["scores"], np.int32([[1], [3]])), "choice")


@pytest.mark.parametrize("choice", [undumped_dropout, inserted_dropout, inserted_tie])
def test_a_choice_that_the_compiler_made_hides_no_garbage(tmp_path, choice):
    run = choice(HandMade(tmp_path).add("x", "Data", [], half(X)))
    garbage = half(normal(24, 12, scale=30))[0], normal(24, 12, seed=5)
    assert run.add("head", "FullyConnection", ["choice"], garbage).compare().verdict != "agree"


def test_the_second_best_is_no_tie_when_its_own_scores_are_clear(tmp_path):
    scores = normal(1, 600)
    scores[0, 40:42] = 5.1, 5.0
    ours = scores + normal(1, 600, seed=1, scale=0.015)
    ours[0, 40:42] = 5.15, 4.95
    run = HandMade(tmp_path).add("scores", "FullyConnection", [], (half(ours)[0], scores))
    run.add("op", "ArgMaxV2", ["scores"], (np.int32([41]), np.int64([40])))
    assert blamed(run.compare()) == [("op", "invalid_result")]


@pytest.mark.parametrize("reference", [np.zeros_like(X), None], ids=["zeros", "none"])
def test_without_a_graph_nan_is_not_excused_by_what_runs_next(tmp_path, reference):
    run = HandMade(tmp_path)
    for n in range(10):
        run.add(f"body{n}", "Mul", [], half(normal(24, 80, seed=n)))
    run.add("op", "MatMul", [], (half(X * np.nan)[0], reference))
    run.add("next", "Add", [], half(np.zeros_like(X))).add("last", "Mul", [], half(X))
    assert compared(tmp_path, graph=False).verdict != "agree"


def test_an_output_computed_from_a_variable_must_have_the_right_shape(tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], half(X)).add("y", "Abs", ["x"], half(abs(X)))
    run.add("w", "Variable", [], half(X)).add("op", "Neg", ["w"], (half(X[:, :50])[0], -X))
    assert run.compare().verdict != "agree"


def selected_sign(net):
    hidden = net.add("Tanh", "tanh", net.add("MatMul", "fc1", "x", normal(96, 96, scale=0.1)))
    a = net.add("MatMul", "fc2", hidden, normal(96, 96, seed=1, scale=0.25))
    is_low, leak = net.add("Less", "low", a, np.float32(0)), net.add("Mul", "leak", a, X[0, 0])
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
    net, mask = Builder(), np.float32(X > 0)
    y = net.add("Equal", "op", net.add("Mul", "scaled", "x", np.float32(3)), np.float32(3))
    result = NpyDevice(tmp_path, net, [y], mask).save("op", fault(X > 0)).compare(min_coverage=0)
    assert [culprit.op for culprit in result.culprits] == culprits


def test_dropout_that_is_active_in_inference_is_a_fault(tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    result = run.add("op", "Dropout", ["x"], (DRAWN[0], X)).compare()
    assert [culprit.op for culprit in result.culprits] == ["op"]


@pytest.mark.parametrize(("is_sorted", "check"), [(False, "sound"), (True, "wrong")])
def test_top_k_may_give_any_order_unless_it_is_sorted(tmp_path, is_sorted, check):
    best = np.argsort(-X)[:, :4]
    values, order = np.take_along_axis(X, best, 1), [2, 0, 3, 1]
    pairs = (half(values[:, order])[0], values), (best[:, order], best)
    attrs = {"dim": -1, "largest": True, "sorted": is_sorted}
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    result = run.add("op", "TopKD", ["x"], *pairs, attrs=attrs).compare()
    assert (result.ops[-1].check, bool(result.culprits)) == (check, is_sorted)
