"""A tiny network, and the ways to train it that the tests share."""

from opdiff import compare, record
from tests.pytorch.models import nn, torch


def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(16, 32), nn.LayerNorm(32), nn.SiLU(), nn.Linear(32, 16)
    return nn.Sequential(*layers).bfloat16().float()


def batch(number=0):
    return torch.randn(32, 16, generator=torch.Generator().manual_seed(number)).bfloat16().float()


def one_step(model, optimiser, number=0, is_mixed=False):
    x = batch(number).to(next(model.parameters()).dtype)
    optimiser.zero_grad()
    with torch.autocast("cpu", enabled=is_mixed):
        y = model(x)
    (y.float() - x.float().roll(1, 1)).square().mean().backward()
    optimiser.step()


def stepping(kind=torch.optim.AdamW, is_mixed=False, **settings):
    return lambda model: one_step(model, kind(model.parameters(), **settings), 0, is_mixed)


def compared(folder, device, ours, theirs, reference=None, **options):
    for name, model, step in (("npu", device, ours), ("gpu", reference or mlp(), theirs)):
        with record(model, folder / name):
            step(model)
    return compare(folder / "npu", folder / "gpu", jobs=1, **options)


def found(result):
    return [(each.op, each.cause) for each in result.culprits]
