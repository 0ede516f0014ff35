"""Behaviour on either side of the limits that pool evidence and choose a cause."""

import numpy as np
import pytest

from tests.diagnosis.runs import HandMade, blamed, half, normal
from tests.diagnosis.test_thresholds import NOISE, ONE, X


def leaning(folder, size, count=8, alternating=False):
    """Each operator errs downwards by `size`, in float32, whose floor is 2**-17."""
    run = HandMade(folder).add("x", "Data", [], (X, X))
    for number in range(count):
        sign = (-1) ** number if alternating else 1
        run.add(f"op{number}", "Neg", ["x"], (-X - abs(X) * np.float32(sign * size * 2**-17), -X))
    return run.compare(jobs=1, precision="float32")


def pooled(folder, size):
    return blamed(leaning(folder, size)) == [("op0", "biased_rounding")]


def gain_beside_an_offset(folder, size):
    """Undoing the gain too leaves only the noise, and undoing the offset alone leaves more."""
    run = HandMade(folder).add("first", "Custom", [], (half(X + 0.02 * NOISE + 0.15 * ONE)[0], X))
    run.add("op", "Custom", ["first"], (half(X * (1 + size) + 0.038 * NOISE + 0.5)[0], X))
    return blamed(run.compare(jobs=1)) == [("op", "scale")]


def too_large_for_a_region(folder, share):
    actual = X.copy()
    actual.flat[: int(share * X.size)] = normal(int(share * X.size), seed=7) + 9 * NOISE.flat[0]
    run = HandMade(folder).add("x", "Data", [], half(X))
    return blamed(run.add("op", "Custom", ["x"], (half(actual)[0], X)).compare()) == [
        ("op", "unknown")
    ]


LIMITS = {
    "pooled-bias": (pooled, 0.55, 0.9),
    "gain-beside-an-offset": (gain_beside_an_offset, 0.031, 0.0365),
    "region": (too_large_for_a_region, 0.55, 0.65),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_just_inside_a_limit_nothing_counts(tmp_path, limit):
    counts, inside, _ = LIMITS[limit]
    assert not counts(tmp_path, inside)


@pytest.mark.parametrize("limit", LIMITS)
def test_just_outside_a_limit_it_counts(tmp_path, limit):
    counts, _, outside = LIMITS[limit]
    assert counts(tmp_path, outside)


@pytest.mark.parametrize("options", [{"count": 2}, {"alternating": True}], ids=str)
def test_a_slight_bias_needs_many_operators_on_one_side(tmp_path, options):
    assert leaning(tmp_path, 0.9, **options).verdict == "agree"


def test_the_one_finding_counts_them_all(tmp_path):
    assert "8 operators of type Neg" in leaning(tmp_path, 0.9).culprits[0].evidence
