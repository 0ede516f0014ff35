"""A few elements of each product, recomputed from the run's own operands."""

import random

import pytest

from opdiff import record
from opdiff.formats.run_log import NAME, read_steps
from tests.pytorch.models import nn, torch


def own_errors(folder, layer, shape, dtype=None, steps=9):
    """The worst of the result, the input's gradient and the weight's."""
    model, worst = nn.Sequential(nn.Tanh(), layer, nn.ReLU(inplace=True)), {}
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    with record(model, folder, statistics=True):
        for _ in range(steps):
            with torch.autocast("cpu", dtype, enabled=bool(dtype)):
                y = model(torch.randn(shape, requires_grad=True))
            (y * torch.randn(y.shape)).sum().backward()
            optimiser.step()
    for step in read_steps(folder / "rank0" / NAME):
        for quantity, figure in zip(step.quantities, step.figures, strict=True):
            if quantity.kind == "product":
                worst[quantity.part] = max(worst.get(quantity.part, 0), figure)
    return worst


def any_layer(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    axes, has_bias, groups = seed % 4, chance.random() < 0.5, chance.choice([1, 1, 3])
    ins, outs = (groups * chance.choice([1, 5, 20]) for _ in range(2))
    if not axes:
        return nn.Linear(ins, outs, has_bias), (*(3, 5)[: chance.randrange(3)], ins)
    taps, stride, dilation, padding = (
        [chance.randint(1, 3) for _ in range(axes)] for _ in range(4)
    )
    if chance.random() < 0.3:
        stride, padding = 1, "same"
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
    layer = kind(ins, outs, taps, stride, padding, dilation, groups, has_bias)
    return layer, (2, ins, *(chance.randint(5, 7) for _ in range(axes)))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(16))
def test_a_sound_layer_is_off_by_rounding_alone(tmp_path, seed):
    worst = own_errors(tmp_path, *any_layer(seed))
    assert len(worst) == 3 and max(worst.values()) < 1e-5
    assert max(own_errors(tmp_path, *any_layer(seed), torch.bfloat16).values()) < 0.01


@pytest.mark.parametrize("part", ["forward", "backward", "gradient"])
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_only_the_wrong_product_shows(tmp_path, kind, part):
    torch.manual_seed(0)
    layer = nn.Linear(8, 40) if kind == "linear" else nn.Conv1d(8, 40, 3)

    def last_channel(x):
        return x.index_fill(1, torch.tensor([x.shape[1] - 1]), 1)

    if part == "forward":
        layer.register_forward_hook(lambda _, x, y: y + (last_channel(y) - y).detach())
    elif part == "backward":
        layer.register_forward_pre_hook(lambda _, x: 1.1 * x[0] - 0.1 * x[0].detach())
    else:
        layer.weight.register_hook(lambda gradient: 1.1 * gradient)
    worst = own_errors(tmp_path, layer, (6, 8) if kind == "linear" else (6, 8, 5))
    assert [key for key, error in worst.items() if error > 1e-5] == [part] and worst[part] > 0.04


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"), (1, 2, 5)),
        (lambda: nn.Conv1d(2, 2, 3), (2, 5)),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)), (1, 2)),
        (lambda: nn.Linear(2, 2), (0, 2)),
    ],
)
def test_other_layers_are_left_alone(tmp_path, layer, shape):
    assert not own_errors(tmp_path, layer(), shape, steps=3)
