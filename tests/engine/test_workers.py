import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from opdiff.core import cancel
from opdiff.core.errors import OpdiffError
from opdiff.engine.workers import usable_cores, workers


@pytest.mark.parametrize("jobs", [1, 3])
def test_results_come_in_order(jobs):
    with workers(jobs) as pool:
        assert list(pool.run(lambda n=n: n * n for n in range(500))) == [n * n for n in range(500)]


def test_an_interrupt_stops_a_task_that_is_running():
    started = threading.Event()

    def endless():
        started.set()
        while True:
            cancel.check()

    with pytest.raises(KeyboardInterrupt), workers(2) as pool:
        future = pool.executor.submit(endless)
        started.wait()
        raise KeyboardInterrupt
    assert isinstance(future.exception(), cancel.Cancelled)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000"}, 6),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "900000 100000"}, 6),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_threads_follow_affinity_and_the_containers_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert usable_cores(tmp_path) == cores


def test_no_threads_is_refused():
    with pytest.raises(OpdiffError, match="at least 1"), workers(0):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_many_tiny_tensors_give_the_same_result_in_forked_processes(tmp_path):
    for side, scale in (("a", 1.5), ("r", 1)):
        (tmp_path / side).mkdir()
        for n in range(2500):
            np.save(tmp_path / side / f"op{n}.0.{n}.npy", np.float32([n, 2 * scale ** (n == 2400)]))
    script = """
import os
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the command line sets it
import opdiff
children = []
os.register_at_fork(after_in_parent=lambda: children.append(1))
results = [opdiff.compare("a", "r", jobs=n, tolerance=0) for n in (2, 1)]
print(len(children) >= 2, results[0] == results[1], results[0].culprits[0].op)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "True True op2400\n"
