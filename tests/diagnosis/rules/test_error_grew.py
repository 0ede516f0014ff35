"""The rule `error_grew`: where it must answer, and where it must not."""

import numpy as np
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.formats.names import reference_name
from tests.diagnosis.runs import TIME, HandMade, blamed, compared, half, normal
from tests.diagnosis.small_runs import (
    SAMPLES,
    SQUARE,
    VALUES,
    Device,
    gain,
    softmax,
    without_a_graph,
)


@pytest.mark.parametrize("reference", [np.zeros_like(VALUES), None], ids=["zeros", "none"])
def test_without_a_graph_nan_is_not_excused_by_what_runs_next(tmp_path, reference):
    run = HandMade(tmp_path)
    for n in range(10):
        run.add(f"body{n}", "Mul", [], half(normal(24, 80, seed=n)))
    run.add("op", "MatMul", [], (half(VALUES * np.nan)[0], reference))
    run.add("next", "Add", [], half(np.zeros_like(VALUES))).add("last", "Mul", [], half(VALUES))
    assert compared(tmp_path, graph=False).verdict != "agree"


def test_a_saved_inf_that_its_reader_never_saw_is_no_evidence_against_the_reader(tmp_path):
    """The runtime passes float32 on, and saves a rounded copy."""
    x = normal(30, 20)
    ours, theirs = (
        60000 + 6000 * (x[:, :1] > 1) + 8 * y for y in (x + normal(30, 20, seed=1) / 9, x)
    )
    soft = [np.exp(v - v.max(1, keepdims=True)) for v in (ours, theirs)]
    soft = [v / v.sum(1, keepdims=True) for v in soft]
    run = HandMade(tmp_path).add("x", "Data", [], half(x))
    with np.errstate(over="ignore"):
        run.add("scores", "Custom", ["x"], (half(ours)[0], np.float32(theirs)))
    run.add(
        "soft", "SoftmaxV2", ["scores"], (half(soft[0])[0], half(soft[1])[1]), attrs={"axes": [1]}
    )
    assert blamed(run.compare()) == [("scores", "overflow")]


def test_an_operator_that_only_picks_values_may_add_only_their_rounding(tmp_path):
    table, indices = normal(50, 64), np.arange(30, dtype=np.int32)
    for noise, culprits in ((0, []), (0.003, ["lookup"])):
        run = HandMade(tmp_path / str(noise)).add("indices", "Data", [], (indices, indices))
        ours = table[indices] + noise * normal(30, 64, seed=1)
        run.add("lookup", "Embedding", ["indices"], (half(ours)[0], table[indices]))
        assert [culprit.op for culprit in run.compare().culprits] == culprits


def test_an_operator_may_pick_the_faint_column_that_is_most_wrong(tmp_path):
    x = normal(64, 8, mean=1, scale=0.1) * np.float32([0.05] + [1] * 7)
    ours = half(x + np.float32([1e-3] + [0] * 7))[0]
    run = HandMade(tmp_path).add("x", "Custom", [], (ours, x))
    run.add("column", "GatherElements", ["x"], (ours[:, 0].copy(), x[:, 0]))
    assert run.add("sum", "Custom", ["column", "x"], half(x)).compare().culprits == ()


@pytest.mark.parametrize(("gain", "noise", "culprits"), [(1.02, 0, ["product"]), (1, 0.02, [])])
def test_a_product_without_its_weights_may_add_noise_but_no_gain(tmp_path, gain, noise, culprits):
    x, y = normal(64, 64), normal(64, 64, seed=1)
    run = HandMade(tmp_path).add("x", "Data", [], (x + normal(64, 64, seed=2) / 300, x))
    run.add("product", "MatMul", ["x"], (gain * y + (noise + 0.004) * normal(64, 64, seed=3), y))
    assert [culprit.op for culprit in run.compare(precision="bfloat16").culprits] == culprits


