"""A capture remembers its model, and a comparison replays it while it is unchanged."""

import json
import shutil
from functools import partial

import numpy as np
import onnx
import pytest

import opdiff
from opdiff.emulation import demo_network
from opdiff.emulation.planting import Fault
from opdiff.formats import manifest
from opdiff.frameworks.model_files import model_files
from opdiff.pipeline import comparison
from tests.diagnosis.runs import demo_emulator

SIDES = ("run/npu", "captured", "run/graph.json")
FLAGS = ("-m", "run/npu", "-g", "captured", "-f", "run/graph.json", "-out", "out")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    demo_emulator().write_run(folder / "run", [Fault("tail", "conv2")])
    monkeypatch.chdir(folder)
    (folder / "模 型").mkdir()
    onnx.save(
        onnx.load("run/model.onnx"), "模 型/net.onnx", save_as_external_data=True, location="w.bin"
    )
    opdiff.capture("模 型/net.onnx", "captured", inputs={"image": demo_network.picture()})
    return folder


@pytest.fixture
def loads(monkeypatch):
    """For each comparison, whether it had a model to replay."""
    seen, load = [], comparison.load_model

    def watched(*args):
        seen.append((original := load(*args))[0] is not None)
        return original

    monkeypatch.setattr(comparison, "load_model", watched)
    return seen


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_the_model_is_replayed_unasked_after_the_project_has_moved(project, monkeypatch, loads):
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    assert opdiff.compare(*SIDES) == opdiff.compare(*SIDES, model="模 型/net.onnx")
    assert loads == [True, True]
    saved = opdiff.extract(*SIDES[:2], "out", "conv2", graph=SIDES[2])
    assert "subgraph.onnx" in saved.files


@pytest.mark.parametrize("name", ["net.onnx", "w.bin"])
@pytest.mark.parametrize(
    ("spoil", "words"), [(flip_last_bit, "has changed"), (lambda p: p.unlink(), "no longer there")]
)
def test_a_changed_or_missing_file_is_noted_and_not_used(project, loads, name, spoil, words):
    opdiff.compare(*SIDES)
    spoil(project / "模 型" / name)
    result = opdiff.compare(*SIDES)
    assert (loads, result.verdict) == ([True, False], "diverge")
    for notes in (
        result.notes,
        opdiff.extract(*SIDES[:2], "out", "conv2", graph=SIDES[2]).notes,
        opdiff.compare_op(*SIDES[:2], "conv2relu2", SIDES[2]).notes,
    ):
        assert any(name in note and words in note for note in notes)


def test_replaying_can_be_turned_off(cli, project, loads):
    assert cli("compare", *FLAGS, "--no-model").code == 1
    shutil.rmtree(project / "模 型")
    assert "no longer there" not in cli("compare", *FLAGS, "--no-model").out
    assert loads == [False, False]


def test_a_series_compares_again_when_the_model_changes(project, loads):
    for _ in range(2):
        opdiff.compare_series(*SIDES[:2], "out", SIDES[2])
    flip_last_bit(project / "模 型/w.bin")
    opdiff.compare_series(*SIDES[:2], "out", SIDES[2])
    assert loads == [True, False]


def test_a_series_compares_again_when_the_weights_beside_a_given_model_change(project, loads):
    again = partial(opdiff.compare_series, *SIDES[:2], "out", SIDES[2], model="模 型/net.onnx")
    again()
    again()
    assert loads == [True]
    flip_last_bit(project / "模 型/w.bin")
    again()
    assert loads == [True, True]


def test_a_series_refuses_a_bad_output_kind_at_once(project):
    with pytest.raises(opdiff.OpdiffError, match="nonesuch"):
        opdiff.compare_series(*SIDES[:2], "out", SIDES[2], output_kinds={"": "nonesuch"})


def test_a_manifest_of_the_first_release_has_no_model_and_needs_no_note(project, loads):
    notes = opdiff.compare(*SIDES, use_model=False).notes
    path = project / "captured" / manifest.NAME
    document = json.loads(path.read_bytes())
    assert document.pop("model_files")["path"] == "../模 型/net.onnx"
    path.write_text(json.dumps(document))
    assert (opdiff.compare(*SIDES).notes, loads) == (notes, [False, False])


@pytest.mark.parametrize(
    ("framework", "given", "parts"),
    [
        ("caffe", "net.prototxt", ["net.prototxt", "net.caffemodel"]),
        ("caffe", "net.caffemodel", ["net.prototxt", "net.caffemodel"]),
        ("tensorflow", "m", ["m/saved_model.pb", "m/variables/variables.index"]),
        ("tensorflow", "m/saved_model.pb", ["m/saved_model.pb", "m/variables/variables.index"]),
        ("tensorflow", "frozen.pb", ["frozen.pb"]),
    ],
)
def test_every_file_of_a_model_is_checksummed(tmp_path, framework, given, parts):
    for part in parts:
        (tmp_path / part).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / part).write_bytes(b"123456789")
    np.save(tmp_path / "other.npy", 0)
    found = model_files(framework, tmp_path / given, None)
    assert found.checksums == {str(tmp_path / part): "9:cbf43926" for part in parts}
