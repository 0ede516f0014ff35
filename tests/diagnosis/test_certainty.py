"""A verdict says how sure it is, and every command gives the same one."""

import numpy as np
import pytest

import opdiff
from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import HandMade, demo_emulator, half, normal
from tests.emulation.networks import DEMO_KINDS

X = normal(32, 32)


@pytest.mark.parametrize(
    ("kind", "evidence", "is_cleared"),
    [("Neg", "2 replayed, 0 judged", True), ("Custom", "1 replayed, 1 judged", False)],
)
def test_only_replay_lets_agree_say_look_outside(tmp_path, kind, evidence, is_cleared):
    run = HandMade(tmp_path).add("x", "Data", [], half(X)).add("a", kind, ["x"], half(-X))
    result = run.add("b", "Abs", ["a"], half(abs(X))).compare()
    assert result.verdict == "agree" and ("look outside" in result.summary) == is_cleared
    assert all(x in result.summary for x in (evidence, "0 unchecked", "would have shown"))


@pytest.mark.parametrize("kept", [30, 2])
def test_a_series_says_that_a_step_lacks_dumps(tmp_path, kept):
    for side, step in np.ndindex(2, 3):
        run = HandMade(tmp_path / f"made{side}{step}")
        for n in range(kept if (side, step) == (0, 1) else 30):
            run.add(f"op{n}", "Mul", [], half(normal(40, seed=n)))
        folder = tmp_path / f"side{side}/20260305120000/0/net/1"
        folder.mkdir(parents=True, exist_ok=True)
        (run.folder / "npu").rename(folder / str(step))
    series = opdiff.compare_series(tmp_path / "side0", tmp_path / "side1", tmp_path / "out")
    assert series.verdict == ("inconclusive" if kept < 30 else "agree")
    assert ("step 1, on rank 0. The dump lacks op29" in series.summary) == (kept < 30)


@pytest.fixture(scope="module")
def emulator():
    return demo_emulator()


@pytest.mark.parametrize("kind", [None, *DEMO_KINDS])
def test_the_commands_never_contradict_each_other(tmp_path, emulator, kind):
    is_large = kind in ("nan", "tail", "range", "overwritten")  # these need many elements
    emulator.write_run(tmp_path, [Fault(kind, "conv2" if is_large else None)] if kind else [])
    sides, graph = (tmp_path / "npu", tmp_path / "reference"), tmp_path / "graph.json"
    whole = opdiff.compare(*sides, graph)
    assert bool(whole.culprits) == bool(kind)
    outputs = [x for x in whole.tensors if x.direction == "output" and x.stats]
    shown = {culprit.tensor for culprit in whole.culprits}
    for tensor in (x for x in outputs if x.name in shown or x in (outputs[1], outputs[-1])):
        verdict = {"agrees": "agree", "diverges": "diverge"}[tensor.status]
        single = opdiff.compare_op(*sides, tensor.op, graph, output=tensor.slot, details=False)
        assert single.tensor.verdict == verdict, tensor.name
        alone = opdiff.file_compare(tensor.actual.path, tensor.reference.path, output=tensor.slot)
        # Two files cannot be replayed, so they may miss a fault that is within the tolerance.
        is_subtle = tensor.own_error and tensor.error < tensor.tolerance
        assert alone.verdict == verdict or (is_subtle and alone.verdict == "agree"), tensor.name
