import re
import sys

import numpy as np
import pytest

from opdiff.api.compare import compare
from opdiff.core.errors import OpdiffError
from opdiff.formats.prototxt import parse_network, read_network
from opdiff.tools.capture import capture
from opdiff.tools.remove_inplace import remove_inplace, without_inplace
from tests.capture.boards import TINY, board_run
from tests.capture.runs import arrays, assert_same_files
from tests.support import DATA, extra, needs_shared

FEED = {"data": TINY / "input.npy"}
V1 = """\ufeffinput: "x" input_dim: 10 input_dim: 2 input_dim: 1 input_dim: 2\r
layers { name: "激活" type: RELU bottom: "x" top: "x" }\r
layers { name: "only" type: POWER bottom: "x" top: "x" include { phase: TRAIN } }\r
layers { name: "x2" type: POWER bottom: "x" top: "x" power_param { scale: 2 } }\r
"""


def weightless(tmp_path, text):
    extra("cv2")
    (tmp_path / "网 1.prototxt").write_bytes(text.encode())
    (tmp_path / "网 1.caffemodel").write_bytes(b"\n\1n")  # a name, and no layers
    return tmp_path / "网 1.prototxt"


@needs_shared
@pytest.mark.parametrize("name", ["tiny", "tiny_noinplace"])
def test_capture_matches_real_caffe(tmp_path, name):
    extra("cv2")
    capture(TINY / f"{name}.prototxt", tmp_path, inputs=FEED, weights=TINY / "tiny.caffemodel")
    assert_same_files(tmp_path, TINY / "golden")
    assert not list(tmp_path.glob(".*"))


def test_v1_layers_in_place_on_the_input_run_without_training_layers(tmp_path):
    x = np.float32([-1, 2, 3, -4]).reshape(1, 2, 1, 2)
    saved = arrays(capture(weightless(tmp_path, V1), tmp_path / "out", inputs={"x": x}).folder)
    assert {name: array.ravel().tolist() for name, array in saved.items()} == {
        "x:0": [-1, 2, 3, -4],
        "激活:0": [0, 2, 3, 0],
        "x2:0": [0, 4, 6, 0],
    }


def test_an_input_of_rank_3_is_not_taken_for_an_image_and_has_both_its_names(tmp_path):
    text = """layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [1, 2, 3] } } }
              layer { name: "abs" type: "AbsVal" bottom: "x" top: "y" }"""
    x = -np.arange(6, dtype="f4").reshape(1, 2, 3)
    saved = arrays(capture(weightless(tmp_path, text), tmp_path / "out", inputs={"": x}).folder)
    for name, expected in (("x:0", x), ("in:0", x), ("abs:0", -x)):
        np.testing.assert_array_equal(saved[name], expected, strict=True)


@needs_shared
def test_a_layer_that_opencv_cannot_run_is_refused_by_name(tmp_path):
    extra("cv2")
    with pytest.raises(OpdiffError, match=r"(?s)layer mine of type MyOp.*Your own Caffe"):
        capture(TINY / "custom.prototxt", tmp_path, inputs=FEED, weights=TINY / "tiny.caffemodel")
    assert not list(tmp_path.iterdir())


@needs_shared
def test_truncated_weights_are_blamed_rather_than_a_layer(tmp_path):
    extra("cv2")
    (cut := tmp_path / "cut.caffemodel").write_bytes((TINY / "tiny.caffemodel").read_bytes()[:500])
    with pytest.raises(OpdiffError, match=r"cut\.caffemodel: cannot be read as Caffe weights"):
        capture(TINY / "tiny.prototxt", tmp_path / "out", inputs=FEED, weights=cut)


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    (tmp_path / "net.prototxt").write_text(V1, "utf-8")
    with pytest.raises(OpdiffError, match=re.escape('pip install ".[caffe]"')):
        capture(tmp_path / "net.prototxt", tmp_path)


@needs_shared
@pytest.mark.parametrize("path", sorted(DATA.glob("caffe/**/*.prototxt")), ids=lambda p: p.stem)
def test_removal_keeps_the_dataflow_and_every_other_byte(tmp_path, path):
    new = remove_inplace(path, tmp_path).path
    before, after = read_network(path), read_network(new)
    assert new.name == f"new_{path.name}"
    assert [ports for _, ports in before.wiring()] == [ports for _, ports in after.wiring()]
    tops = [top.text for layer in after.layers for top in layer.tops]
    assert len(set(tops)) == len(tops)
    blobs = re.compile(rb"""\b(top|bottom) ?: *["'][^"']*["']""")
    assert blobs.sub(b"", new.read_bytes()) == blobs.sub(b"", path.read_bytes())


@needs_shared
def test_removal_gives_the_network_that_real_caffe_ran(cli, tmp_path):
    (tmp_path / "tiny.prototxt").write_bytes((TINY / "tiny.prototxt").read_bytes())
    assert cli("remove-inplace", "-i", tmp_path / "tiny.prototxt").code == 0
    expected = (TINY / "tiny_noinplace.prototxt").read_bytes()
    assert (tmp_path / "new_tiny.prototxt").read_bytes() == expected
    assert len(remove_inplace(DATA / "caffe/ResNet-50-deploy.prototxt", tmp_path).tops) == 155
    assert [
        top.layer for top in remove_inplace(TINY / "vendor_new_tiny.prototxt", tmp_path).tops
    ] == ["drop2"]


def test_removal_avoids_taken_names_and_keeps_foreign_bytes():
    text = "# 注释\r\n".encode("gbk") + (
        b"input: 'x' layer: < name: 'y' bottom: 'x' top: 'x' >\r\n"
        b'layer { name: "q\\"" bottom: ["x"], top: "x"; } layer { name: "z" bottom: "x" top: "y" }'
    )
    assert without_inplace(parse_network(text, "net"))[0] == "# 注释\r\n".encode("gbk") + (
        b"input: 'x' layer: < name: 'y' bottom: 'x' top: \"y_1\" >\r\n"
        b'layer { name: "q\\"" bottom: ["y_1"], top: "q\\042"; } '
        b'layer { name: "z" bottom: "q\\042" top: "y" }'
    )


def test_removal_never_writes_over_its_input(tmp_path):
    (path := tmp_path / "net.prototxt").write_text(V1, "utf-8")
    with pytest.raises(OpdiffError, match="is the input"):
        remove_inplace(path, path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'layer {\n top: "a"', "line 2: expected a field name or }, found the end"),
        (b'layer { top: "a }', "expected a value for top"),
        (b"a {" * 100_000, "at most 100 levels"),
        ('layer { top: "a" }'.encode("utf-16"), "UTF-8"),
        (b"base_lr: 0.1", "holds no Caffe layers"),
    ],
    ids=["truncated", "open string", "deep", "UTF-16", "solver"],
)
def test_a_bad_prototxt_is_refused_with_its_cause(text, message):
    with pytest.raises(OpdiffError, match=re.escape(message)):
        parse_network(text, "net")


@needs_shared
@pytest.mark.parametrize("culprits", [[], ["prob"]])
def test_a_boards_dumps_are_judged_against_a_capture_of_its_own_input(tmp_path, culprits):
    extra("cv2")
    board, graph = board_run(tmp_path, culprits)
    reference = capture(TINY / "tiny.caffemodel", tmp_path / "reference", inputs_from=board).folder
    result = compare(board, reference, graph=graph)
    assert result.verdict == ("diverge" if culprits else "agree")
    assert [finding.op for finding in result.culprits] == culprits
    assert result.coverage.share == 1
    assert any("preprocessing" in note.lower() for note in result.notes)
