"""Trees of many steps and ranks, on threads and on a cluster."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import opdiff
from opdiff.core.tensor import Tensor
from opdiff.engine.checkpoints import fingerprint, recalled
from opdiff.formats.names import dump_name
from opdiff.formats.v2 import write_dump
from opdiff.pairing.trees import RunPlace, match_trees
from opdiff.pipeline.series import JOURNAL
from tests.support import DATA, extra, needs_shared

RANKS, STEPS, FAULTY = 8, 20, (11, 5)
OPS = ("matmul", "gelu", "gradient", "allreduce", "update")


def write_tree(root, started, faulty=None):
    """From the faulty step on, the collective spreads the error to every rank."""
    for step, rank in np.ndindex(STEPS, RANKS):
        folder = root / started / str(rank) / f"ge_default_{started}_71" / "2" / str(step)
        folder.mkdir(parents=True)
        values = np.random.default_rng([step, rank]).normal(size=(len(OPS) + 1, 8, 32))
        if faulty and step >= faulty[0]:
            values[0 if step > faulty[0] else 2 if rank == faulty[1] else 4 :] *= 1.5
        tensors = [Tensor.of(x.astype(np.float16)) for x in values]
        for task, op in enumerate(OPS):
            name = dump_name("Custom", op, task, 1_700_000_000_000_000 + task)
            write_dump(folder / name, op, tensors[task : task + 1], tensors[task + 1 : task + 2])
    return root


def finished_in(out):
    return recalled(out / "steps" / JOURNAL)


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    root = tmp_path_factory.mktemp("trees")
    return write_tree(root / "a", "20270101000000", FAULTY), write_tree(
        root / "r", "20270102000000"
    )


@pytest.fixture(scope="module")
def expected(trees, tmp_path_factory):
    return opdiff.compare_series(*trees, tmp_path_factory.mktemp("out"))


def test_one_fault_among_8_ranks_and_20_steps_is_found(expected):
    first = expected.first
    assert (expected.verdict, first.step, first.rank, first.op) == ("diverge", *FAULTY, "gelu")
    assert expected.culprits[0].cause == "scale"
    assert [(cell.step, cell.rank) for cell in expected.cells] == list(np.ndindex(STEPS, RANKS))
    assert {cell.verdict for cell in expected.cells if cell.step < FAULTY[0]} == {"agree"}
    assert (Path(expected.files["html"]).parent / first.folder / "report.html").is_file()


def test_steps_and_ranks_can_be_selected(trees, tmp_path, cli):
    paths = ["-m", trees[0], "-g", trees[1], "-out", tmp_path]
    done = cli("compare", *paths, "--steps", "2,9-10", "--ranks", "5")
    assert (done.code, "All 3 pairs" in done.out) == (0, True)
    done = cli("compare", *paths, "--steps", "10-", "--ranks", "4,5")
    assert (done.code, "step 11, on rank 5, at gelu" in done.out) == (1, True)
    done = cli("compare", *paths, "--steps", "50")
    assert (done.code, "steps 0-19 and ranks 0-7" in done.err) == (2, True)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_run_stopped_halfway_resumes_to_the_same_result(trees, expected, tmp_path, stop):
    command = [sys.executable, "-m", "opdiff", "compare", "-m", trees[0], "-g", trees[1]]
    process = subprocess.Popen(
        [*command, "-out", tmp_path],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while process.poll() is None and len(finished_in(tmp_path)) < 60:
        time.sleep(0.005)
    process.send_signal(stop)
    assert b"Traceback" not in process.communicate()[1]
    assert not (tmp_path / "report.json").exists()
    finished = [tmp_path / name / "report.json" for name in finished_in(tmp_path)]
    written = [path.stat().st_mtime_ns for path in finished]
    resumed = opdiff.compare_series(*trees, tmp_path)
    assert (resumed.cells, resumed.culprits) == (expected.cells, expected.culprits)
    assert resumed.notes == (f"{len(finished)} of 160 pairs of runs were already finished.",)
    assert [path.stat().st_mtime_ns for path in finished] == written


def test_a_result_is_not_reused_once_its_files_or_options_change(trees, tmp_path):
    actual = shutil.copytree(trees[0], tmp_path / "a")

    def run(**options):
        return opdiff.compare_series(actual, trees[1], tmp_path / "out", steps=[0], **options)

    assert (run().notes, run().notes) == ((), ("8 of 8 pairs of runs were already finished.",))
    assert run(tolerance=0.5).notes == ()
    run()
    (path,) = actual.glob("*/3/*/2/0/*gelu*")
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = run()
    assert (changed.first.rank, changed.notes[0][:6]) == (3, "7 of 8")


def test_a_change_behind_a_linked_folder_is_noticed_and_a_loop_of_links_ends(tmp_path):
    for name in ("run", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "run" / "tensors").symlink_to(tmp_path / "elsewhere")
    for name in "ab":
        (tmp_path / "elsewhere" / name).symlink_to(tmp_path / "run")
    (tmp_path / "elsewhere" / "x.npy").write_bytes(b"1")
    before = fingerprint([tmp_path / "run"], None)
    assert fingerprint([tmp_path / "run"], None) == before
    (tmp_path / "elsewhere" / "x.npy").write_bytes(b"22")
    assert fingerprint([tmp_path / "run"], None) != before


def test_a_run_on_one_side_only_leaves_no_answer(trees, tmp_path):
    actual = shutil.copytree(trees[0], tmp_path / "a")
    shutil.rmtree(next(actual.glob("*/3/*/2/1")))
    series = opdiff.compare_series(actual, trees[1], tmp_path / "out", steps=[0, 1])
    assert series.verdict == "inconclusive"
    assert "step 1, on rank 3" in series.summary


@pytest.mark.parametrize(
    ("folder", "place"),
    [
        ("20270101000000/3/resnet/1/10", RunPlace(10, "resnet", 3)),
        ("rank_2/Net/0/9", RunPlace(9, "Net", 2)),
        ("step12/rank7", RunPlace(12, "", 7)),
        ("step4/proc21087", RunPlace(4, "", 0)),
        ("run_1798784501566487_3", RunPlace(3, "", 0)),
        ("1/20", RunPlace(20, "", 1)),
    ],
)
def test_a_folders_name_gives_its_place(folder, place):
    side = (Path("/dump"), [Path("/dump", folder)])
    assert match_trees(side, side)[0].place == place


def test_two_runs_of_one_step_are_not_guessed_between():
    side = (Path("/d"), [Path(f"/d/2027010100000{n}/0/net/1/0") for n in (1, 2)])
    with pytest.raises(opdiff.OpdiffError, match="both step 0 of rank 0"):
        match_trees(side, side)


@needs_shared
def test_real_mindspore_steps_pair(tmp_path):
    root = DATA / "mindspore" / "infer"
    series = opdiff.compare_series(root, shutil.copytree(root, tmp_path / "copy"), tmp_path / "out")
    assert [(cell.step, cell.verdict) for cell in series.cells] == [(0, "agree"), (1, "agree")]


@pytest.fixture
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with extra("distributed").LocalCluster(dashboard_address=None, **options) as running:
        yield running


def test_a_cluster_gives_the_same_result_though_a_worker_is_killed(
    trees, expected, cluster, tmp_path
):
    victim, killed = next(iter(cluster.workers.values())).pid, []

    def kill_midway(done, total):
        if done == 10:
            os.kill(victim, signal.SIGKILL)
            killed.append(len(list(tmp_path.rglob("report.json"))))

    address = cluster.scheduler_address
    series = opdiff.compare_series(*trees, tmp_path, scheduler=address, progress=kill_midway)
    assert killed[0] < len(expected.cells)
    assert (series.cells, series.culprits) == (expected.cells, expected.culprits)


def test_a_cluster_measures_one_run_as_threads_do(cluster, tmp_path, monkeypatch):
    from opdiff.emulation.planting import Fault
    from opdiff.pairing import measuring
    from tests.diagnosis.runs import compared, demo_emulator

    monkeypatch.setattr(measuring, "_SHARED", 50_000)  # so that some tensors are split, too
    monkeypatch.chdir(tmp_path)
    demo_emulator().write_run(tmp_path, [Fault("tail", "conv2")])
    remote = compared(Path(), scheduler=cluster.scheduler_address)
    assert (
        remote.tensors == compared(tmp_path, jobs=2).tensors == compared(tmp_path, jobs=1).tensors
    )
    assert remote.culprits[0].cause == "tail"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--ranks", "0,9", "--steps", "0"], "Rank 9 was asked for"),
        (["--ranks", "6-9", "--steps", "0"], "Rank 8 was asked for"),
        (["--ranks", "0,9", "--steps", "0"], "Their ranks are: 0, 1"),
        (["--steps", "1,20"], "Their steps are: 0, 1"),
        (["--steps", "0,20"], "Step 20 was asked for"),
        (["--steps", "0,30-"], "Step 30- was asked for"),
    ],
)
def test_a_rank_or_step_that_neither_tree_has_is_an_error(trees, tmp_path, cli, flags, said):
    done = cli("compare", "-m", trees[0], "-g", trees[1], "-out", tmp_path, *flags)
    assert (done.code, said in done.err) == (2, True)


def test_python_selections_are_checked_too_and_a_range_that_ends_early_is_noted(trees, tmp_path):
    with pytest.raises(opdiff.OpdiffError, match="Step 25 was asked for"):
        opdiff.compare_series(*trees, tmp_path, steps={0, 25})
    series = opdiff.compare_series(*trees, tmp_path, steps=range(19, 99), ranks=[0])
    assert series.notes[0].startswith("Steps 19-98 were asked for, but the last of them")


def test_a_step_that_lacks_most_of_its_operators_is_named(trees, tmp_path):
    actual = shutil.copytree(trees[0], tmp_path / "a")
    for path in sorted(actual.glob("*/3/*/2/1/*"))[1:]:
        path.unlink()
    series = opdiff.compare_series(actual, trees[1], tmp_path / "out", steps=[0, 1], ranks=[3])
    assert [cell.verdict for cell in series.cells] == ["agree", "inconclusive"]
    assert "step 1, on rank 3. The dump lacks update" in series.summary


def test_in_a_long_series_pairs_that_agree_keep_only_their_json(trees, tmp_path, monkeypatch):
    monkeypatch.setattr("opdiff.pipeline.series.MOST_PAGES", 2)
    for _ in ("compared", "resumed"):
        series = opdiff.compare_series(*trees, tmp_path, steps=[9, 10, 11], ranks=[5])
        assert [cell.has_page for cell in series.cells] == [False, False, True]
    assert os.listdir(tmp_path / series.cells[0].folder) == ["report.json"]
    for cell in series.cells:
        report = opdiff.load_report(tmp_path / cell.folder)
        assert (report.verdict, report.moment.step) == (cell.verdict, cell.step)
    (cell,) = opdiff.compare_series(*trees, tmp_path, steps=[9], ranks=[5]).cells
    assert cell.has_page and (tmp_path / cell.folder / "report.html").is_file()


def test_a_journal_that_was_cut_or_edited_costs_only_those_pairs(trees, tmp_path):
    opdiff.compare_series(*trees, tmp_path, steps=[0])
    journal = tmp_path / "steps" / JOURNAL
    journal.write_text(journal.read_text().replace('"depth"', '"deep"', 1)[:-20])
    for resumed in (6, 8):
        assert opdiff.compare_series(*trees, tmp_path, steps=[0]).notes[0][:6] == f"{resumed} of 8"


def test_helper_processes_beside_a_steps_ranks_are_no_runs():
    side = (Path("/d"), [Path("/d/step0", name) for name in ("rank0", "proc71", "proc72")])
    assert [match.actual.name for match in match_trees(side, side)] == ["rank0"]


def test_a_tree_against_itself_never_agrees(trees, tmp_path):
    series = opdiff.compare_series(trees[1], trees[1], tmp_path, steps=[0])
    assert (series.verdict, series.summary[:10]) == ("inconclusive", "All 8 runs")


def test_a_models_results_are_summed_over_its_inferences(tmp_path):
    from opdiff.formats.runs import find_runs
    from tests.diagnosis.runs import compared, demo_emulator

    demo_emulator().write_run(tmp_path)
    (one,) = compared(tmp_path).outputs
    for side, step in np.ndindex(2, 3):
        (run,) = find_runs(tmp_path / ("npu", "reference")[side])
        shutil.copytree(run, tmp_path / f"side{side}/step{step}")
    sides = tmp_path / "side0", tmp_path / "side1"
    for _ in ("compared", "resumed"):
        series = opdiff.compare_series(*sides, tmp_path / "out", tmp_path / "graph.json")
        (note,) = (note for note in series.notes if note.startswith(one.name))
        assert f"Rows: {3 * one.count}." in note
