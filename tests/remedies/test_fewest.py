"""The one search for the fewest of something."""

import numpy as np
import pytest

from opdiff.remedies.fewest import fewest


def search(count, needed, most=None):
    trials = []

    def is_enough(items):
        trials.append(tuple(items))
        return set(needed) <= set(items)

    return fewest(range(count), is_enough, most), trials


@pytest.mark.parametrize("seed", range(30))
def test_it_keeps_just_what_is_needed_and_tries_no_list_twice(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 60))
    needed = sorted(rng.choice(count, rng.integers(1, count + 1), replace=False))
    found, trials = search(count, needed)
    assert found == needed
    assert len(set(trials)) == len(trials) and () not in trials


def test_one_among_many_takes_a_few_trials():
    assert max(len(search(1000, [x])[1]) for x in range(0, 1000, 37)) <= 20


def test_a_list_that_is_all_needed_takes_about_one_trial_for_each():
    assert len(search(64, range(64))[1]) <= 64 + 6


@pytest.mark.parametrize("most", [0, 1, 5])
def test_a_search_that_is_cut_short_gives_a_list_that_is_enough(most):
    found, trials = search(100, [3, 70], most)
    assert len(trials) == most and {3, 70} < set(found)
