"""Behaviour on either side of each limit. `python -m benchmarks.thresholds` runs this file."""

from functools import partial

import numpy as np
import pytest

import opdiff
from opdiff.diagnosis.outputs.kinds import quality_of
from tests.diagnosis.runs import HandMade, blamed, half, normal

# Values of about one size, which float16 holds exactly, and noise of size 1 with no gain or mean.
X = (np.sign(normal(64, 64)) * (1 + normal(64, 64, seed=1) / 20)).astype("f2").astype("f4")
X[1::2] = X[::2]
NOISE = np.sign(normal(64, 64, seed=2))
NOISE[1::2] = -NOISE[::2]
ONE = np.zeros_like(X)
ONE[5, 7] = np.sign(X[5, 7])


def result_diverges(folder, actual, reference, precision="float16"):
    np.save(folder / "a.npy", actual)
    np.save(folder / "b.npy", reference)
    result = opdiff.file_compare(folder / "a.npy", folder / "b.npy", precision=precision)
    return result.verdict == "diverge"


def result_noise(precision, folder, size):
    return result_diverges(folder, X + size * NOISE, X, precision)


def result_gain(folder, size):
    return result_diverges(folder, X * (1 + size), X)


def element_amid(noise, folder, size):
    """In one long row, and far from its best value, so that no column or class shows it."""
    actual, reference = (np.tile(side.ravel(), 4) for side in (X + noise * NOISE, X))
    actual[0], reference[0] = -1 - size, -1
    return result_diverges(folder, actual, reference)


def elements_that_show_a_gain(folder, count):
    return result_diverges(folder, 1.02 * X[0, : int(count)], X[0, : int(count)])


def is_blamed(run, **options):
    return "op" in [culprit.op for culprit in run.compare(jobs=1, **options).culprits]


def with_own_error(dtype, pattern, folder, size):
    run = HandMade(folder).add("x", "Data", [], (X.astype(dtype), X))
    return run.add("op", "Abs", ["x"], ((abs(X) + size * pattern).astype(dtype), abs(X)))


def own(*arguments):
    """Whether it is past its floor, be it as a culprit or as unusual."""
    result = with_own_error(*arguments).compare(jobs=1)
    return bool(result.culprits or result.excused)


def own_among_sound_peers(folder, count):
    run = with_own_error("f2", NOISE, folder, 0.002)
    for number in range(count):
        run.add(f"peer{number}", "Abs", ["x"], half(abs(X)))
    return is_blamed(run)


def own_with_no_witness(folder, size):
    return is_blamed(with_own_error("f2", NOISE, folder, size))


def inner_int8_noise(folder, size):
    run = HandMade(folder).add("op", "Custom", [], (X + size * NOISE, X))
    return is_blamed(run.add("last", "Custom", ["op"], (X, X)), precision="int8")


def growth_from(before, precision, folder, size):
    run = HandMade(folder).add("first", "Custom", [], (half(X + before * NOISE)[0], X))
    run.add("op", "Custom", ["first"], (half(X + size * NOISE)[0], X))
    # A result that is good again, so that only the growth can accuse.
    return is_blamed(run.add("last", "Custom", ["op"], half(X)), precision=precision)


def excuses(run):
    return [finding.cause for finding in run.compare(jobs=1).excused]


def change_that_is_random(folder, size):
    run = HandMade(folder).add("x", "Data", [], half(X / 2))
    run.add("op", "DropOutDoMask", ["x"], (half(X + size * NOISE)[0], X))
    return excuses(run) == ["random"]


def sum_that_has_not_cancelled(folder, size):
    terms = NOISE + size / 8  # 64 unrelated terms of size 1 add up to 8
    ours = half(terms + normal(64, 64, seed=3) / 1000)[0]
    run = HandMade(folder).add("dy", "Data", [], (ours, terms))
    run.add("op", "BiasAddGrad", ["dy"], (half(ours.sum(0, "f4"))[0], terms.sum(0)))
    return "zero_sum" not in excuses(run)


