import pytest

import opdiff
from tests.pytorch.models import torch


@pytest.mark.parametrize(("others", "verdict"), [(6, "inconclusive"), (13, "agree")])
def test_unchecked_operators_may_do_a_tenth_of_the_work(others, verdict):
    with torch.library._scoped_library("vendor", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        with opdiff.check() as run:
            x = torch.ops.vendor.twice(torch.randn(64))
            for _ in range(others):
                x = x.tanh()
    assert run.result.verdict == verdict
