"""One tensor in all its places, with the work shared among workers."""

import numpy as np
import pytest

from opdiff.core.view import View
from opdiff.metrics import jobs, walks
from opdiff.metrics import measure as measuring
from opdiff.metrics.jobs import Job, Pair
from tests.metrics.test_measure import in_file


@pytest.mark.parametrize("place", [0, walks.SLAB + 1, -1])
def test_one_changed_value_in_any_range_shows_in_that_copy_alone(monkeypatch, tmp_path, place):
    monkeypatch.setattr(jobs, "_RANGE_BYTES", 300_001)
    monkeypatch.setattr(measuring, "RANGE_SLABS", 1)
    values = np.ones(3 * walks.SLAB, np.float32)
    changed = values.copy()
    changed[place] = 2
    sound, broken = (in_file(View.of(x), tmp_path / str(x[place])) for x in (values, changed))
    same, other = Pair(sound, sound), Pair(broken, sound)
    outcomes = Job([[same, same, other], [same], [other]]).run(lambda tasks: [x() for x in tasks])
    assert [x.is_copy for x in outcomes] == [None, True, False, None, None]
    assert [x.stats.differing for x in outcomes] == [0, 0, 1, 0, 1]


def test_equal_values_with_another_reference_are_measured_against_their_own():
    ones, twos = View.of(np.ones(4, np.float32)), View.of(np.full(4, 2, np.float32))
    outcomes = Job([[Pair(ones, ones)], [Pair(ones, twos)]]).run()
    assert [x.stats.differing for x in outcomes] == [0, 4]
