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


def test_what_a_culprit_does_at_the_outputs_is_not_the_error_of_a_gradient(tmp_path):
    x = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))

    def network():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        model[1].bias.data += 30
        return model

    def step(model):
        (model(x) - 30).square().sum().backward()

    faulty = network()
    faulty[0].forward = lambda x: 1.5 * nn.Linear.forward(faulty[0], x)
    exact = network()(x)
    error = ((faulty(x) - exact).norm() / exact.norm()).item()
    result = compare(recorded(faulty, tmp_path, step), model=network(), step=step, jobs=1)
    assert result.culprits[0].op == "model.0.forward.0"
    assert result.culprits[0].effect == pytest.approx(error, rel=0.01) and error < 0.01
