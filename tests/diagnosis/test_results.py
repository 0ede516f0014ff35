"""A model's outputs, judged as a user reads them."""

import numpy as np
import pytest

import opdiff
from tests.diagnosis.runs import HandMade, half, normal
from tests.support import DATA, needs_shared


def uniform(low, high, *shape, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def changed(values, where, new):
    values = values.copy()
    values[where] = new
    return values


def ending_in(folder, kind, *pairs):
    run = HandMade(folder).add("x", "Data", [], half(normal(8, 48)))
    run.add("body", "Custom", ["x"], half(normal(8, 48, seed=1)))
    return run.add("op", kind, ["body"], *pairs).compare()


def padded(fill, seed):
    return np.where(normal(40, 96) > 0.8, fill, abs(normal(40, 96, seed=seed)))


ANCHORS = np.hstack([uniform(0, 416, 1, 4, 2100), uniform(0, 2e-3, 1, 20, 2100)])
ANCHORS[0, 9, ::100] = 0.8
CORNERS = uniform(0, 300, 60, 2)
BOXES = np.hstack([CORNERS, CORNERS + uniform(10, 150, 60, 2, seed=1)])
SCORES, LABELS = np.linspace(0.95, 0.2, 60), np.floor(uniform(0, 20, 60, seed=2))
TABLE = np.column_stack([BOXES, SCORES, LABELS])
PRESSURE = normal(24, 40, mean=1013, scale=8)
TOKENS = normal(2, 24, 300, mean=25)
TOKENS[..., 7] = TOKENS.max(-1) + 1
LOGITS = normal(12, 500, mean=-60, scale=1.5)
# The operator's type, a spoiled result, and the reference.
SPOILED = {
    "beside high padding": ("MaskedFill", padded(3e4, 1), padded(3e4, 2)),
    "beside low padding": ("MaskedFill", padded(-500, 1), padded(-500, 2)),
    "scores beside boxes": ("Decode", np.hstack([ANCHORS[:, :4], 0.7 * ANCHORS[:, 4:]]), ANCHORS),
    "lost detections": ("Decode", changed(ANCHORS, (0, 9, [100, 700]), 1e-3), ANCHORS),
    "classes one off": ("YoloV5DetectionOutput", TABLE + np.eye(6)[5], TABLE),
    "x for y": ("YoloV5DetectionOutput", TABLE[:, [1, 0, 3, 2, 4, 5]], TABLE),
    "label for score": ("DetectionOutput", TABLE[:, [0, 1, 2, 3, 5, 4]], TABLE),
    "scores of a few": ("Decode", changed(TABLE[::8], np.s_[:, 4], 0.02), TABLE[::8]),
    "classes of a few": ("Decode", TABLE[::8] + np.eye(6)[5], TABLE[::8]),
    "one class": ("Decode", changed(TABLE, (31, 5), LABELS[31] + 1), TABLE),
    "best tokens": ("Decode", changed(TOKENS, (1, np.s_[:5], 7), TOKENS[1, :5, 7] - 1.2), TOKENS),
    "only the mean": ("FullyConnection", np.full_like(PRESSURE, 1013), PRESSURE),
    "another sample's": ("FullyConnection", np.roll(LOGITS, 1, 0), LOGITS),
}


@pytest.mark.parametrize("name", SPOILED)
def test_large_values_drown_no_error(tmp_path, name):
    kind, spoiled, good = SPOILED[name]
    assert ending_in(tmp_path / "good", kind, half(good)).verdict == "agree"
    result = ending_in(tmp_path / "spoiled", kind, (half(spoiled)[0], half(good)[1]))
    assert [culprit.op for culprit in result.culprits] == ["op"]


@pytest.mark.parametrize(("order", "verdict"), [([0, 1, 2, 3], "agree"), ([1, 0, 3, 2], "diverge")])
def test_boxes_with_x_for_y_are_no_tie(tmp_path, order, verdict):
    boxes = half(BOXES[:, order])[0], BOXES
    result = ending_in(tmp_path, "CombinedNonMaxSuppression", boxes, half(SCORES), half(LABELS))
    assert result.verdict == verdict


@pytest.mark.parametrize(("chosen", "verdict"), [(640, "agree"), (641, "diverge")])
@pytest.mark.parametrize("dtypes", ["i4 f4", "f4 f4", "f2 i8", "i4 i8"])
def test_an_index_is_an_index_in_any_dtype(tmp_path, dtypes, chosen, verdict):
    ours, theirs = dtypes.split()
    run = HandMade(tmp_path).add("x", "Data", [], half(changed(normal(1, 800), (0, 640), 9)))
    run.add("op", "ArgMaxD", ["x"], (np.array([chosen], ours), np.array([640], theirs)))
    assert run.compare().verdict == verdict


@needs_shared
@pytest.mark.parametrize("with_input", [False, True])
@pytest.mark.parametrize(("gain", "verdict"), [(1, "agree"), (1.05, "diverge")])
def test_a_real_ascend_310s_output_agrees(tmp_path, with_input, gain, verdict):
    exact = np.load(DATA / "ascend310/fitted_output.npy")
    image, output = (
        np.fromfile(DATA / "ascend310" / name, "f4").reshape(exact.shape)
        for name in ("hh.bin", "hh_output0.bin")
    )
    folders = tmp_path / "npu", tmp_path / "cpu"
    for folder, values in zip(folders, (gain * output, exact), strict=True):
        folder.mkdir()
        np.save(folder / "output.npy", values)
        if with_input:
            np.save(folder / "input.npy", image)
    files = [folder / "output.npy" for folder in folders]
    results = opdiff.compare(*folders), opdiff.compare(*files), opdiff.file_compare(*files)
    assert [result.verdict for result in results] == [verdict] * 3