def flipped_share(folder, share):
    x = X.copy()
    x.flat[: int(share * x.size)] = 1e-9  # float16 makes it 0
    run = HandMade(folder).add("x", "Data", [], half(x))
    run.add("zero", "Data", [], half(np.zeros(1)))
    run.add("op", "Greater", ["x", "zero"], (half(x)[0] > 0, x > 0))
    return run.compare(jobs=1).verdict == "diverge"


def fill_that_is_set_aside(folder, size):
    is_fill = normal(64, 64, seed=5) > -1
    sides = (np.where(is_fill, size, np.sign(X) + noise * NOISE) for noise in (0.05, 0))
    return result_diverges(folder, *(side.astype("f4") for side in sides))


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


def flipped_comparison(folder, distance):
    """The input is this many roundings above the limit, and the device says that it is not."""
    x = np.float32([1 + distance * 2**-11, *abs(X[0]) + 1])
    run = HandMade(folder).add("x", "Data", [], (x, x)).add("one", "Data", [], half(np.ones(1)))
    return is_blamed(run.add("op", "Greater", ["x", "one"], (x > 1.1, x > 1)))


def reordered_columns_are_detections(folder, count):
    boxes = abs(normal(6, int(count)))
    run = HandMade(folder).add("x", "Data", [], half(X))
    return not is_blamed(run.add("op", "DetectionOutput", ["x"], (half(boxes[:, ::-1])[0], boxes)))


def box_is_lost(folder, shift):
    box = np.float32([[0, 0, 1, 1]])
    return quality_of("boxes", "boxes", box + np.float32([shift, 0, shift, 0]), box).changed


# What is varied, the size at which it does not count yet, and the size at which it does.
LIMITS = {
    "own-noise": (partial(own, "f2", NOISE), 0.001, 0.0015),
    "own-noise-with-no-witness": (own_with_no_witness, 0.002, 0.0036),
    "own-noise-among-sound-peers": (own_among_sound_peers, 11, 12),
    "own-bias": (partial(own, "f2", abs(X) * (normal(64, 64, seed=4) > 0.5)), 0.001, 0.0015),
    "own-element": (partial(own, "f2", ONE), 0.005, 0.007),
    "own-noise-in-float32": (partial(own, "f4", NOISE), 3.5e-5, 4.5e-5),
    "noise-in-float32": (partial(result_noise, "float32"), 0.0018, 0.0022),
    "noise-in-float16": (partial(result_noise, "float16"), 0.027, 0.033),
    "noise-in-bfloat16": (partial(result_noise, "bfloat16"), 0.135, 0.165),
    "noise-in-int8": (inner_int8_noise, 0.36, 0.44),
    "gain": (result_gain, 0.0068, 0.0083),
    "gain-of-few-elements": (elements_that_show_a_gain, 15, 16),
    "element-amid-much-noise": (partial(element_amid, 0.01), 1.65, 1.95),
    "element-amid-little-noise": (partial(element_amid, 0.002), 0.36, 0.44),
    "growth": (partial(growth_from, 0.001, None), 0.011, 0.014),
    "growth-past-the-tolerance": (partial(growth_from, 0.02, None), 0.056, 0.07),
    "growth-in-int8": (partial(growth_from, 0.001, "int8"), 0.17, 0.21),
    "other-random-numbers": (change_that_is_random, 0.11, 0.14),
    "flipped-comparisons": (flipped_share, 0.09, 0.11),
    "error-beside-a-fill": (fill_that_is_set_aside, 3.6, 4.4),
    "cancelled-sum": (sum_that_has_not_cancelled, 0.009, 0.011),
    "flipped-comparison": (flipped_comparison, 2.4, 3.8),
    "fields-of-a-detection": (reordered_columns_are_detections, 8, 9),
    "shifted-box": (box_is_lost, 0.3, 0.36),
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
