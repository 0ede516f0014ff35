import pytest

from opdiff import compare
from tests.pytorch.models import nn, recorded, torch


class Cancelling(nn.Module):
    """Rounding the large term leaves each row with a gain of its own, here 5% too large."""

    def forward(self, large, other, values):
        return (large - other) * values


@pytest.mark.parametrize(("rows", "verdict"), [(4, "agree"), (4096, "diverge")])
def test_a_gain_that_rounding_leaves_in_few_rows_spoils_no_result(tmp_path, rows, verdict):
    values = torch.randn(rows, 64, generator=torch.Generator().manual_seed(0))
    given = torch.full((rows, 1), 1.122), torch.full((rows, 1), 1.0625), values

    def step(model, dtype=torch.float32):
        model(*(x.to(dtype) for x in given))

    actual = recorded(Cancelling(), tmp_path, lambda model: step(model, torch.bfloat16))
    assert compare(actual, model=Cancelling(), step=step, jobs=1).verdict == verdict
