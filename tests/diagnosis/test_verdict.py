"""When there is no answer, and what the command does about it."""

import json
import os

import numpy as np
import pytest

import opdiff
from opdiff.emulation.planting import Fault
from opdiff.pipeline import comparison as comparing
from tests.diagnosis.runs import blamed, compared, demo_emulator, edit_reference


@pytest.fixture(scope="module")
def emulator():
    return demo_emulator()


@pytest.fixture
def run(tmp_path, emulator):
    emulator.write_run(tmp_path)
    return tmp_path


def command(folder):
    paths = {"-m": "npu", "-g": "reference", "-f": "graph.json", "-out": "out"}
    return ["compare", *(x for flag, name in paths.items() for x in (flag, folder / name))]


def remove_references(folder, *names):
    for name in names:
        next((folder / "reference").glob(f"{name}.0.*")).unlink()


def test_exit_codes_follow_the_verdict_except_as_msaccucmp(run, emulator, cli):
    def codes():
        return [cli(*command(run), prog=prog).code for prog in ("opdiff", "msaccucmp")]

    assert codes() == [0, 0]
    remove_references(run, "scores")
    assert codes() == [2, 0]
    emulator.write_run(run, [Fault("tail")])
    assert codes() == [1, 0]


def test_an_uncompared_model_output_leaves_no_answer(run):
    remove_references(run, "scores")
    result = compared(run)
    assert result.verdict == "inconclusive"
    assert "model output" in result.summary


def test_too_few_references_leave_no_answer(run):
    remove_references(run, "relu1", "relu2", "relu3", "relu4", "pool", "norm")
    assert compared(run).verdict == "inconclusive"
    assert compared(run, min_coverage=0.3).verdict == "agree"


def test_a_shape_mismatch_leaves_no_answer(run):
    edit_reference(run, "relu2", lambda x: x[:, :20])
    assert compared(run).verdict == "inconclusive"


def test_pairing_nothing_lists_both_sides(run):
    for path in (run / "reference").iterdir():
        path.rename(path.with_name(f"other_{path.name}"))
    summary = compared(run).summary
    assert "Nothing was paired" in summary and "image" in summary and "other_image" in summary


@pytest.mark.parametrize("pattern", ["npu/**/Conv2D.conv2*", "reference/relu2.*"])
@pytest.mark.parametrize("keep", [0, 5, 0.9])
def test_a_truncated_file_costs_only_its_own_rows(run, cli, pattern, keep):
    (path,) = run.glob(pattern)
    os.truncate(path, int(keep if keep >= 1 else keep * path.stat().st_size))
    done, result = cli(*command(run)), compared(run)
    assert done.code == 2 and path.name in done.out
    assert {op.name: op.state for op in result.ops}["conv2relu2"] == "not_compared"
    assert result.tensor("conv4relu4:output:0").status == "agrees"


def test_a_file_that_shrinks_while_it_is_read_costs_only_its_own_rows(run, monkeypatch):
    (path,) = run.glob("reference/relu2.*")
    measure_any = comparing.measure_any

    def after_planning(*args):
        os.truncate(path, 200)
        return measure_any(*args)

    monkeypatch.setattr(comparing, "measure_any", after_planning)
    result = compared(run)
    assert result.verdict == "inconclusive"
    assert path.name in result.summary and "shrank" in result.summary
    assert result.tensor("conv4relu4:output:0").status == "agrees"


def test_a_divergence_is_reported_beside_a_damaged_file(tmp_path, emulator):
    (planted,) = emulator.write_run(tmp_path, [Fault("scale", "conv2")]).planted
    os.truncate(next(tmp_path.glob("reference/relu4.*")), 10)
    assert blamed(compared(tmp_path)) == [(planted.op, "scale")]


def test_nan_on_both_sides_is_no_agreement(tmp_path):
    for side in ("a", "r"):
        np.save(tmp_path / f"{side}.npy", np.full(5, np.nan))
    assert opdiff.compare(tmp_path / "a.npy", tmp_path / "r.npy").verdict == "inconclusive"


def test_an_earlier_report_is_kept_under_its_time(run, emulator, cli):
    cli(*command(run))
    emulator.write_run(run, [Fault("tail")])
    cli(*command(run))
    (earlier,) = (run / "out").glob("report_*.json")
    verdicts = [
        json.loads(x.read_text())["verdict"] for x in (earlier, run / "out" / "report.json")
    ]
    assert verdicts == ["agree", "diverge"]
    assert len(list((run / "out").glob("result_*.csv"))) == 2


def test_the_model_alone_serves_as_the_reference(tmp_path, emulator):
    (planted,) = emulator.write_run(tmp_path, [Fault("scale", "conv2")]).planted
    result = opdiff.compare(tmp_path / "npu", model=tmp_path / "model.onnx")
    assert blamed(result) == [(planted.op, "scale")]
    assert any("preprocessing was not checked" in note for note in result.notes)


def test_extract_saves_a_reproducer_that_runs(tmp_path, emulator, cli):
    import onnxruntime

    emulator.write_run(tmp_path, [Fault("tail", "conv2", 0.1, "zero")])
    assert cli("extract", *command(tmp_path)[1:], "--model", tmp_path / "model.onnx").code == 0
    saved = tmp_path / "out" / "reproducer"
    assert json.loads((saved / "operator.json").read_text())["originals"] == [
        "conv2",
        "bn2",
        "relu2",
    ]
    session = onnxruntime.InferenceSession(saved / "subgraph.onnx")
    (result,) = session.run(
        None, {session.get_inputs()[0].name: np.load(saved / "subgraph_input_0.npy")}
    )
    np.testing.assert_allclose(result, np.load(saved / "output_0.reference.npy"), atol=0.02)
    assert np.abs(result - np.load(saved / "output_0.actual.npy")).max() > 0.5


def test_extract_takes_an_original_nodes_name(run, cli):
    assert cli("extract", *command(run)[1:], "-op", "bn2").code == 0
    assert "conv2relu2" in (run / "out" / "reproducer" / "operator.json").read_text()


def test_extract_suggests_names(run, cli):
    done = cli("extract", *command(run)[1:], "-op", "conv2rleu2")
    assert done.code == 2 and "conv2relu2" in done.err


def test_listing_the_pairs_names_a_damaged_file(run, cli):
    (path,) = run.glob("npu/**/Conv2D.conv2*")
    os.truncate(path, 500)
    done = cli(*command(run), "-map")
    assert done.code == 2 and path.name in done.err


@pytest.mark.parametrize("edited", [False, True])
def test_an_earlier_runs_advice_is_set_aside_unless_the_user_edited_it(run, emulator, cli, edited):
    emulator.write_run(run / "faulty", [Fault("tail", "conv2")])
    cli(*command(run / "faulty"), "-out", run / "out", "-advisor")
    remedy = run / "out" / "fusion_switch.cfg"
    remedy.write_text(remedy.read_text() + "\n" * edited)
    assert cli(*command(run)).code == 0
    assert remedy.exists() == edited and len([*remedy.parent.glob("fusion_switch*")]) == 1
    assert [x.name == "advisor_summary.txt" for x in remedy.parent.glob("advisor*")] == [False]


def test_one_operator_compares_with_a_reference_made_from_the_model(run, cli):
    flags = ["-m", run / "npu", "-f", run / "graph.json", "--model", run / "model.onnx"]
    done = cli("compare", *flags, "-op", "conv2relu2", "-out", run / "out")
    assert (done.code, done.out[:5]) == (0, "AGREE")
