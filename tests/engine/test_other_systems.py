"""opdiff inside other people's systems: process pools, pipes and CI jobs."""

import fcntl
import multiprocessing
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import opdiff
from opdiff.core.files import output_folder, publishing
from opdiff.core.tensor import Tensor
from opdiff.formats.names import dump_name
from opdiff.formats.v2 import write_dump
from opdiff.report import terminal
from tests.diagnosis.runs import compared, demo_emulator

TIME = 1_798_780_000_000_000
VALUES = np.linspace(1, 2, 64, dtype=np.float16)
PASSING = b'failures="0" errors="0"'


def dump(folder, op="op", values=VALUES, time=TIME):
    folder.mkdir(parents=True, exist_ok=True)
    write_dump(path := folder / dump_name("Mul", op, 1, time), op, [], [Tensor.of(values)])
    return path


@pytest.fixture
def paths(tmp_path):
    dump(tmp_path / "a"), dump(tmp_path / "r")
    return ["compare", "-m", tmp_path / "a", "-g", tmp_path / "r", "-out", tmp_path / "out"]


def shell(arguments, tail):
    line = shlex.join([sys.executable, "-m", "opdiff", *map(str, arguments)])
    return subprocess.run(f"{line} {tail}", shell=True, capture_output=True, text=True)


def test_compare_works_in_a_pool_of_processes(tmp_path):
    for side in "ar":
        (tmp_path / side).mkdir()
        for n in range(2500):  # enough that it would fork
            np.save(tmp_path / side / f"op{n}.0.{n}.npy", np.float32([n]))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(opdiff.compare, [tmp_path / "a", tmp_path / "r"], {"jobs": 2})
        with pytest.raises(opdiff.OpdiffError, match="missing"):
            pool.apply(opdiff.compare, [tmp_path / "missing", tmp_path / "r"])
    assert (result.verdict, result.coverage.compared) == ("agree", 2500)


@pytest.mark.parametrize("flag", ["--junit", "--model-explorer"])
def test_a_named_pipe_is_written_to_and_stays_a_pipe(cli, paths, tmp_path, flag):
    cli(*paths)
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert cli("report", tmp_path / "out", flag, pipe).code == 0
        assert reader.read()[:1] == (b"<" if flag == "--junit" else b"{")
    assert stat.S_ISFIFO(pipe.lstat().st_mode) and list(tmp_path.glob("pipe*")) == [pipe]


def test_a_named_device_is_written_to(cli, paths):
    reader, terminal_end = os.openpty()
    assert cli(*paths, "--junit", os.ttyname(terminal_end)).code == 0
    assert os.read(reader, 5) == b"<?xml" and os.path.exists(os.ttyname(terminal_end))
    os.close(reader), os.close(terminal_end)


def test_a_named_link_stays_and_its_target_is_kept(cli, paths, tmp_path):
    (tmp_path / "real.xml").write_text("mine")
    (link := tmp_path / "link.xml").symlink_to("real.xml")
    assert cli(*paths, "--junit", link).code == 0
    assert link.is_symlink() and PASSING in link.read_bytes()
    assert [path.read_text() for path in tmp_path.glob("real_*.xml")] == ["mine"]


def test_junit_can_go_to_a_redirected_stdout(paths, tmp_path):
    (link := tmp_path / "stdout").symlink_to("/dev/fd/1")
    assert shell([*paths, "--junit", link], f"> {tmp_path}/log").returncode == 0
    log = (tmp_path / "log").read_text()
    assert log.startswith("<?xml") and "</testsuites>\nAGREE" in log


def test_a_pipe_that_has_a_results_name_is_refused(cli, paths, tmp_path):
    os.mkfifo(pipe := output_folder(tmp_path / "out") / "report.json")
    done = cli(*paths)
    assert (done.code, "is a pipe or a device" in done.err, pipe.is_fifo()) == (2, True, True)


@pytest.mark.parametrize(
    "mistake",
    [
        ["-m", "missing"],
        ["--steps", "7"],
        ["--model", "missing"],
        ["--tolerance", ""],
        ["--nonesuch"],
        ["-r", "x"],
        ["-n", "5"],
    ],
)
def test_a_run_with_no_answer_leaves_no_earlier_pass(cli, paths, tmp_path, mistake):
    junit, out = tmp_path / "junit.xml", tmp_path / "out"
    assert cli(*paths, "--junit", junit).code == 0
    assert cli(*paths, "--junit", junit, *mistake).code == 2
    assert not any(path.exists() for path in (junit, out / "report.json", out / "report.html"))
    assert opdiff.load_report(next(out.glob("report_*.json"))).verdict == "agree"
    assert PASSING in next(tmp_path.glob("junit_*.xml")).read_bytes()


@pytest.mark.parametrize("other", [["-op", "conv1"], ["--mapping"], ["--out=elsewhere"]])
def test_a_mistyped_line_leaves_the_reports_that_it_would_not_replace(cli, paths, tmp_path, other):
    assert (cli(*paths).code, cli(*paths, *other, "--nonesuch").code) == (0, 2)
    assert (tmp_path / "out" / "report.json").exists()


