"""A capture and a report that opdiff 0.1.0 wrote. Every later release opens them whole."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

import opdiff

HERE = Path(__file__).parent
X = np.arange(-8, 16, dtype=np.float32).reshape(4, 6) / 4


def assert_holds(loaded, stored):
    """Everything that was stored is there. Later releases may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(loaded[key], value)
    elif isinstance(stored, list):
        for ours, theirs in zip(loaded, stored, strict=True):
            assert_holds(ours, theirs)
    else:
        assert loaded == stored


def test_every_value_of_the_report_is_loaded():
    stored = json.loads((HERE / "report.json").read_text("utf-8"))
    assert (stored.pop("format_version"), stored.pop("opdiff_version")) == (1, "0.1.0")
    assert_holds(asdict(opdiff.load_report(HERE / "report.json")), stored)


def test_the_capture_keeps_its_values_names_and_dataflow(tmp_path):
    for name, values in {"x": X, "_block_scale": 3 * X, "激活": np.maximum(3 * X, 0)}.items():
        np.save(tmp_path / f"{name}.0.1700000000000000.npy", values)
    result = opdiff.compare(tmp_path, HERE / "capture")
    assert (result.verdict, result.coverage.compared) == ("agree", 3)
    assert {op.name: op.producers for op in result.ops}["激活"] == ("/block/scale",)
    assert [tensor.stats.differing for tensor in result.tensors if tensor.stats] == [0, 0, 0]
