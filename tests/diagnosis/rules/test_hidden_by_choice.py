"""The rule `hidden_by_choice`: where it must answer, and where it must not."""

import numpy as np
import pytest

import opdiff
from opdiff.core.tensor import Tensor
from opdiff.formats.names import dump_name
from opdiff.formats.v2 import write_dump
from tests.diagnosis.runs import TIME, HandMade, half, normal
from tests.diagnosis.small_runs import (
    DRAWN,
    VALUES,
    after_a_tie,
    excused,
    flipped_gate,
    gain,
    narrow,
    setting,
)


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
    run = choice(HandMade(tmp_path).add("x", "Data", [], half(VALUES)))
    garbage = half(normal(24, 12, scale=30))[0], normal(24, 12, seed=5)
    assert run.add("head", "FullyConnection", ["choice"], garbage).compare().verdict != "agree"


@pytest.mark.parametrize(("kind", "verdict"), [("Add", "agree"), ("Custom", "inconclusive")])
def test_what_follows_a_random_operator_agrees_only_if_it_is_replayed(tmp_path, kind, verdict):
    x, ours, theirs = (normal(30, 30, seed=seed) for seed in range(3))
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    run.add("noise", "RandomStandardNormal", [], (half(ours)[0], theirs))
    run.add("sum", kind, ["x", "noise"], (half(x)[0] + half(ours)[0], x + theirs))
    result = run.compare()
    assert (result.verdict, excused(result)) == (verdict, [("noise", "random")])


def test_a_flipped_gate_is_no_cover_for_error_that_keeps_growing(tmp_path):
    (run, _), last, values = flipped_gate(tmp_path), "gate", normal(64, 256, seed=10)
    for n in range(10):
        noisy = values + normal(64, 256, seed=30, scale=0.004 * 1.8**n)
        run.add(f"k{n}", "Custom", [last], (narrow(noisy), values))
        last = f"k{n}"
    assert run.compare().verdict != "agree"


def test_without_edges_a_tie_does_not_vouch_for_what_follows(tmp_path):
    scores, x = normal(16, 8), normal(16, 64, seed=3)
    scores[0, :2] = 5, 5.001
    ours, theirs = (side.argmax(1).astype(np.int32) for side in half(scores))
    for side, s, best, factor in (("a", half(scores)[0], ours, 0), ("r", scores, theirs, 1)):
        (tmp_path / side).mkdir()
        product = np.float32(factor * x * (1 + best[:, None]))
        calls = [("MatMul", [x], s), ("ArgMax", [s], best), ("Custom", [x, best], product)]
        for task, (kind, inputs, output) in enumerate(calls):
            path = tmp_path / side / dump_name(kind, kind.lower(), task, TIME + task)
            write_dump(path, kind.lower(), [*map(Tensor.of, inputs)], [Tensor.of(output)])
    result = opdiff.compare(tmp_path / "a", tmp_path / "r")
    assert (result.verdict, result.excused[0].cause) == ("inconclusive", "tie")


@pytest.mark.parametrize(
    ("kind", "fault", "verdict"),
    [
        ("Tanh", None, "agree"),
        ("Tanh", gain(1.02), "diverge"),
        ("Custom", None, "inconclusive"),
        ("Custom", gain(255), "diverge"),
        ("Custom", setting(77, np.nan), "diverge"),
    ],
)
def test_a_tie_does_not_vouch_for_what_is_computed_after_it(tmp_path, kind, fault, verdict):
    result = after_a_tie(tmp_path).compute("out", kind, ["rows"], np.tanh, fault).compare()
    assert result.verdict == verdict
    assert [culprit.op for culprit in result.culprits] == ["out"] * (verdict == "diverge")
