"""For each rule, the smallest run in which it answers, and what report.json then says."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import opdiff
from opdiff.diagnosis.rules import RULES
from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, NpyDevice, half, normal
from tests.support import DATA, needs_shared

X, OTHER = normal(32, 64), normal(32, 64, seed=1)


def after_input(folder):
    return HandMade(folder).add("x", "Data", [], half(X))


def off(actual, reference):
    return half(actual)[0], np.float32(reference)


def shown_by_files(folder):
    return after_input(folder).add("op", "Relu", ["x"], off(X[:20].clip(0), X.clip(0)))


def no_evidence(folder):
    return after_input(folder).add("op", "Custom", ["x"], (half(X)[0], None))


def random_numbers(folder):
    return after_input(folder).add("op", "RandomStandardNormal", [], off(X, OTHER))


def wrong_reference(folder):
    run = after_input(folder).add("op", "Custom", ["x"], off(OTHER, OTHER.clip(0)))
    return run.add("relu", "Relu", ["op"], half(OTHER.clip(0)))


def saved_elsewhere(folder):
    run = after_input(folder).add("op", "Custom", ["x"], off(OTHER.clip(0), OTHER))
    return run.add("relu", "Relu", ["op"], half(OTHER.clip(0)))


def hidden_by_fault(folder):
    run = after_input(folder).add("bad", "Custom", ["x"], off(OTHER, X))
    return run.add("op", "Custom", ["bad"], off(2 * OTHER, 2 * X))


def hidden_by_choice(folder):
    run = HandMade(folder).add("noise", "RandomStandardNormal", [], off(X, OTHER))
    return run.add("op", "Custom", ["noise"], off(2 * X, 2 * OTHER))


def tie(folder):
    scores = X.copy()
    scores[0, :2] = 9, 9.001
    run = HandMade(folder).add("x", "Data", [], half(scores))
    return run.add("op", "ArgMaxV2", ["x"], (half(scores)[0].argmax(1), scores.argmax(1)))


def zero_sum(folder):
    terms = normal(4096, 32)
    terms -= terms.mean(0)
    run = HandMade(folder).add("dy", "Data", [], half(terms))
    return run.add("op", "BiasAddGrad", ["dy"], off(half(terms)[0].sum(0, "f4"), terms.sum(0)))


def amplified(folder):
    a, b = half(300 + X), half(300 + OTHER)
    run = HandMade(folder).add("a", "Data", [], a).add("b", "Data", [], b)
    return run.add("op", "Sub", ["a", "b"], (a[0] - b[0], a[1] - b[1]))


def within_allowance(folder):
    return after_input(folder).add("op", "Abs", ["x"], half(abs(X)))


def unconfirmed_replay(folder):
    run = after_input(folder).add("op", "Abs", ["x"], (half(-X)[0], None))
    return run.add("next", "Custom", ["op"], half(X))


def gap_already_blamed(folder):
    run = after_input(folder).add("gap", "Custom", ["x"], half(X), dumped=False)
    run.add("first", "Custom", ["gap"], off(1.5 * X, X), with_inputs=False)
    return run.add("op", "Custom", ["gap"], off(-1.5 * X, -X), with_inputs=False)


def unusual(folder):
    return after_input(folder).add("op", "Abs", ["x"], off(abs(X) + OTHER / 700, abs(X)))


def own_error(folder):
    return after_input(folder).add("op", "Abs", ["x"], off(1.02 * abs(X), abs(X)))


def other_computation(folder):
    run = after_input(folder).add("k", "Const", [], (half(OTHER)[0], None))
    return run.add("op", "Add", ["x", "k"], off(half(X)[0] + half(OTHER)[0], X + 2 * OTHER))


def error_grew(folder):
    return after_input(folder).add("op", "Custom", ["x"], off(X + OTHER / 10, X))


def differs_at_start(folder):
    return HandMade(folder).add("op", "Data", [], off(OTHER, X))


# The run, and the `check`, `basis` and `standing` of its operator "op".
CASES = {
    shown_by_files: ("wrong", None, []),
    no_evidence: ("unchecked", None, []),
    random_numbers: ("sound", None, []),
    wrong_reference: ("unchecked", None, []),
    saved_elsewhere: ("unchecked", None, []),
    hidden_by_fault: ("unchecked", None, ["after_fault", "inherits"]),
    hidden_by_choice: ("unchecked", None, ["after_choice", "inherits"]),
    tie: ("sound", "operator", []),
    zero_sum: ("sound", "operator", []),
    amplified: ("sound", "operator", []),
    within_allowance: ("sound", "operator", []),
    unconfirmed_replay: ("unchecked", None, []),
    gap_already_blamed: ("unchecked", None, ["after_fault", "in_wrong_gap"]),
    unusual: ("sound", "operator", []),
    own_error: ("wrong", "operator", []),
    other_computation: ("wrong", "operator", []),
    error_grew: ("wrong", "growth", []),
    differs_at_start: ("wrong", "tolerance", []),
}


def reported(run, name="op"):
    run.compare(out=run.folder / "out", jobs=1)
    ops = json.loads((run.folder / "out" / "report.json").read_text())["ops"]
    return next(op for op in ops if op["name"] == name)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_the_report_names_the_rule_and_what_it_saw(tmp_path, case):
    op = reported(case(tmp_path))
    assert (op["rule"], op["check"], op["basis"], op["standing"]) == (case.__name__, *CASES[case])


def test_every_rule_has_a_case():
    tested = {case.__name__ for case in CASES} | {
        name.removeprefix("test_") for name in globals() if name.startswith("test_")
    }
    assert {rule.__name__ for rule in RULES} <= tested


def test_the_excess_is_the_error_over_its_allowance(tmp_path):
    """A float16 operator may add 12 roundings of 2**-11, and no input's error allows more."""
    run = HandMade(tmp_path).add("x", "Data", [], half(np.sign(X)))
    noise = np.sign(OTHER) / 64
    op = reported(run.add("op", "Custom", ["x"], off(np.sign(X) + noise, np.sign(X))))
    assert op["excess"] == pytest.approx(2**-6 / (12 * 2**-11))
    assert "cannot compute this type" in op["declined"]


