import numpy as np
import pytest

from opdiff.core import boxes
from opdiff.core.errors import OpdiffError
from opdiff.tools.inspect import inspect
from opdiff.tools.load import load
from tests.formats.samples import TIME, dump, numbers, on_device
from tests.support import DATA, needs_shared

X = numbers(2, 19, 3, 5)


@pytest.fixture
def folder(tmp_path):
    dump(tmp_path / f"Conv2D.net_conv.1.1.{TIME}", "net/conv", [], [on_device(X, "NC1HWC0")])
    for k in (2, 3):
        inputs = [numbers(4), np.int64([[k], [2**60 + 1]])]
        dump(tmp_path / f"ScatterNdUpdate.s{k}.{k}.1.{TIME + k}", f"s{k}", inputs, [numbers(4)])
    return tmp_path


def test_one_command_shows_the_indices_that_every_scatter_received(folder, cli):
    done = cli("inspect", folder, "--type", "scatterndupdate", "-i", 1, "--values")
    assert done.code == 0 and "2 of 3 operators" in done.out
    assert done.out.count("[2,1]") == 4
    assert done.out.count(f"[{2**60 + 1}]]") == 2
    assert "float16" not in done.out


def test_padding_is_not_measured(folder, monkeypatch):
    monkeypatch.setattr(boxes, "BOX_ELEMENTS", 64)
    ((row,),) = [op.tensors for op in inspect(folder, names="t/co").operators]
    assert (row.stored_shape, row.shape) == ((2, 2, 3, 5, 16), X.shape)
    assert row.range == (1, 570, pytest.approx(285.5), 0, 0, 0)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.float16([np.nan, np.inf, -np.inf, np.inf, 6e4, 6e4]), (6e4, 6e4, 6e4, 1, 2, 1)),
        (np.float64([1.5e308, 1.5e308]), (1.5e308, 1.5e308, 1.5e308, 0, 0, 0)),
        (np.uint64([2**64 - 1]), (2**64 - 1, 2**64 - 1, 2.0**64, 0, 0, 0)),
        (np.complex64([3 + 4j]), (5, 5, 5, 0, 0, 0)),
        (np.uint32([0x7F800001, 0, 0, 0]).view(np.complex64), (0, 0, 0, 1, 0, 0)),  # signalling
        (np.uint16([0x7C01, 0x3C00]).view(np.float16), (1, 1, 1, 1, 0, 0)),
        (np.array([True, False]), (0, 1, 0.5, 0, 0, 0)),
        (np.float32([np.nan]), (None, None, None, 1, 0, 0)),
        (np.empty((0, 2)), (None, None, None, 0, 0, 0)),
    ],
)
def test_ranges_cover_the_finite_values_exactly(tmp_path, array, expected):
    np.save(tmp_path / "x.npy", array)
    assert inspect(tmp_path / "x.npy").operators[0].tensors[0].range == expected


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("...", ...),
        ("1,17,2,-1", np.s_[1, 17, 2, -1]),
        ("[0, 15:18]", np.s_[0, 15:18]),
        ("...,::-2", np.s_[..., ::-2]),
        (":,18:2:-5,...,1", np.s_[:, 18:2:-5, ..., 1]),
        ("0,5:5", np.s_[0, 5:5]),
    ],
)
def test_slices_are_numpys_in_logical_coordinates(folder, text, index):
    row = inspect(folder, types=["Conv*"], values=text).operators[0].tensors[0]
    np.testing.assert_array_equal(row.values, X[index], strict=True)


def test_mistakes_and_damage_are_explained(folder, cli):
    assert "Nearest names: net/conv" in cli("inspect", folder, "--name", "net/covn").err
    assert "not a slice" in cli("inspect", folder, "--values", "exit()").err
    assert "outside [4]" in cli("inspect", folder, "--values", "0,0").out
    (folder / f"Add.bad.1.1.{TIME}").write_bytes(b"")
    done = cli("inspect", folder)
    assert done.code == 2 and "it is truncated" in done.out and "net/conv" in done.out


@needs_shared
def test_a_compiled_model_lists_origins_and_producers(cli):
    out = cli("inspect", DATA / "om/hh_om.om", "--name", "d_h1/Conv2D").out
    assert "from recognition/d_h1/add, recognition/d_h1/Conv2D" in out
    assert "[100,28,28,1]" in out and "trans_TransData_1:0" in out


def test_load_gives_logical_arrays_by_name(folder):
    tensors = load(folder)
    assert [*tensors][:2] == ["net/conv:output:0", "s2:input:0"]
    np.testing.assert_array_equal(tensors["net/conv"], X, strict=True)
    assert load(folder, stored=True)["net/conv"].shape == (2, 2, 3, 5, 16)
    assert load(next(folder.glob("*s3*")))["input:1"][0] == 3
    assert "s4" not in tensors


def test_load_never_passes_padding_off_as_a_logical_tensor(tmp_path):
    path = dump(tmp_path / "d", outputs=[on_device(X, "NC1HWC0")._replace(origin_shape=None)])
    with pytest.raises(OpdiffError, match="stored=True"):
        load(path)["output:0"]
