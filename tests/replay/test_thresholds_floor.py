"""The floor and the replays around it, on either side of each limit."""

from types import SimpleNamespace

import numpy as np
import pytest

from opdiff.core.graph import Op
from opdiff.core.optypes import Trait
from opdiff.core.view import View
from opdiff.replay.contracts import Suppression
from opdiff.replay.floor import Arithmetic, weigh
from opdiff.replay.own_error import Question, examine
from opdiff.replay.pooling import leaning_together
from opdiff.replay.protocol import Dumped, Site
from opdiff.replay.rounding import SOFTMAX
from opdiff.replay.sources.compiled.backend import Compiled

STEP = 2.0**-11
KNOWN, ONES = Arithmetic(STEP), np.ones((4, 64), "f4")
SIGNS = np.resize(np.float32([1, -1]), ONES.shape)


def bias_of_16(floors):
    ones = ONES[0, :16]
    return weigh(ones + floors * STEP / 2, ones, None, Trait.MOVES, KNOWN).is_wrong


def error_where_no_draw_moves(size):
    drawn, actual = ONES.copy(), ONES.copy()
    drawn[:2] += 0.04 * SIGNS[:2]
    actual[3, 0] += size
    return weigh(actual, ONES, lambda _: drawn, Trait.NONE, KNOWN).is_wrong


def choice(up, down):
    """Opposite draws move the result up and down, and the device went up."""
    return weigh(ONES + up, ONES, lambda x: ONES + (up, -down)[x.number % 2], Trait.CHOOSES, KNOWN)


def softmax_is_tied(move):
    drawn = ONES + move * SIGNS
    return weigh(ONES + move * SIGNS / 2, ONES, lambda _: drawn, SOFTMAX, KNOWN).error == 0


def reference_misfits(steps):
    x = ONES + np.random.default_rng(0).normal(0, 0.02, ONES.shape).astype("f4")
    result = Dumped(View.of(-x), View.of(-x + steps * STEP * SIGNS), None)
    site = Site(Op("op", "Neg"), 0, result, [Dumped(View.of(x), View.of(x), None)], {})
    return examine(Question(site, KNOWN, (0, 0), has_grown=True), [Compiled()]).misfits


def boxes_overlap(steps):
    boxes, scores = np.float32([[[0, 0, 1, 1], [0, 0, 1, 2]]]), np.float32([[[0.9, 0.8]]])
    contract = Suppression(boxes, scores, 2, 0.5 - steps * STEP)
    return bool(contract.broken_by(np.int64([[0, 0, 0], [0, 0, 1]]), 0 * scores, STEP))


def peers_lean(count=16, spread=0.0, wrong=16):
    def own(number, is_wrong):
        leaning = (1 + spread * (-1) ** number, 0)
        return SimpleNamespace(weight=SimpleNamespace(leaning=leaning, is_wrong=is_wrong))

    peers = {number: own(number, False) for number in range(count)}
    return bool(leaning_together(peers, lambda number: own(number, number < wrong)))


LIMITS = {
    "chance-bias": (bias_of_16, 1.5, 1.9),
    "least-noise": (error_where_no_draw_moves, 0.06, 0.08),
    "tie-asymmetry": (lambda share: choice(0.5, 0.5 * (1 - share)).has_tie, 0.4, 0.6),
    "softmax-jump": (softmax_is_tied, 0.2, 0.3),
    "loose-range": (lambda size: choice(size, 0).loose, 0.2, 0.3),
    "misfit": (reference_misfits, 9, 15),
    "overlap": (boxes_overlap, 3, 4),
    "fewest-peers": (peers_lean, 3, 4),
    "peers-standard-errors": (lambda errors: peers_lean(spread=15**0.5 / errors), 2.5, 3.5),
    "wrong-peers": (lambda wrong: peers_lean(wrong=wrong), 8, 9),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_lies_between_two_values(limit):
    counts, inside, outside = LIMITS[limit]
    assert not counts(inside)
    assert counts(outside)
