"""Either side of each limit of the evidence, apart from the floor."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import pytest

from opdiff.core.graph import Op, Port
from opdiff.core.optypes import traits
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.diagnosis.evidence import choices, draws, gathering, growth, overwritten
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.standing import Standing
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.metrics.measure import measure_arrays
from opdiff.replay.floor import Weight
from tests.diagnosis.runs import HandMade, half
from tests.diagnosis.test_thresholds import NOISE, ONE, X
from tests.summaries.dumps import blamed, compared, layers
from tests.summaries.test_thresholds_norms import NOISY, norm

FLOAT16 = Settings().tolerances()["float16"]
STEP = FLOAT16.step


def reading(actual, reference=X):
    stats = measure_arrays(np.float32(actual), np.float32(reference))
    return Reading(0, None, stats, Levels.of(stats), judge(stats, FLOAT16), FLOAT16, True)


def step_of(kind, before, result, span=()):
    step = Step(Op("op", kind), Port("op", 0), result, span, traits(kind))
    return step.with_inputs([reading(before)])


def has_grown(kind, before, result, span=()):
    step = step_of(kind, before, result, span)
    return growth.evidence_of(step, result, Standing.CLEAR).excess > 1


def added_roundings(kind, count):
    return has_grown(kind, X, reading(X + count * STEP * NOISE))


def roundings_in_one_element(count):
    return has_grown("Transpose", X, reading(X + 2 * count * STEP * ONE))


def grown_element(size):
    return has_grown("Transpose", X + 0.01 * ONE, reading(X + size * ONE))


def grown_gain(size):
    return has_grown("Transpose", 1.002 * X, reading((1 + size) * X))


def gap_is_a_network(length):
    return not has_grown("MatMul", X, reading(X + 0.02 * NOISE), ("relu",) * length)


def products_gain_shows(count):
    values = X.ravel()[:count]
    return has_grown("MatMul", X, reading((1 + 8 * STEP) * values, values))


def zeros_are_no_noise(share):
    actual = X + np.sqrt(1 / share**2 - 1) * np.sqrt(8 / X.size) * NOISE
    actual.flat[::513] = 0
    result = reading(actual)
    return growth.is_unlike_noise(step_of("Custom", X + 0.2 * NOISE, result), result)


def with_figures(result, **figures):
    return result._replace(stats=replace(result.stats, **figures))


def gain_is_too_uneven(times):
    result = reading(1.1 * X)
    uneven = with_figures(result, peak_error=times * result.stats.typical_error)
    return not growth.is_unlike_choice(uneven)


def gain_of_related_values(cosine):
    return growth.is_unlike_choice(reading(0.1 * (X + np.sqrt(1 / cosine**2 - 1) * NOISE)))


def too_large_for_a_choice(times):
    result = reading(np.where(ONE, times * abs(X).max(), X))
    return not choices.is_within_choice(step_of("MaxPool", X + 0.01 * NOISE, result), result)


def more_than_zeros_changed(share):
    result = reading(X + 0.5 * NOISE)
    return draws._has_same_spread(
        with_figures(result, lost_rms=(1 - share) * result.stats.rms_error)
    )


def ties_leave_too_much(share):
    result = reading(X + 0.5 * NOISE)
    left = share * result.stats.rms_error**2 * X.size
    weight = Weight(9.0, 9.0, left, 0.0, 1.0, X.size, (0, 0), has_tie=True)
    replay = SimpleNamespace(basis="span", traits=traits("TopK"))
    own = SimpleNamespace(weight=weight, replay=replay, broken_rule=None)
    return not choices.may_be_other_order(step_of("Gather", X, result), own)


def error_bounds_nothing(size):
    return not growth.is_bounded(step_of("Custom", X + size * NOISE, reading(X)))


def result_is_too_good_for_its_inputs(times):
    result = reading(X + 0.01 * NOISE)
    error = (times * result.stats.rms_error) ** 2 * X.size
    own = SimpleNamespace(
        weight=Weight(9.0, 9.0, error, 0.0, 1.0, X.size, (0, 0)), broken_rule=None
    )
    return gathering._was_fed_otherwise(step_of("Abs", X, result), own)


def lone_element_diverges(size):
    return reading(X + size * ONE).divergence


def is_known_by_its_values(distinct):
    return overwritten._is_same_tensor(View.of(np.arange(64) % distinct), 1)


def is_another_tensor(share):
    return not overwritten._is_same_tensor(View.of(X), share * X.nbytes)


def faint_changes_are_another_step(share):
    with TemporaryDirectory() as folder:
        run = HandMade(Path(folder)).add("x", "Data", [], (X, X))
        read = X.copy()
        read.flat[: int(share * X.size)] *= 1 + 1e-6
        run.values["x", 0] = Tensor.of(read)._replace(origin_shape=X.shape)
        return not run.add("op", "Custom", ["x"], (X, X)).compare(jobs=1).culprits


def replay_is_borne_out(later):
    """An Abs with no reference is 12% off, and the next tensor is off by `later`."""
    with TemporaryDirectory() as folder:
        run = HandMade(Path(folder)).add("x", "Data", [], half(X))
        run.add("op", "Abs", ["x"], (half(abs(X) + 0.12 * NOISE)[0], None))
        run.add("last", "Custom", ["op"], (half(X + later * NOISE)[0], X))
        return run.compare(jobs=1).ops[1].check == "wrong"


def culprits_by_norms(changes, **form):
    with TemporaryDirectory() as folder:
        return blamed(compared(Path(folder), layers(changes, **form), layers({}, **form)))


def gradients_gain(size):
    noisy = {(n, "up"): {"Max": 1 + 0.04 * 1.8**n} for n in range(8)}
    scaled = {(25, "down"): dict.fromkeys(("Max", "Min", "Norm"), 1 - size)}
    return culprits_by_norms(noisy | scaled, phase="backward")


def norm_after_huge_values_moved(size):
    changes = {(15, "up"): {"Max": 1.03}, (25, "down"): {"Norm": 1 - size}}
    return culprits_by_norms(NOISY | changes, peak=80)


def suspect_is_too_early(layers_before):
    changes = {(25 - layers_before, "up"): norm(4), (25, "down"): {"Norm": 0.93}}
    return "25.down" in culprits_by_norms(NOISY | changes)[0][0]


# What is varied, the size at which it does not count yet, and the size at which it does.
LIMITS = {
    "roundings-of-an-operator": (partial(added_roundings, "Custom"), 11, 13),
    "roundings-of-a-copy": (partial(added_roundings, "Transpose"), 2.7, 3.3),
    "roundings-in-one-element": (roundings_in_one_element, 32, 40),
    "growth-of-one-element": (grown_element, 0.056, 0.07),
    "growth-of-a-gain": (grown_gain, 0.005, 0.0061),
    "long-gap": (gap_is_a_network, 15, 16),
    "elements-that-show-a-products-gain": (products_gain_shows, 255, 256),
    "share-of-zeros": (zeros_are_no_noise, 0.88, 0.95),
    "uneven-gain": (gain_is_too_uneven, 15, 17),
    "cosine-of-a-gain": (gain_of_related_values, 0.7, 0.8),
    "peak-of-a-choice": (too_large_for_a_choice, 1.9, 2.1),
    "noise-beside-zeros": (more_than_zeros_changed, 0.013, 0.017),
    "error-that-ties-leave": (ties_leave_too_much, 0.22, 0.28),
    "gross-error": (error_bounds_nothing, 0.22, 0.28),
    "clearly-nearer": (result_is_too_good_for_its_inputs, 3.7, 4.3),
    "lone-element": (lone_element_diverges, 0.22, 0.27),
    "distinct-values": (is_known_by_its_values, 16, 17),
    "changed-bytes": (is_another_tensor, 0.45, 0.55),
    "faint-changes": (faint_changes_are_another_step, 0.11, 0.14),
    "later-error": (replay_is_borne_out, 0.009, 0.011),
    "gain-of-a-gradient": (gradients_gain, 0.23, 0.3),
    "norm-after-huge-values-moved": (norm_after_huge_values_moved, 0.055, 0.072),
    "onset-of-a-wrong-norm": (suspect_is_too_early, 7, 8),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_just_inside_a_limit_nothing_counts(limit):
    counts, inside, _ = LIMITS[limit]
    assert not counts(inside)


@pytest.mark.parametrize("limit", LIMITS)
def test_just_outside_a_limit_it_counts(limit):
    counts, _, outside = LIMITS[limit]
    assert counts(outside)
