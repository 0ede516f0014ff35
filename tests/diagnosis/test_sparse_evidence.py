"""Runs that give little to go on: only a model's two ends, or files with no order."""

import numpy as np
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.formats.names import reference_name
from opdiff.replay.rounding import nearest
from tests.diagnosis.runs import TIME, HandMade, NpyDevice, blamed, half, normal

X = normal(4096, 32)


def in_half(x, weights):
    return np.float16(np.float32(np.float16(x)) @ np.float32(np.float16(weights)))


def test_an_agreement_says_that_its_smallest_fault_is_at_the_end_of_a_gap(tmp_path):
    net, weights = Builder(), normal(32, 32, seed=1)
    last = net.add("Relu", "last", net.add("MatMul", "product", "x", weights))
    device = NpyDevice(tmp_path, net, [last], X).save("last", in_half(X, weights).clip(0))
    assert "2 were replayed only within gaps" in device.compare().summary
    assert "gaps" not in device.save("product", in_half(X, weights)).compare().summary


@pytest.mark.parametrize(("kept", "verdict"), [(1, "agree"), (0, "diverge")])
def test_each_field_of_an_output_is_judged_about_its_own_mean(tmp_path, kept, verdict):
    means, change = np.float32([1013, 288, 60]), normal(256, 3, scale=1.5)
    sides = np.float16(means + kept * change), means + change
    assert HandMade(tmp_path).add("y", "Custom", [], sides).compare().verdict == verdict


def test_samples_that_are_nearly_alike_do_not_spoil_an_output(tmp_path):
    logits = np.float32([2.1, -0.2]) + normal(64, 2, scale=0.01)
    sides = np.float16(logits + normal(64, 2, seed=1, scale=0.004)), logits
    assert HandMade(tmp_path).add("y", "Custom", [], sides).compare().verdict == "agree"


@pytest.mark.parametrize(("step", "culprits"), [(0, []), (1, ["best"])])
def test_a_dump_may_start_with_a_tie(tmp_path, step, culprits):
    net, weights, table = Builder(), normal(32, 64, seed=1), normal(64, 8, seed=2)
    best = net.add("ArgMax", "best", net.add("MatMul", "scores", "x", weights), axis=1, keepdims=0)
    device = NpyDevice(tmp_path, net, [net.add("Gather", "rows", table, best)], X)
    next(device.folder.glob("x.*")).unlink()
    ours = in_half(X, weights).argmax(1)
    assert (ours != (X @ weights).argmax(1)).any()
    ours[:3] = (ours[:3] + step) % 64
    result = device.save("best", ours).save("rows", np.float16(table[ours])).compare()
    assert [op for op, _ in blamed(result)] == culprits
    assert result.verdict == ("diverge" if culprits else "agree")


@pytest.mark.parametrize("step", [2**-11, 2**-8])
def test_indices_have_no_say_on_a_hidden_precision(tmp_path, step):
    net, weights = Builder(), normal(32, 500, seed=1)
    best = net.add("ArgMax", "best", net.add("MatMul", "scores", "x", weights), axis=1)
    scores = nearest(nearest(X, step) @ nearest(weights, step), step)
    device = NpyDevice(tmp_path, net, [best], X).save("x", nearest(X, step))
    assert device.save("best", scores.argmax(1, keepdims=True)).compare().verdict == "agree"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gain", [1, 0.8])
def test_a_close_ranking_in_a_gap_neither_accuses_nor_acquits(tmp_path, seed, gain):
    net, x = Builder(), normal(4, 32, seed=seed)
    weights, table = normal(32, 2000, seed=9), normal(2000, 4, seed=8)
    net.add("TopK", "top", net.add("MatMul", "scores", "x", weights), np.int64([100]))
    net.nodes[-1].output.append("indices")
    device = NpyDevice(tmp_path, net, [net.add("Gather", "rows", table, "indices")], x)
    rows = table[np.argsort(-in_half(x, weights), kind="stable")[:, :100]] * [1, 1, 1, gain]
    verdict = device.save("rows", np.float16(rows)).compare().verdict
    assert verdict != ("diverge" if gain == 1 else "agree")


@pytest.mark.parametrize("name", ["{}.npy", f"{{}}.0.{TIME}.npy"])
def test_files_that_state_no_order_take_the_references(tmp_path, name):
    for side in ("ours", "theirs"):
        (tmp_path / side).mkdir()
    for turn, op in enumerate(["stem", "product", "add"]):
        np.save(tmp_path / "theirs" / reference_name(op, 0, TIME + turn), X)
        np.save(tmp_path / "ours" / name.format(op), np.float16(X * (1.5 if turn else 1)))
    assert blamed(opdiff.compare(tmp_path / "ours", tmp_path / "theirs")) == [("product", "scale")]


@pytest.mark.parametrize(("noise", "culprits"), [(0.008, []), (0.1, ["warped"])])
def test_the_rounding_of_coordinates_grows_with_the_picture(tmp_path, noise, culprits):
    picture = normal(1, 3, 48, 48)
    run = HandMade(tmp_path).add("picture", "Data", [], half(picture))
    run.add("grid", "Data", [], half(normal(1, 48, 48, 2, scale=0.4)))
    ours = np.float16(picture + normal(1, 3, 48, 48, seed=1, scale=noise))
    result = run.add("warped", "GridSample", ["picture", "grid"], (ours, picture)).compare()
    assert [op for op, _ in blamed(result)] == culprits
