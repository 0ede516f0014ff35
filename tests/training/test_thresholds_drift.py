"""The numbers that tell drift from a fault, on logs that are written by hand."""

import numpy as np
import pytest

from opdiff import compare_series
from opdiff.diagnosis.drift.curves import bend_of, rise_of
from opdiff.formats.run_log import NAME, SAMPLES, LoggedStep, LogHeader, LogWriter, Quantity

STEPS, START = np.arange(70), 40
QUANTITIES = [
    Quantity("weight", "model.weight"),
    Quantity("forward", "model"),
    Quantity("loss", "model"),
    Quantity("product", "model", "forward"),
]
SIGNS, VALUES = (-1.0) ** STEPS, np.linspace(-1, 1, SAMPLES)


def judged(folder, size=0.0, drift=0.0, loss=0.0, products=(0, 0)):
    """Each argument is the device's relative change, for each step or for all."""
    for side, share, product in zip(("npu", "gpu"), (1, 0), products, strict=True):
        (folder / side).mkdir(exist_ok=True)
        with (folder / side / NAME).open("wb") as stream:
            writer = LogWriter(stream, LogHeader({}, {}))
            changes = share * np.array(np.broadcast_arrays(drift, size, loss, STEPS)[:3], float)
            for step, (moved, *others) in enumerate(changes.T, 1):
                figures, samples = 1 + np.array([0, *others]), np.array([VALUES + moved, VALUES])
                figures = np.append(figures, np.broadcast_to(product, STEPS.shape)[step - 1])
                writer.add(LoggedStep(step, QUANTITIES, figures, samples, [], False))
    series = compare_series(
        folder / "npu", folder / "gpu", folder / "out", jobs=1, precision="bfloat16"
    )
    return series.first.step - 1 if series.first else series.verdict


def during(length, start=START):
    return (start <= STEPS) & (start + length > STEPS)


@pytest.mark.parametrize(("shift", "answer"), [(0.007, "agree"), (0.015, START)])
def test_least_shift(tmp_path, shift, answer):
    assert judged(tmp_path, shift * during(30)) == answer


@pytest.mark.parametrize(("length", "answer"), [(3, "agree"), (7, START)])
def test_steps_after(tmp_path, length, answer):
    assert judged(tmp_path, 0.02 * during(length)) == answer


@pytest.mark.parametrize(("spreads", "answer"), [(4, "agree"), (8, START)])
def test_jump_spreads(tmp_path, spreads, answer):
    assert judged(tmp_path, 0.004 * np.where(during(6), spreads, SIGNS)) == answer


@pytest.mark.parametrize(("ago", "answer"), [(12, "agree"), (24, START)])
def test_steps_before(tmp_path, ago, answer):
    """A noisy step hides a jump, until it is forgotten."""
    assert judged(tmp_path, 0.1 * during(1, START - ago) + 0.02 * during(6)) == answer


@pytest.mark.parametrize(("size", "answer"), [(0.21, "agree"), (0.35, 0)])
def test_drift_gain(tmp_path, size, answer):
    assert judged(tmp_path, size, drift=0.1) == answer


@pytest.mark.parametrize(("loss", "answer"), [(0.08, "agree"), (0.15, "inconclusive")])
def test_losses_apart(tmp_path, loss, answer):
    assert judged(tmp_path, loss=loss) == answer


@pytest.mark.parametrize(("size", "answer"), [(0.02, START), (0.007, "agree")])
def test_a_steady_size_shows_a_small_jump_however_far_the_weights_are_apart(tmp_path, size, answer):
    assert judged(tmp_path, size * during(30), drift=0.2) == answer


def test_a_size_may_move_as_far_as_the_weights_do_in_that_step(tmp_path):
    assert judged(tmp_path, 0.02 * during(30), drift=0.1 + 0.03 * during(30)) == "agree"


@pytest.mark.parametrize(
    ("ours", "theirs", "answer"),
    [
        (0.01 * during(30), 0, "agree"),
        (0.02 * during(30), 0, START),
        (0.02 * during(1), 0, "agree"),
        (0.02 * (during(1) | during(1, START + 9)), 0, START),
        (0.1 * during(1), 0, START),
        (0.1 * during(30), 0.05 * during(1, START + 9) + 0.05 * during(1, START + 25), "agree"),
        (0.002 * (STEPS - 19).clip(0), 0, 20),
    ],
)
def test_a_product_is_wrong_beyond_rounding_and_the_references_own(tmp_path, ours, theirs, answer):
    assert judged(tmp_path, drift=0.2, products=(ours, theirs)) == answer


def test_a_slow_fault_is_traced_back_to_its_start(tmp_path):
    assert judged(tmp_path, 0.002 * (STEPS - 19).clip(0)) == 20


@pytest.mark.parametrize("seed", range(5))
def test_a_curve_rises_where_it_bends_or_jumps(seed):
    random = np.random.default_rng(seed)
    start, noise = random.integers(10, 40), random.uniform(0.9, 1.1, len(STEPS))
    ramp = 1 + 0.3 * (STEPS - start + 1).clip(0)
    assert bend_of(ramp) == start and rise_of(1e-3 * noise) is None
    slow, sudden = (rise_of(1e-3 * noise * x) for x in (ramp, 1 + 9 * (start <= STEPS)))
    assert abs(slow.place - start) <= 2 and not slow.is_sudden
    assert (sudden.place, sudden.is_sudden) == (start, True)
