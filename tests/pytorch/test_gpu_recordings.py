"""Recordings from a real H200, in manifest format 1 as first released."""

import json
import runpy
import shutil
from types import SimpleNamespace

import pytest

from opdiff import compare
from tests.support import DATA, SHARED, extra, needs_shared

pytestmark = needs_shared


@pytest.mark.parametrize(
    ("network", "run"),
    [
        ("mixtral", "train-bf16"),  # token order, routing ties, fused attention
        ("resnet", "train-fp32"),  # hidden TF32
        ("resnet", "train-bf16-gradient"),
        ("vit", "infer-bf16-scale"),
    ],
)
def test_both_ways_give_the_right_answer(tmp_path, network, run):
    extra("transformers")
    zoo = SimpleNamespace(**runpy.run_path(str(SHARED / "tools" / "zoo.py")))
    shutil.unpack_archive(DATA / "accelerator" / f"{network}.tar.xz", tmp_path)
    folder, trains = tmp_path / network, run.startswith("train")
    fault = json.loads((folder / "truth.json").read_text())["faults"][run]
    model, batch = zoo.load(folder)
    zoo.record(model, batch, tmp_path / "cpu", "cpu", "fp32", trains)
    for given in ({}, {"model": model, "step": lambda model: zoo.step(model, batch, trains)}):
        result = compare(folder / run, tmp_path / "cpu", jobs=1, **given)
        assert result.verdict == ("diverge" if fault else "agree")
        assert all(x.op.startswith(f"model.{fault}.") for x in result.culprits)
