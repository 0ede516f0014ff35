import pytest

from opdiff.core.summaries import Summary
from opdiff.metrics.summarised import gap_between


@pytest.mark.parametrize(("norm", "is_seen"), [(0.992, False), (0.982, True)])
def test_a_norm_of_many_values_may_be_a_little_too_small(norm, is_seen):
    gap = gap_between(Summary(1, -1, 0, 1000 * norm), Summary(1, -1, 0, 1000), 50_000_000, 3e38)
    assert bool(gap.error) == is_seen
