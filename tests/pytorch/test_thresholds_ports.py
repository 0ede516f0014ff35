"""Scales: of quantised weights, and of the loss."""

import copy

import pytest

import opdiff

torch = pytest.importorskip("torch")

from tests.pytorch.models import recorded  # noqa: E402

BATCH = torch.linspace(-1, 2, 128).view(4, 32).sin()


class Quantised(torch.nn.Module):
    def __init__(self, linear, group):
        super().__init__()
        blocks = linear.weight.data.unflatten(1, (-1, group))
        self.register_buffer("scales", blocks.abs().amax(2) / 127)
        codes = (blocks / self.scales[..., None]).round()
        self.register_buffer("weight", codes.flatten(1).to(torch.int8))

    def forward(self, x):
        return x @ (self.weight * self.scales.repeat_interleave(32 // self.scales.shape[1], 1)).T


def mlp():
    torch.manual_seed(0)
    first, last = (torch.nn.Linear(32, 32, bias=False) for _ in range(2))
    return torch.nn.Sequential(first, torch.nn.Tanh(), last)


@pytest.mark.parametrize(("group", "gain"), [(32, 1), (8, 1.03), (32, 1.06)])
def test_quantised_weights_are_compared_through_their_scales(tmp_path, group, gain):
    """The weights are uniform, so a row's usual value is 0.58 of its largest."""
    port = mlp()
    port[0], port[2] = Quantised(port[0], group), Quantised(port[2], group)
    port[2].scales[20] *= gain
    sides = [
        recorded(x, tmp_path / name, lambda model: model(BATCH))
        for x, name in ((port, "a"), (mlp(), "g"))
    ]
    result = opdiff.compare(*sides)
    if gain < 1.05:
        (loss,) = result.excused
        assert result.verdict == "agree" and "(2 in all)" in loss.evidence and loss.effect < 0.02
    else:
        assert [(x.op, x.cause) for x in result.culprits] == [("model.2.weight", "weight_scale")]
        assert "row 20" in result.culprits[0].evidence


@pytest.mark.parametrize(
    ("scale", "is_undone", "verdict"),
    [(128, True, "agree"), (1024, False, "diverge"), (64, True, "diverge")],
)
def test_a_loss_scale_is_no_fault_once_it_is_undone(tmp_path, scale, is_undone, verdict):
    def step(model, scale=1):
        (model(BATCH).square().mean() * scale).backward()
        for weight in model.parameters():
            weight.grad /= scale if is_undone else 1
        torch.optim.SGD(model.parameters(), 0.1).step()

    model = mlp()
    run = recorded(copy.deepcopy(model), tmp_path / "a", lambda model: step(model, scale))
    result = opdiff.compare(run, recorded(model, tmp_path / "g", step))
    assert result.verdict == verdict
    assert any(f"{scale:,} times" in note for note in result.notes) == (scale > 64)