def after_a_gap(folder, length, noise):
    run = HandMade(folder).add("op0", "Data", [], (SQUARE.astype(np.float16), SQUARE))
    for n in range(1, length + 1):
        run.add(f"op{n}", "MatMul", [f"op{n - 1}"], (SQUARE.astype(np.float16), None), dumped=False)
    result = normal(64, 64, seed=1)
    actual = (result + normal(64, 64, seed=2, scale=noise)).astype(np.float16)
    return run.add("last", "MatMul", [f"op{length}"], (actual, result), with_inputs=False)


@pytest.mark.parametrize(
    ("length", "noise", "culprits"),
    [
        (0, 0.012, ["last"]),
        (2, 0.012, []),
        (2, 0.025, ["last"]),
        (20, 0.025, []),
        (20, 0.05, ["last"]),
    ],
)
def test_each_product_of_a_gap_may_add_error_up_to_the_tolerance(tmp_path, length, noise, culprits):
    result = after_a_gap(tmp_path, length, noise).compare()
    assert [op for op, _ in blamed(result)] == culprits
    assert result.verdict == ("diverge" if culprits else "agree")


@pytest.mark.parametrize("kind", ["MatMul", "DynamicRNN"])
def test_a_long_gap_has_the_tolerance_however_few_products_it_holds(tmp_path, kind):
    run = HandMade(tmp_path).add("op0", "Data", [], half(SQUARE))
    for n in range(1, 21):
        run.add(f"op{n}", "Add" if n > 1 else kind, [f"op{n - 1}"], half(SQUARE), dumped=False)
    actual = np.float16(SQUARE + normal(64, 64, seed=3, scale=0.02))
    assert (
        run.add("last", "Custom", ["op20"], (actual, SQUARE), with_inputs=False).compare().verdict
        == "agree"
    )


def test_without_a_graph_the_model_shows_the_products_in_a_gap(tmp_path):
    net, value = Builder(), "x"
    for name in "abc":
        value = net.add("MatMul", name, value, np.eye(64, dtype=np.float32))
    last = net.add("Transpose", "turned", value)
    dumped = {
        "first": ("Custom", SQUARE),
        "turned": ("Transpose", SQUARE.T + normal(64, 64, scale=0.005)),
    }
    net.add("Identity", "first", "x")
    assert without_a_graph(tmp_path, net, [last], SQUARE, dumped) == ("diverge", "agree")


@pytest.mark.parametrize("name", ["{}.npy", f"{{}}.0.{TIME}.npy"])
def test_files_that_state_no_order_take_the_references(tmp_path, name):
    for side in ("ours", "theirs"):
        (tmp_path / side).mkdir()
    for turn, op in enumerate(["stem", "product", "add"]):
        np.save(tmp_path / "theirs" / reference_name(op, 0, TIME + turn), SAMPLES)
        np.save(tmp_path / "ours" / name.format(op), np.float16(SAMPLES * (1.5 if turn else 1)))
    assert blamed(opdiff.compare(tmp_path / "ours", tmp_path / "theirs")) == [("product", "scale")]


@pytest.mark.parametrize(("noise", "culprits"), [(0.008, []), (0.1, ["warped"])])
def test_the_rounding_of_coordinates_grows_with_the_picture(tmp_path, noise, culprits):
    picture = normal(1, 3, 48, 48)
    run = HandMade(tmp_path).add("picture", "Data", [], half(picture))
    run.add("grid", "Data", [], half(normal(1, 48, 48, 2, scale=0.4)))
    ours = np.float16(picture + normal(1, 3, 48, 48, seed=1, scale=noise))
    result = run.add("warped", "GridSample", ["picture", "grid"], (ours, picture)).compare()
    assert [op for op, _ in blamed(result)] == culprits


@pytest.mark.parametrize(
    ("kind", "function"),
    [("SoftmaxV2", softmax), ("Gelu", lambda x: x / (1 + np.exp(-1.702 * x)))],
)
def test_noisy_inputs_do_not_excuse_a_gain_in_an_exponential(tmp_path, kind, function):
    run = Device(tmp_path, x=normal(64, 64, scale=10))
    run.compute("noisy", "Custom", ["x"], np.copy, lambda x: x + normal(64, 64, seed=1) / 30)
    result = run.compute("out", kind, ["noisy"], function, gain(1.08)).compare()
    assert "out" in [culprit.op for culprit in result.culprits]
