"""A damaged or missing file changes no total, shows no green, and is not blamed on a neighbour."""

import shutil

import pytest

from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import compared, demo_emulator


@pytest.fixture(scope="module", params=["all", "output"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    demo_emulator().write_run(folder, [], request.param)
    return folder


def damage(folder, op, kept):
    (path,) = folder.glob(f"npu/**/*.{op}.*")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])


@pytest.mark.parametrize("kept", [0, 0.5])
def test_each_damaged_file_is_one_activation_not_compared(run, tmp_path, kept):
    whole, folder = compared(run).coverage, shutil.copytree(run, tmp_path / "copy")
    for lost, op in enumerate(["pool", "conv2relu2"], 1):
        damage(folder, op, kept)
        result = compared(folder)
        counts = result.coverage.compared, result.coverage.activations
        assert (result.verdict, counts) == (
            "inconclusive",
            (whole.compared - lost, whole.activations),
        )


def test_an_operator_that_was_not_dumped_does_not_show_as_agreeing(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "copy")
    next(folder.glob("npu/**/*.pool.*")).unlink()
    assert {op.name: op.state for op in compared(folder).ops}["pool"] == "not_compared"


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("has_model", [False, True])
def test_a_damaged_file_that_may_be_the_culprits_is_to_be_copied_again(tmp_path, kept, has_model):
    demo_emulator().write_run(tmp_path, [Fault("scale", "conv2", 1.0)], "output")
    damage(tmp_path, "conv2relu2", kept)
    result = compared(tmp_path, model=tmp_path / "model.onnx" if has_model else None)
    remedy = result.culprits[0].remedy
    assert result.verdict == "diverge" and (remedy.flag, remedy.file) == (None, None)
    for text in (result.summary, remedy.advice):
        assert "may be in conv2relu2, whose file is damaged. Copy that file again" in text
