"""A Dask run that loses its cluster. Everything is started here, on loopback."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import opdiff
from opdiff.engine import cluster
from tests.engine.test_other_systems import dump
from tests.support import extra

LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
STEPS = 200  # more than are ever in flight on one worker


@pytest.fixture
def started(tmp_path):
    distributed, processes = extra("distributed"), {}
    environment = {**os.environ, "DASK_TEMPORARY_DIRECTORY": str(tmp_path)}

    def start(role, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *LOCAL, *arguments]
        processes[role] = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)

    try:
        start("scheduler", "--port", "0", "--scheduler-file", file := tmp_path / "scheduler.json")
        start("worker", "--scheduler-file", file, "--no-nanny", "--nthreads", "1")
        while not (file.exists() and file.read_text().rstrip().endswith("}")):
            assert processes["scheduler"].poll() is None
            time.sleep(0.05)
        address = json.loads(file.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(1, timeout=120)
        yield address, processes
    finally:
        for process in processes.values():
            process.kill()
            process.wait()


@pytest.mark.parametrize(
    ("victim", "stop", "said"),
    [
        ("worker", signal.SIGKILL, "has had no workers"),
        ("scheduler", signal.SIGKILL, "no longer answers"),
        ("scheduler", signal.SIGSTOP, "no longer answers"),  # as when the network parts
    ],
)
def test_a_run_ends_with_a_message_and_resumes(started, tmp_path, monkeypatch, victim, stop, said):
    address, processes = started
    trees = [tmp_path / side for side in "ar"]
    for tree in trees:
        for step in range(STEPS):
            dump(tree / f"step{step}")

    def lose(done, total):
        if done == 5:
            monkeypatch.setattr(cluster, "PATIENCE_SECONDS", 2)
            processes[victim].send_signal(stop)

    with pytest.raises(opdiff.OpdiffError, match=said):
        opdiff.compare_series(*trees, tmp_path / "out", scheduler=address, progress=lose)
    assert not (tmp_path / "out/report.json").exists()
    resumed = opdiff.compare_series(*trees, tmp_path / "out")
    assert resumed.verdict == "agree" and 5 <= int(resumed.notes[0].split()[0]) < STEPS