def test_ranked_in_gap(tmp_path):
    net, x = Builder(), 1 + normal(8, 256, scale=1e-3)
    net.add("TopK", "top", "x", np.int64([16]))
    net.nodes[-1].output.append("best")
    table = normal(256, 8)
    device = NpyDevice(tmp_path, net, [net.add("Gather", "op", table, "best")], x)
    order = np.argsort(-half(x)[0], kind="stable")[:, :16]
    result = device.save("op", half(table[order])[0]).compare()
    assert {op.name: op.rule for op in result.ops}["op"] == "ranked_in_gap"
    assert result.verdict == "inconclusive"


def test_inherited_drift(tmp_path):
    """A CANN tree. The same weights are a fault at the first step, and drift at a later one."""
    for step, moved in enumerate((X, X + OTHER / 10)):
        run = HandMade(tmp_path / str(step)).add("op", "Variable", [], off(moved, X))
        run.add("relu", "Relu", ["op"], off(half(moved)[0].clip(0), X.clip(0)))
        run.add("grad", "ReluGrad", [], half(OTHER)).compare()
        for side in ("npu", "reference"):
            shutil.copytree(run.folder / side, tmp_path / side / f"step{step}")
    graph, out = run.folder / "graph.json", tmp_path / "out"
    series = opdiff.compare_series(tmp_path / "npu", tmp_path / "reference", out, graph, jobs=1)
    assert [cell.verdict for cell in series.cells] == ["agree", "inconclusive"]
    weight, reader = opdiff.load_report(out / series.cells[1].folder).ops[:2]
    assert (weight.rule, reader.check, reader.standing) == (
        "inherited_drift",
        "sound",
        ("after_drift",),
    )
    assert [each.op for each in run.compare().culprits] == ["op"]


def test_gradient_of_fault(tmp_path):
    from tests.pytorch.models import Net, after, recorded, step

    faulty = Net()
    after(faulty.a.out, lambda y: 1.3 * y)
    result = opdiff.compare(recorded(faulty, tmp_path / "npu"), model=Net(), step=step)
    rules = {op.name: op.rule for op in result.ops}
    assert rules["model.a.out.forward.0"] == "own_error"
    assert rules["model.a.out.backward.0"] == "gradient_of_fault"


@needs_shared
def test_statistics_after_change(tmp_path):

    dumps = DATA / "msprobe" / "llama"
    result = opdiff.compare(dumps / "stat_L0_fp32_eps", dumps / "stat_L0_fp32_reference")
    last = result.ops[-1]
    assert (last.rule, last.check) == ("statistics_after_change", "unchecked")


@needs_shared
def test_suspect_statistics(tmp_path):
    reference = DATA / "msprobe" / "llama" / "stat_L0_bf16_reference"
    (path,) = shutil.copytree(reference, tmp_path / "npu").rglob("dump.json")
    dump = json.loads(path.read_text())
    name = next(x for x in dump["data"] if "layers.1.mlp.up_proj" in x and "forward" in x)
    for key in ("Max", "Min", "Mean", "Norm"):
        dump["data"][name]["output"][0][key] *= 1.03
    path.write_text(json.dumps(dump))
    result = opdiff.compare(tmp_path / "npu", reference, out=tmp_path / "out")
    (suspect,) = (x for x in result.ops if x.name == name)
    assert (result.verdict, suspect.check) == ("inconclusive", "unchecked")
    assert suspect.rule == "suspect_statistics"
    assert (
        name in json.loads(Path(result.files["msprobe_config.json"]).read_text())["tensor"]["list"]
    )
