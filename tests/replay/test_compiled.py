"""Replays are called directly here. In a comparison, one that breaks is merely declined."""

from contextlib import suppress

import numpy as np
import pytest

from opdiff.core import boxes
from opdiff.core.graph import Op
from opdiff.core.view import View
from opdiff.replay.protocol import Declined, Dumped, Site
from opdiff.replay.sources.compiled.backend import TYPES, Compiled
from tests.replay.cases import INDICES, VALUES


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.type)


def replays(case, attrs):
    result, *inputs = (Dumped(View.of(x.copy()), None, None) for x in (case.result, *case.inputs))
    site = Site(Op("op", case.type, attrs=attrs), case.slot, result, inputs, {})
    return Compiled().replays(site)


def is_right(replay, case, box):
    result, expected = replay.run(box), case.result[box]
    return result.shape == expected.shape and np.allclose(result, expected, 2e-5, 2e-5)


def broken(replay, indices):
    contract = replay.contract()
    return contract.broken_by(indices, np.zeros_like(contract.scores), 0.0)


def is_answer(replay, case):
    with suppress(Declined):  # a wrong guess need not even fit the shapes
        if replay.contract():
            return broken(replay, case.result) is None
        return is_right(replay, case, boxes.whole(case.result.shape))
    return False


def test_every_replayed_type_has_a_case():
    assert {case.type for case in VALUES + INDICES} == TYPES


@each(VALUES)
def test_a_replay_gives_the_result_whole_and_in_part(case):
    attrs, shape = case.stated | case.guessable, case.result.shape
    found = replays(case, attrs)
    replay = next(found)
    if replay.is_guess:  # its meaning is in no attribute
        assert not case.guessable
        replay = next(x for x in (replay, *found) if is_answer(x, case))
    assert is_right(replay, case, boxes.whole(shape))
    assert is_right(replay, case, tuple(slice(min(1, n - 1), n - (n > 2)) for n in shape))
    assert is_right(replay, case, tuple(slice(n - 1, n) for n in shape))


@each(INDICES)
def test_a_contract_accepts_the_right_indices_and_no_others(case):
    (replay,) = replays(case, case.stated | case.guessable)
    assert broken(replay, case.result) is None
    wrong = case.result.copy()
    wrong.flat[-1] = wrong.flat[-1] - 1 if wrong.flat[-1] else 1
    assert broken(replay, wrong)


@each([case for case in VALUES + INDICES if case.guessable])
def test_attributes_that_a_graph_dropped_are_guessed(case):
    found = list(replays(case, case.stated))
    assert all(replay.is_guess for replay in found)
    assert any(is_answer(replay, case) for replay in found)
