"""Captures, reports and a recording that releases wrote. Every later release opens them whole."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import opdiff
from opdiff.core.messages import worded

HERE = Path(__file__).parent
RELEASES = ("0.1.0", "0.2.2")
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


@pytest.mark.parametrize("release", RELEASES)
def test_every_value_of_the_report_is_loaded(release):
    stored = json.loads((HERE / release / "report.json").read_text("utf-8"))
    assert (stored.pop("format_version"), stored.pop("opdiff_version")) == (1, release)
    loaded = opdiff.load_report(HERE / release / "report.json")
    if stored.pop("messages", None):  # what words its texts in another language
        assert "缩放" in worded(loaded.summary, "zh")
    assert_holds(asdict(loaded), stored)


@pytest.mark.parametrize("release", RELEASES)
def test_the_capture_keeps_its_values_names_and_dataflow(tmp_path, release):
    for name, values in {"x": X, "_block_scale": 3 * X, "激活": np.maximum(3 * X, 0)}.items():
        np.save(tmp_path / f"{name}.0.1700000000000000.npy", values)
    result = opdiff.compare(tmp_path, HERE / release / "capture")
    assert (result.verdict, result.coverage.compared) == ("agree", 3)
    assert {op.name: op.producers for op in result.ops}["激活"] == ("/block/scale",)
    assert [tensor.stats.differing for tensor in result.tensors if tensor.stats] == [0, 0, 0]


@pytest.mark.parametrize(("activation", "verdict"), [("Tanh", "agree"), ("Softsign", "diverge")])
def test_the_recording_is_compared_whole_with_one_of_today(tmp_path, activation, verdict):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(6, 6, bias=False), torch.nn.Tanh())
    model[0].weight.data = torch.eye(6).flip(0) / 2
    model[1].forward = getattr(torch.nn, activation)().forward
    with opdiff.record(model, tmp_path):
        model(torch.from_numpy(X)).square().sum().backward()
    stored = HERE / "0.2.2" / "recording"
    result = opdiff.compare(tmp_path, stored)
    assert result.verdict == verdict
    assert [x.op for x in result.culprits[:1]] == ["model.1.forward.0"] * (verdict == "diverge")
    read = {Path(x.reference.path).name for x in result.tensors if x.stats}
    assert read == {path.name for path in stored.glob("*.npy")}
