"""Files as runtimes write them: named after tensors, in .npz, raw, and in plain series."""

import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

import opdiff
from opdiff.core.errors import OpdiffError
from tests.emulation.networks import normal
from tests.support import DATA, needs_shared

X = normal(4, 32)
Y = np.tanh(np.maximum(X, 0))
VALUES = {"x": X, "/a/Relu_output_0": np.maximum(X, 0), "y:0": Y, "low": Y[:, :8], "1": Y[:, 8:]}
OUTPUTS = [VALUES["1"], VALUES["low"]]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The node named 1 does not make the tensor named 1."""
    nodes = [
        helper.make_node("Relu", ["x"], ["/a/Relu_output_0"], "1"),
        helper.make_node("Tanh", ["/a/Relu_output_0"], ["y:0"], "tanh"),
        helper.make_node("Split", ["y:0"], ["low", "1"], "split", axis=1, split=[8, 24]),
    ]
    x, *outputs = (helper.make_tensor_value_info(k, 1, VALUES[k].shape) for k in ("x", "1", "low"))
    graph, opsets = helper.make_graph(nodes, "g", [x], outputs), [helper.make_opsetid("", 11)]
    path = tmp_path_factory.mktemp("model") / "m.onnx"
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return opdiff.capture(path, path.with_name("reference"), inputs={"x": X}).folder


def file_name(name):
    return name.replace("/", "_").replace(":", "_")


def as_npy(folder, values):
    for name, array in values.items():
        np.save(folder / f"{file_name(name)}.npy", array)
    return folder


def as_bin(folder, values):
    for name, array in values.items():
        array.tofile(folder / f"{file_name(name).lstrip('_')}.bin")
    (folder / "weights.bin").write_bytes(b"no tensor")
    return folder


def as_npz(folder, values):
    np.savez(folder / "all.npz", **values)
    return folder / "all.npz"


def as_compressed(folder, values):
    with (folder / "全部 .NPZ").open("wb") as file:
        np.savez_compressed(file, **{k: np.asfortranarray(x) for k, x in values.items()})
    return folder


@pytest.mark.parametrize("save", [as_npy, as_bin, as_npz, as_compressed])
def test_files_named_after_tensors_pair_through_the_model(tmp_path, reference, save):
    result = opdiff.compare(save(tmp_path, VALUES), reference)
    assert (result.verdict, result.coverage.compared) == ("agree", 5)
    faulty = VALUES | {name: 1.5 * VALUES[name] for name in ("y:0", "low", "1")}
    result = opdiff.compare(save(tmp_path, faulty), model=reference.with_name("m.onnx"))
    assert [(each.op, each.replayed) for each in result.culprits] == [("tanh", True)]


def test_both_sides_may_be_named_after_tensors(tmp_path, reference):
    (tmp_path / "a").mkdir()
    actual = as_npy(tmp_path / "a", VALUES | {"low": -VALUES["low"]})
    result = opdiff.compare(actual, as_npz(tmp_path, VALUES), model=reference.with_name("m.onnx"))
    assert [each.tensor for each in result.culprits] == ["split:output:0"]


@pytest.mark.parametrize("name", ["net_output_{}.bin", "x_{}.bin", "x_{}.npy"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_outputs_of_msame_and_ais_bench_are_known_by_number(tmp_path, reference, name, dtype):
    (folder := tmp_path / "2026_01_02-03_04_05").mkdir()

    def compared(*outputs):
        for number, array in enumerate(outputs):
            save = np.save if name.endswith("npy") else lambda path, x: x.tofile(path)
            save(folder / name.format(number), array.astype(dtype))
        return opdiff.compare(tmp_path, reference)

    result = compared(*OUTPUTS)
    assert (result.verdict, result.coverage.compared) == ("agree", 2)
    assert ("read as float16" in str(result.notes)) == (dtype == "float16" and "bin" in name)
    assert compared(OUTPUTS[0], OUTPUTS[1][::-1]).verdict == "diverge"


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"a_0": OUTPUTS[0], "a_1": X}, r"512 bytes, but its reference, float32 .* needs 128"),
        ({"a_0": OUTPUTS[0]}, "nothing gives its shape"),
        (dict.fromkeys(["a_0", "a_1", "b_0", "b_1"], X), "several samples"),
    ],
)
def test_raw_files_that_fit_no_output_are_refused(tmp_path, reference, files, said):
    with pytest.raises(OpdiffError, match=said):
        opdiff.compare(as_bin(tmp_path, files), reference)


def test_two_single_files_of_any_kind_are_compared(tmp_path):
    raw, array, several = tmp_path / "out_0.bin", tmp_path / "low.npy", as_npz(tmp_path, VALUES)
    np.save(array, VALUES["low"])
    VALUES["low"].tofile(raw)
    for pair in ((raw, array), (array, raw), (several, array), (array, several)):
        assert opdiff.file_compare(*pair).verdict == "agree"
    assert opdiff.compare(raw, array).verdict == "agree"
    assert opdiff.file_compare(several, raw, output=3).shape == (4, 8)
    with pytest.raises(OpdiffError, match="holds several tensors"):
        opdiff.file_compare(several, several)
    with pytest.raises(OpdiffError, match="nothing gives its shape"):
        opdiff.file_compare(raw, raw)
    np.zeros(32, "f4").tofile(raw)  # which begins as a dump does
    assert opdiff.file_compare(raw, array).verdict == "diverge"


@needs_shared
def test_a_real_output_of_msame_is_read(tmp_path):
    raw = DATA / "ascend310/hh_output0.bin"
    np.save(tmp_path / "y.npy", np.fromfile(raw, "f4").reshape(100, -1))
    assert opdiff.file_compare(raw, tmp_path / "y.npy").stats.differing == 0


def test_a_damaged_or_pickled_npz_is_refused(tmp_path):
    np.save(array := tmp_path / "a.npy", X)
    np.savez(path := tmp_path / "a.npz", a=np.array([{}]))
    with pytest.raises(OpdiffError, match="objects"):
        opdiff.file_compare(path, array)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(OpdiffError, match=r"not an \.npz file"):
        opdiff.file_compare(path, array)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.npy", array.read_bytes()[:-4])
    with pytest.raises(OpdiffError, match="truncated"):
        opdiff.file_compare(path, array)


def test_a_series_of_plain_arrays_is_compared(tmp_path):
    for side, step, rank in np.ndindex(2, 3, 2):
        (folder := tmp_path / f"side{side}/step{step}/rank{rank}").mkdir(parents=True)
        as_npy(folder, {"x": X, "y": Y * (1 + ((side, step, rank) == (0, 1, 1)))})
    series = opdiff.compare_any(tmp_path / "side0", tmp_path / "side1", tmp_path / "out")
    assert [(x.step, x.rank) for x in series.cells if x.verdict != "agree"] == [(1, 1)]
    assert len(series.cells) == 6
