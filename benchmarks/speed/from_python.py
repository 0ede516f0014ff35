"""The paths that only Python has. They use the public API alone, as the release runs them too.

python -m benchmarks.speed.from_python VERB FOLDER
"""

import sys
import tempfile
from pathlib import Path

import opdiff


def compare(run, **options):
    result = opdiff.compare(run / "npu", run / "reference", run / "graph.json", **options)
    assert result.verdict == "agree", result.summary


def on_cluster(run):
    from distributed import LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with LocalCluster(dashboard_address=None, **options) as local:
        compare(run, scheduler=local.scheduler_address)


def load(run):
    assert sum(array.size for array in opdiff.load(run / "npu").values())


def compare_series(trees):
    with tempfile.TemporaryDirectory() as out:
        series = opdiff.compare_series(trees / "actual", trees / "reference", out=out)
    assert series.verdict == "agree"


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