def test_the_earlier_pass_is_gone_before_the_work_starts_and_a_repeat_is_kept_once(paths):
    seen, out = [], paths[6]
    for _ in range(2):
        opdiff.compare(*paths[2:5:2], out=out, progress=lambda *_: seen.extend(os.listdir(out)))
    assert seen and "report.json" not in seen
    assert sorted(path.name for path in out.glob("report*")) == ["report.html", "report.json"]


def test_a_failed_run_leaves_the_users_own_files_alone(cli, paths, tmp_path):
    (own := output_folder(tmp_path / "out") / "report.json").write_text("{}")
    assert cli(*paths, "-m", "missing", "--junit", own).code == 2
    assert list(own.parent.iterdir()) == [own]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no full device")
@pytest.mark.parametrize(
    ("more", "tail", "code"),
    [
        ([], ">&- 2>&-", 0),
        ([], ">/dev/full", 2),
        ([], ">/dev/full 2>/dev/full", 2),
        (["-m", "missing"], "2>/dev/full", 2),
        (["-m", "missing"], "2>&-", 2),
        (["--nonesuch"], "2>/dev/full", 2),
    ],
)
def test_a_closed_or_full_stream_never_reads_as_divergence(paths, more, tail, code):
    done = shell([*paths, *more], tail)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (code, "", False)


def test_a_file_that_a_plugin_leaves_open_is_complete_at_exit(paths, tmp_path):
    (folder := tmp_path / "plugins" / "algorithm").mkdir(parents=True)
    (folder / "alg_Logged.py").write_text(
        f"log = open({str(tmp_path / 'log')!r}, 'w')\n"
        "def compare(ours, theirs, args):\n    log.write('called')\n    return '1', ''\n"
    )
    assert shell([*paths, "-c", folder.parent, "-alg", "Logged"], "").returncode == 0
    assert (tmp_path / "log").read_text() == "called"


def test_kernels_that_cannot_be_compiled_are_one_error_and_no_damaged_file(paths, tmp_path):
    (tmp_path / "numba").mkdir()
    (tmp_path / "numba" / "__init__.py").write_text("raise ImportError('a broken Numba')")
    (tmp_path / "numba" / "_version.py").touch()
    found = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": found, "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "opdiff", *paths]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr.count("ImportError: a broken")) == (2, "", 1)


def test_an_interrupt_that_an_import_turns_into_another_error_is_still_an_interrupt(
    paths, tmp_path
):
    (tmp_path / "orjson.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\n"
        "except KeyboardInterrupt:\n    raise ImportError('a bad install') from None\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    usual = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-m", "opdiff", *paths]
    run = subprocess.run(command, env=environment, capture_output=True, preexec_fn=usual)
    assert (run.returncode, b"install" in run.stderr) == (130, False)


def test_the_printed_flag_is_one_word_to_a_shell(tmp_path):
    from opdiff.emulation.planting import Fault

    demo_emulator().write_run(tmp_path, [Fault("tail", "conv2")])
    result = compared(tmp_path)
    remedy, path = result.culprits[0].remedy, "my results/it's.cfg"
    screen = terminal.screen(replace(result, files={remedy.file: path}))
    flag = screen.split("Add to atc: ")[1].splitlines()[0]
    assert shlex.split(flag) == [remedy.flag.replace(remedy.file, path)]


def test_a_killed_runs_drafts_are_cleared_and_a_live_runs_are_not(cli, paths, tmp_path):
    out = output_folder(tmp_path / "out")
    script = """
import os, sys, pathlib
from opdiff.core.files import publishing
with publishing(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, out / "x"]).returncode == -signal.SIGKILL
    (left,) = out.glob(".*.part")
    (elsewhere := out / f".opdiff-{'0' * 24}.part").touch()  # another machine may be writing it
    (mine := out / ".mine.part").touch()
    with publishing(out / "y") as live:
        cli(*paths)
        assert live.exists()
    cli(*paths)
    assert (left.exists(), elsewhere.exists()) == (False, True)
    os.utime(elsewhere, (0, 0)), os.utime(mine, (0, 0))
    cli(*paths)
    assert list(out.glob(".*.part")) == [mine]


def test_a_lock_that_the_user_holds_on_the_folder_is_not_waited_for(cli, paths, tmp_path):
    fcntl.flock(handle := os.open(output_folder(tmp_path / "out"), os.O_RDONLY), fcntl.LOCK_EX)
    assert cli(*paths).code == 0
    os.close(handle)


def test_the_steps_that_a_batch_leaves_out_are_named(cli, tmp_path):
    demo_emulator().write_run(tmp_path)
    step = next(path.parent for path in (tmp_path / "npu").rglob("*") if path.is_file())
    shutil.copytree(step, step.with_name("7"))
    shutil.copy(tmp_path / "graph.json", output_folder(tmp_path / "graphs"))
    sides = ["-m", tmp_path / "npu", "-g", tmp_path / "reference", "-f", tmp_path / "graphs"]
    done = cli("compare", *sides, "-out", tmp_path / "out")
    assert f"Only the last step, 7, was compared. These steps were not: {step.name}." in done.out
