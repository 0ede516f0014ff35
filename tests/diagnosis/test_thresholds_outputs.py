"""Behaviour on either side of each limit for a model's outputs."""

import numpy as np
import pytest

from opdiff.core.view import View
from opdiff.diagnosis.outputs.decisions import jumped
from opdiff.diagnosis.outputs.judge import judge_output
from opdiff.diagnosis.outputs.kinds import inferred_kind
from opdiff.diagnosis.tolerance.settings import Settings
from tests.diagnosis.runs import HandMade, half
from tests.diagnosis.test_thresholds import NOISE, X


def is_spoiled(actual, reference):
    pair = View.of(np.float32(actual)), View.of(np.float32(reference))
    return bool(judge_output([pair], Settings().tolerances()["float16"]).spoiled)


def with_column(size, error, rows=64, columns=6):
    values = np.tile(X, 2)[: int(rows), : int(columns)].copy()
    values[:, 2] *= size
    actual = values.copy()
    actual[:, 2] += size * error * NOISE[: int(rows), 2]
    return is_spoiled(actual, values)


def column(_, error):
    return with_column(0.05, error)


def rows_of_a_column(_, rows):
    return with_column(0.01, 0.2, rows, columns=100)


def weak_column(_, error):
    return with_column(4e-4, error)


def too_many_for_quantities(_, columns):
    return not with_column(4e-4, 0.5, columns=columns)


def roundings_of_a_mean(_, count):
    values = np.column_stack([1000 * X[:, 0], 100 + 0.2 * X[:, 1]])
    return is_spoiled(values + [0, count * 100 * 2.0**-11] * NOISE[:, :2], values)


def embedding(_, width):
    return inferred_kind(np.sign(X[:, : int(width)]) / width**0.5, [], []) == "embedding"


def changed_decisions(folder, count):
    scores = np.tile(np.float32([1, 2, 3]), (100, 1))
    scores[: int(count), 1] = 2.9995
    ours = half(scores)[0]
    run = HandMade(folder).add("x", "Data", [], (ours, scores))
    result = run.add("op", "ArgMaxV2", ["x"], (ours.argmax(1), scores.argmax(1))).compare()
    return result.verdict == "diverge"


def is_a_jump(_, times):
    return jumped(np.float32([1, 1, 1, 1, times]))[-1]


def has_a_culprit(folder, noise, sizes):
    """A chain of subtractions, whose results have these sizes and keep the same noise."""
    means = np.sqrt(np.square(np.float32(sizes)) - 1)
    sides = [(np.float16(X + mean + noise * NOISE), X + mean) for mean in means]
    run = HandMade(folder).add("op0", "Custom", [], sides[0])
    for n, change in enumerate(-np.diff(means), 1):
        run.add(f"less{n}", "Const", [], half([change]))
        run.add(f"op{n}", "Sub", [f"op{n - 1}", f"less{n}"], sides[n])
    result = run.compare(jobs=1)
    assert result.verdict == "diverge" and "wrong" not in [op.check for op in result.ops]
    return bool(result.culprits)


def growth_that_harms(folder, times):
    return has_a_culprit(folder, 0.05, [times, 1])


def share_that_harms(folder, share):
    return has_a_culprit(folder, 0.16, [24, 1 / share, 2, 1])


LIMITS = {
    "growth-that-harms": (growth_that_harms, 3.6, 4.4),
    "share-that-harms": (share_that_harms, 0.22, 0.28),
    "output-column": (column, 0.11, 0.14),
    "rows-of-a-column": (rows_of_a_column, 15, 16),
    "weak-column": (weak_column, 0.22, 0.28),
    "quantities": (too_many_for_quantities, 8, 9),
    "roundings-of-a-mean": (roundings_of_a_mean, 12, 16),
    "embedding": (embedding, 15, 16),
    "changed-decisions": (changed_decisions, 10, 11),
    "jump": (is_a_jump, 27, 33),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_lies_between_two_cases(tmp_path, limit):
    counts, inside, outside = LIMITS[limit]
    assert not counts(tmp_path / "inside", inside)
    assert counts(tmp_path / "outside", outside)
