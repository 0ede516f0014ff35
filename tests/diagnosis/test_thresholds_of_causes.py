"""What the questions answer on either side of each number that decides a cause."""

from types import SimpleNamespace

import numpy as np
import pytest

from opdiff.causes.probe import Probe
from opdiff.causes.questions import functions, ranges, regions
from opdiff.causes.search import explain
from opdiff.core import boxes
from opdiff.core.optypes import Trait
from opdiff.core.view import View
from opdiff.diagnosis.tolerance.levels import Levels, own_allowance
from opdiff.replay.protocol import Dumped
from tests.diagnosis.runs import normal

X, NOISE = np.sign(normal(128, 32)) + normal(128, 32, seed=1) / 20, normal(128, 32, seed=2)
SCATTERED = np.random.default_rng(0).permutation(X.size).reshape(X.shape)
STEP = 2.0**-11


def cause(question, actual, expected=X, noise=None, x=X, **more):
    actual, expected = np.float32(actual), np.float32(expected)
    box, inputs = boxes.whole(actual.shape), [Dumped(View.of(x), None, None)]
    noise = noise or own_allowance(STEP)
    probe = Probe(View.of(actual), box, actual, expected, noise, inputs=inputs, **more)
    with np.errstate(all="ignore"):
        found = explain(probe, [question])
    return found and found.cause


def a_gain_beside_noise(share):
    actual = X * (1 + 0.1 * (1 - share) ** 0.5) + 0.1 * share**0.5 * NOISE
    return cause(functions.line, actual, noise=Levels(1, 0.01, 9, 9)) == "scale"


def no_line_through(count):
    x = np.float32([1, 2, 4, 7])[:count]
    return not cause(functions.line, 2 * x + 3, x)


def leans(steps, error=1):
    own = SimpleNamespace(step=STEP, error=error * STEP, floor=STEP / 2)
    actual = np.float64(X) * (1 - steps * STEP)
    return cause(functions.one_sided, actual, own=own) == "biased_rounding"


def a_range_of_inputs(share_right):
    is_wrong = (NOISE > 0) & (share_right * X.size <= SCATTERED)
    return cause(functions.some_inputs, X + is_wrong, x=NOISE) == "variant"


def a_tail(right_after):
    left = X.size - np.arange(X.size).reshape(X.shape) - right_after
    return cause(regions.region, X + ((left > 0) & (left <= 1600))) == "tail"


def channels(count, share_right=0):
    is_wrong = np.isin(np.arange(32), np.arange(count) * 3) & (share_right * X.size <= SCATTERED)
    return cause(regions.region, X + is_wrong) == "channel"


def overflows_early(times):
    x = np.linspace(0, 12, X.size, dtype="f4").reshape(X.shape)
    x[:64] = 6  # right, so exp(2x) is no explanation
    actual = np.where(np.exp(x) > 65504 / times, np.inf, x)
    return cause(ranges.range_inside, actual, x, x=x, traits=Trait.HIDES_EXP) == "hidden_overflow"


LIMITS = {
    "unexplained_share": (a_gain_beside_noise, 0.4, 0.6),
    "fit_by_chance": (no_line_through, 3, 4),
    "slight_steps": (lambda steps: leans(1.9, steps), 3, 4),
    "leaning_steps": (leans, 1.9, 2.3),
    "right_amid_wrong": (a_range_of_inputs, 0.045, 0.085),
    "right_at_an_end": (a_tail, 11, 16),
    "few_channels": (channels, 7, 10),
    "wrong_in_channel": (lambda share: channels(2, share), 0.65, 0.83),
    "spikes": (lambda count: cause(regions.region, X + (count > SCATTERED)) == "spikes", 13, 20),
    "near_limit": (overflows_early, 12, 22),
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_answer_changes_between(name):
    holds, below, above = LIMITS[name]
    assert holds(below) and not holds(above)
