import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Port
from opdiff.core.messages import Message, worded
from opdiff.formats import manifest
from opdiff.formats.recording import recording
from opdiff.formats.runs import read_run
from tests.capture.runs import arrays


def write(folder, values):
    with recording(folder, "onnx", "model") as written:
        for name, array in values.items():
            written.add_arrays(name, "Relu", {0: array})
    return written


@settings(max_examples=40)
@given(st.lists(st.text(min_size=1, max_size=6), max_size=4))
def test_any_names_keep_their_own_values_inside_the_folder(tmp_path_factory, names):
    root = tmp_path_factory.mktemp("names")
    awkward = ["a/b", "a_b", "A_B", "../../up", "卷积 1+", "x" * 300, "x" * 301, "in:0"]
    values = {name: np.float32([k]) for k, name in enumerate(dict.fromkeys(awkward + names))}
    written = write(root / "deep" / "out", values)
    run = read_run(written.folder)
    assert {name: run.find(name).outputs[0].read() for name in values} == values
    assert {path.parent for path in root.rglob("*") if path.is_file()} == {written.folder}
    assert len({path.name.lower() for path in written.files}) == len(values)


@pytest.mark.parametrize(
    "dtype", ["f2", ">f4", "i8", "?", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_tensors_keep_their_dtype_and_shape(tmp_path, dtype, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype).T
    tensor = read_run(write(tmp_path, {"op": array}).folder).find("op").outputs[0]
    assert (tensor.dtype.name, tensor.shape) == (array.dtype.name, array.shape)
    np.testing.assert_array_equal(tensor.read(), array.astype(tensor.dtype.decoded))


def test_a_version_1_manifest_opens(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    (tmp_path / manifest.NAME).write_text(
        """{"version": 1, "framework": "onnx", "model": "m", "inputs_from_device": true,
        "notes": ["mind"], "later": 1, "ops": [
        {"name": "x", "type": "Data", "outputs": [{"file": "x.npy", "dtype": "float32"}]},
        {"name": "a/b", "type": "Split", "producers": [["x", 0]], "inputs": [{"file": "x.npy"}],
         "outputs": [null, {"unusable": "text", "damaged": false}]}]}"""
    )
    run = read_run(tmp_path)
    assert (run.notes, run.inputs_from_device) == (("mind",), True)
    assert run.graph.ops["a/b"].inputs == (Port("x", 0),)
    assert run.find("a/b").outputs == {1: ("text", False)}
    assert run.find("a/b").inputs[0].read().tolist() == [1, 2]


def test_a_newer_manifest_is_refused(tmp_path):
    (tmp_path / manifest.NAME).write_text('{"version": 2, "ops": {}}')
    with pytest.raises(OpdiffError, match=r"version 2.*Upgrade"):
        read_run(tmp_path)


@pytest.mark.parametrize("file", ["../secret.npy", "..\\secret.npy", "a\0", "..", "ABSOLUTE"])
def test_a_manifest_cannot_name_a_file_elsewhere(tmp_path, file):
    np.save(tmp_path / "secret.npy", np.ones(1))
    (folder := tmp_path / "run").mkdir()
    entry = {"file": file.replace("ABSOLUTE", str(tmp_path / "secret.npy"))}
    document = {"version": 1, "ops": [{"name": "x", "outputs": [entry]}]}
    (folder / manifest.NAME).write_text(json.dumps(document))
    assert read_run(folder).find("x").outputs[0].damaged


def test_a_lost_or_truncated_file_costs_only_its_own_tensor(tmp_path):
    lost, cut, _ = write(tmp_path, dict.fromkeys("abc", np.ones(9))).files
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:-1])
    assert list(arrays(tmp_path)) == ["c:0"]
    for name, path in (("a", lost), ("b", cut)):
        reason, damaged = read_run(tmp_path).find(name).outputs[0]
        assert damaged and path.name in reason


def test_a_second_recording_loses_nothing_and_a_failed_one_leaves_nothing(tmp_path):
    write(tmp_path, {"a": np.ones(1), "b": np.ones(1)})
    before = {path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(KeyboardInterrupt), recording(tmp_path, "onnx", "m") as written:
        written.add_arrays("a", "Relu", {0: np.zeros(5)})
        raise KeyboardInterrupt
    assert {path.read_bytes() for path in tmp_path.iterdir()} == before
    write(tmp_path, {"a": np.zeros(1)})
    assert arrays(tmp_path) == {"a:0": 0}
    assert {path.read_bytes() for path in tmp_path.iterdir()} > before


def test_notes_and_reasons_can_still_be_worded_in_chinese_when_read_back(tmp_path):
    with recording(tmp_path, "onnx", "net") as written:
        written.add_arrays("words", "Constant", {0: "no array"})
        written.notes += [Message("cli.device_inputs"), "plain"]
    run = manifest.read_run(tmp_path)
    assert "不是数值张量" in worded(run.ops[0].outputs[0].reason, "zh")
    assert "预处理" in worded(run.notes[0], "zh") and run.notes[1] == "plain"
