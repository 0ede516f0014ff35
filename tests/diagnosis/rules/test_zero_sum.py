"""The rule `zero_sum`: where it must answer, and where it must not."""

import numpy as np
import pytest

from tests.diagnosis.runs import HandMade, half, normal
from tests.diagnosis.small_runs import narrow


@pytest.mark.parametrize(("gain", "verdict"), [(1, "agree"), (0, "diverge"), (2, "diverge")])
def test_a_sum_that_nearly_cancels_must_still_be_the_sum(tmp_path, gain, verdict):
    terms = normal(4096, 32)
    terms += normal(32, seed=3, scale=3e-5) - terms.mean(0)
    sums = narrow(gain * narrow(terms).sum(0, np.float32)), terms.sum(0)
    run = HandMade(tmp_path).add("dy", "Data", [], half(terms))
    assert run.add("db", "BiasAddGrad", ["dy"], sums).compare().verdict == verdict


@pytest.mark.parametrize("shape", [(4, 256), (256,)])
def test_a_small_gradient_has_not_cancelled_because_the_activations_are_large(tmp_path, shape):
    x, gradient = normal(128, 256), normal(128, shape[0], seed=1, scale=1e-5)
    x -= x.mean(0)
    right = gradient.T @ x if len(shape) == 2 else gradient.sum(0)
    run = HandMade(tmp_path).add("x", "Data", [], (x, x)).add("dy", "Data", [], (gradient,) * 2)
    assert run.add("dw", "Gradient", ["dy", "x"], (0 * right, right)).compare().verdict == "diverge"
