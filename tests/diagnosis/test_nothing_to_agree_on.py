"""Runs in which nothing of the device was really compared."""

import shutil

import numpy as np
import pytest

import opdiff
from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import demo_emulator
from tests.diagnosis.small_runs import arrays


def test_nan_and_inf_on_both_sides_leave_nothing_to_agree_on(tmp_path):
    path = arrays(tmp_path / "a", x=np.float32([np.nan, np.nan, np.inf])) / "x.npy"
    assert opdiff.file_compare(path, shutil.copy(path, tmp_path)).verdict == "inconclusive"


@pytest.mark.parametrize("below", ["", "npu"])
def test_reference_arrays_do_not_hide_the_dumps_beside_or_below_them(tmp_path, below):
    demo_emulator().write_run(tmp_path, [Fault("tail")])
    mixed = shutil.copytree(tmp_path / "reference", tmp_path / "mixed")
    (mixed / "opdiff_manifest.json").unlink(missing_ok=True)
    dumps = next((tmp_path / "npu").rglob("Conv2D.*")).parent
    shutil.copytree(dumps, mixed / below, dirs_exist_ok=True)
    with pytest.raises(opdiff.OpdiffError, match="hide the device's dumps"):
        opdiff.compare(mixed, tmp_path / "reference")


def test_an_empty_dump_folder_does_not_leave_the_reference_to_agree_with_itself(tmp_path):
    demo_emulator().write_reference(tmp_path / "reference")
    (tmp_path / "npu").mkdir()
    assert opdiff.compare(tmp_path, tmp_path / "reference").verdict == "inconclusive"
