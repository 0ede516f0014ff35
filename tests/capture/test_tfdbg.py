import shutil

import numpy as np
import pytest

from opdiff.core.errors import OpdiffError
from opdiff.formats.runs import read_run
from opdiff.formats.tfdbg_listing import parse_listing, read_listing
from opdiff.tools.tfdbg import tfdbg_commands, tfdbg_rename
from tests.capture.runs import arrays
from tests.support import DATA, needs_shared

VERSIONS = ["tf1.15.0-monitored", "tf2.15.1-estimator", "tf2.22.1-monitored"]
each_version = pytest.mark.parametrize(
    "folder", [DATA / "tfdbg" / v for v in VERSIONS], ids=VERSIONS
)
TIME = 1_700_000_000_000_000


def plan(tmp_path, tensors, files):
    """What each file of four floats is taken for, given a listing of `tensors`."""
    rows = [f"[0.1] {190 + 2 * len(name)} Relu {name}" for name in tensors]
    (tmp_path / "listing").write_text(
        f"{len(rows)} dumped tensor(s):\n\nt (ms)\n" + "\n".join(rows)
    )
    for file in files:
        np.save(tmp_path / file, np.ones(4, "f4"))
    found = tfdbg_rename([tmp_path / "listing"], tmp_path).plan
    named = {each.file: None if each.problem else str(each.tensor) for each in found}
    return [named[file] for file in files]


@needs_shared
@each_version
def test_commands_are_safe_and_their_files_find_their_names_again(tmp_path, folder):
    listed = read_listing(folder / "gpu_dump").tensors
    result = tfdbg_commands(folder / "gpu_dump", tmp_path)
    commands = read_listing(result.path).commands
    assert len(result.path.read_text().splitlines()) == len(commands) == result.count
    assert result.count + len(result.skipped) == len(listed)
    assert len({file.lower() for _, file in commands}) == len(commands)
    assert all(len(file) < 255 for _, file in commands)
    rows = {row.port: row for row in listed}
    assert not any(rows[port].type == "VarHandleOp" for port, _ in commands)
    for port, file in commands:
        np.save(
            tmp_path / file, np.zeros(max(0, int(rows[port].size) - 2 * len(port.op) - 170), "u1")
        )
    found = {each.file: each for each in tfdbg_rename([folder / "gpu_dump"], tmp_path).plan}
    assert not [each for each in found.values() if each.problem]
    assert all(found[f].tensor == port for port, f in commands if not port.op.startswith("_arg_"))


@needs_shared
@each_version
@pytest.mark.parametrize("source", ["tensor_name", "tensor_name.txt"])
def test_numbered_files_get_the_names_that_their_values_bear_out(tmp_path, folder, source):
    tfdbg_rename([folder / source], folder / "npy_by_index", tmp_path)
    saved = arrays(tmp_path)
    absolute, square = saved["resnet_model/a/b:0"], saved["resnet_model/a_b:0"]
    np.testing.assert_allclose(square, absolute**2, 1e-6)
    np.testing.assert_allclose(saved["resnet_model/v1.5:0"], absolute + square, 1e-6)
    assert saved["loss:0"].shape == ()
    assert len(saved) == 6


@needs_shared
@each_version
@pytest.mark.parametrize("source", ["gpu_dump", "dump.txt"])
def test_files_that_are_wrong_under_right_names_are_not_used(cli, tmp_path, folder, source):
    done = cli("tfdbg", folder / source, "--files", folder / "npy_by_name", "-out", tmp_path)
    assert done.code == 2 and "could be any of resnet_model/a" in done.out
    saved = arrays(tmp_path)
    assert not {"resnet_model/a/b:0", "resnet_model/a_b:0"} & saved.keys()
    assert {"resnet_model/v1.5:0", "loss:0"} <= saved.keys()
    is_unfused = folder.name.startswith("tf1")
    assert ("resnet_model/dense/bias:0" in saved) == is_unfused
    known_unfused = is_unfused and source == "gpu_dump"
    assert ("resnet_model/bn/FusedBatchNormV3:0" in saved) == known_unfused
    assert ("input:0" in saved) == ("monitored" in folder.name)
    assert read_run(tmp_path).notes


@needs_shared
def test_the_plan_alone_changes_nothing(cli, tmp_path):
    folder = shutil.copytree(DATA / "tfdbg" / VERSIONS[0], tmp_path / "tfdbg")
    before = sorted(tmp_path.rglob("*"))
    done = cli("tfdbg", folder / "tensor_name", "--files", folder / "npy_by_index")
    assert done.code == 0 and "51.1798784381799741.npy  -> loss:0" in done.out
    assert sorted(tmp_path.rglob("*")) == before


@needs_shared
@each_version
def test_numbers_are_not_trusted_once_the_listing_was_edited(tmp_path, folder):
    (tmp_path / "cut").write_text("\n".join((folder / "tensor_name").read_text().split("\n")[3:]))
    with pytest.raises(OpdiffError, match="no number can be trusted"):
        tfdbg_rename([tmp_path / "cut"], folder / "npy_by_index")


def test_a_truncated_name_is_completed_only_where_one_tensor_fits(tmp_path):
    tensors = ["net/conv/Relu:0", "net/pool/a:0", "net/pool/b:0", "net/v1.5/x:0", "net/fc:1"]
    files = ["net_conv_Re.npy", "net_pool_.npy", "net_v1.5_.npy", "net_fc.1.17.npy", "other.npy"]
    assert plan(tmp_path, tensors, files) == [
        "net/conv/Relu:0",
        None,
        "net/v1.5/x:0",
        "net/fc:1",
        None,
    ]


def test_two_files_for_one_tensor_are_both_left_out(tmp_path):
    files = [f"4.{TIME}.npy", f"4.{TIME + 1}.npy", f"5.{TIME}.npy"]
    assert plan(tmp_path, ["a:0", "b:0"], files) == [None, None, "b:0"]


def test_a_file_that_a_case_blind_disk_may_have_overwritten_is_left_out(tmp_path):
    files = [f"Mul.0.{TIME}.npy", f"b.0.{TIME}.npy"]
    assert plan(tmp_path, ["Mul:0", "mul:0", "b:0"], files) == [None, "b:0"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 dumped tensor(s):\n[0.1] 200 Relu a:0", "announces 2 tensors but lists 1"),
        ("[0.1] 200 Relu a;run:0", "line 1: expected"),
        ("[0.1] 200 Relu cut/sho", "line 1: expected"),
        ("hello", "neither a listing nor"),
    ],
)
def test_a_damaged_listing_is_refused(text, message):
    with pytest.raises(OpdiffError, match=message):
        parse_listing(text, "listing")
