"""What recorded gradients may differ in through no fault, and what they may not."""

import pytest

from opdiff.api.compare import compare
from opdiff.tools.record import record
from tests.support import extra

torch = extra("torch")
nn = torch.nn


class Tampered(nn.Module):
    """Forward, it changes nothing."""

    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x.detach() if self.gain is None else x.detach() + self.gain * (x - x.detach())


def step(folder, last=nn.ReLU, gain=1, dtype=torch.float32, autocast=False, bias_hook=None):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), Tampered(gain), nn.Conv2d(16, 32, 3), last()
    model = nn.Sequential(*layers, nn.Conv2d(32, 4, 1)).to(dtype)
    if bias_hook:
        model[0].bias.register_hook(bias_hook)
    with record(model, folder):
        with torch.autocast("cpu", enabled=autocast):
            result = model(torch.randn(8, 3, 24, 24).to(dtype))
        (result.float() * torch.randn(result.shape)).sum().backward()
    return folder


def test_gradients_that_never_arrived_leave_no_answer(tmp_path):
    result = compare(step(tmp_path / "a", gain=None), step(tmp_path / "r"))
    assert result.verdict == "inconclusive" and "model.0.weight.grad" in result.summary


def test_the_gradient_of_a_bias_before_batch_norm_is_only_rounding(tmp_path):
    reference = step(tmp_path / "r", nn.Tanh, dtype=torch.float64)
    result = compare(step(tmp_path / "a", nn.Tanh), reference)
    assert result.verdict == "agree"
    assert [(x.op, x.cause) for x in result.excused] == [("model.0.bias.grad", "zero_sum")]
    result = compare(step(tmp_path / "b", nn.Tanh, bias_hook=lambda grad: grad + 1), reference)
    assert [x.op for x in result.culprits] == ["model.0.bias.grad"]


@pytest.mark.parametrize("last", [nn.ReLU, lambda: nn.MaxPool2d(3, 2)], ids=["relu", "pool"])
@pytest.mark.parametrize("narrow", [{"dtype": torch.float16}, {"autocast": True}], ids=str)
def test_rounding_that_reroutes_gradients_is_a_tie_and_covers_no_fault(tmp_path, last, narrow):
    reference = step(tmp_path / "r", last)
    healthy = compare(step(tmp_path / "a", last, **narrow), reference)
    assert healthy.verdict != "diverge"
    assert ("model.4.backward.0", "tie") in [(x.op, x.cause) for x in healthy.excused]
    faulty = compare(step(tmp_path / "b", last, gain=2, **narrow), reference)
    assert [x.op for x in faulty.culprits] == ["model.2.backward.0"]
