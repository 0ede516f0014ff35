"""What four figures can and cannot show."""

import numpy as np
import pytest

from opdiff.api.compare import compare, compare_any
from opdiff.core.summaries import Summary
from opdiff.metrics.summarised import gap_between
from opdiff.pairing.calls import planning
from tests.summaries.dumps import Dump, blamed, compared, network, one_call

X = np.random.default_rng(0).normal(size=(8, 64)).astype("f4")
FAULTY = "Module.layers.1.fc1.Linear.forward.0"


def holding(value, dtype="f4"):
    def change(y):
        y = y.astype(dtype)
        y.flat[3] = value
        return y

    return change


def test_the_gap_is_as_computed_by_hand():
    # 100 values of rms 2. The mean moved by 0.5% of that, which counts four times.
    gap = gap_between(Summary(6, -6, 0.01, 20.2), Summary(6, -6, 0, 20), 100, 3e38)
    assert (gap.gain, gap.error, gap.carriers) == pytest.approx((1.01, 0.02, 11))


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        (holding(np.nan), np.copy, "nan"),
        (holding(np.inf, "f2"), holding(7e4), "overflow"),
        (holding(-np.inf, "f2"), holding(-7e4), "overflow"),
        (holding(65504, "f2"), holding(7e4), "overflow"),
        (holding(-65504, "f2"), holding(-3.4e38), None),
        (holding(-np.inf), holding(-3.4e38), None),
    ],
)
def test_a_mask_is_told_from_an_overflow(tmp_path, ours, theirs, cause):
    result = compared(tmp_path, one_call(result=ours(X)), one_call(result=theirs(X)))
    assert [x.cause for x in result.culprits] == ([cause] if cause else [])


def test_a_slow_drift_past_the_tolerance_is_left_open(tmp_path):
    sides = Dump(), Dump()
    for dump, rate in zip(sides, (1e-5, 0), strict=True):
        x = X
        for step in range(16):
            x = dump.function("Functional.f", X * (step + 2) * (1 + rate * 1.5**step), x)
    result = compared(tmp_path, *sides)
    assert (result.verdict, result.culprits) == ("inconclusive", ())
    assert '"list": ["Functional.f.' in result.summary


def test_other_random_numbers_are_neither_blamed_nor_passed(tmp_path):
    kept = (np.random.default_rng(seed).random(X.shape) > 0.5 for seed in (1, 2))
    sides = [one_call(api="Functional.dropout", result=X * mask * 2) for mask in kept]
    assert compared(tmp_path, *sides).verdict == "inconclusive"


def test_one_run_alone_never_agrees(tmp_path):
    result = compare(network().write(tmp_path))
    assert result.verdict == "inconclusive" and "no reference" in result.summary


@pytest.mark.parametrize(
    ("value", "cause"),
    [(np.nan, "nan"), (np.inf, "overflow"), (-np.inf, "overflow"), (65504, "overflow")],
)
@pytest.mark.parametrize("listed", [0, planning.LISTED])
def test_one_run_alone_shows_where_a_wild_value_is_born(
    tmp_path, monkeypatch, value, cause, listed
):
    monkeypatch.setattr(planning, "LISTED", listed)
    assert blamed(compare(network(inside=holding(value)).write(tmp_path))) == [(FAULTY, cause)]


def test_one_tree_alone_shows_the_first_step_and_rank(tmp_path):
    for step in range(3):
        for rank in range(2):
            is_broken = (step, rank) >= (1, 1)
            network(inside=is_broken and holding(np.nan)).write(tmp_path / "dumps", step, rank)
    series = compare_any(tmp_path / "dumps", None, tmp_path / "out")
    assert (series.first.step, series.first.rank, series.first.op) == (1, 1, FAULTY)


def test_arrays_alone_show_their_first_nan(tmp_path):
    for time, (name, values) in enumerate(
        {"b": X, "c": holding(np.nan)(X), "a": X * np.nan}.items()
    ):
        np.save(tmp_path / f"{name}.0.{10**15 + time}.npy", values)
    assert blamed(compare(tmp_path)) == [("c", "nan")]


def test_nan_on_both_sides_is_no_agreement(tmp_path):
    sides = [network(blocks=40, inside=holding(np.nan)) for _ in "ag"]
    assert compared(tmp_path, *sides).verdict == "inconclusive"
