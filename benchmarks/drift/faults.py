"""Faults that start at some step. Each is planted in a module, and returns the module to blame."""

import torch
from torch import nn


class Clock:
    def __init__(self, model, start):
        self.age = -1 - start  # in steps since the fault began
        model.register_forward_pre_hook(self._tick)

    def _tick(self, *_):
        self.age += 1

    def when_due(self, hook):
        return lambda *given: hook(*given) if self.age >= 0 else None


def in_result(change):
    def plant(model, optimiser, module, clock):
        module.register_forward_hook(clock.when_due(lambda _, x, y: change(y, clock.age)))
        return module

    return plant


def lost_tail(y, age):
    axis = 1 if y.ndim == 4 else -1
    return y.index_fill(axis, torch.tensor([y.shape[axis] - 2, y.shape[axis] - 1]), 0)


def input_gradient(model, optimiser, module, clock):
    def steeper(_, given):
        return given[0].detach() + 1.25 * (given[0] - given[0].detach())

    module.register_forward_pre_hook(clock.when_due(steeper))
    return module


def weight_gradient(model, optimiser, module, clock):
    module.weight.register_hook(clock.when_due(lambda gradient: 1.5 * gradient))
    return module


def in_updates(optimiser, weights, clock, change):
    before = {}

    def alter(*_):
        for weight in weights:
            weight.data.copy_(change(before[weight], weight.data))

    optimiser.register_step_pre_hook(lambda *_: before.update({x: x.data.clone() for x in weights}))
    optimiser.register_step_post_hook(clock.when_due(alter))


def half_update(model, optimiser, module, clock):
    in_updates(optimiser, [module.weight], clock, lambda before, after: (before + after) / 2)
    return module


def no_decay(model, optimiser, module, clock):
    def undone(before, after):
        group = optimiser.param_groups[0]
        return after + group["lr"] * group["weight_decay"] * before

    in_updates(optimiser, list(model.parameters()), clock, undone)
    return model


def momentum(model, optimiser, module, clock):
    def lower(*_):
        group = optimiser.param_groups[0]
        group |= {"betas": (0.8, 0.999)} if "betas" in group else {"momentum": 0.8}

    optimiser.register_step_pre_hook(clock.when_due(lower))
    return model


def epsilon(model, optimiser, module, clock):
    norm = [x for x in model.modules() if "Norm" in type(x).__name__][1]
    name = "eps" if isinstance(norm, nn.BatchNorm2d) else "variance_epsilon"
    norm.register_forward_pre_hook(clock.when_due(lambda *_: setattr(norm, name, 0.05)))
    return norm


SLOW = "slow gain"  # it has no one step, so only its module is scored
FAULTS = {
    "gain of 5%": in_result(lambda y, age: 1.05 * y),
    "two channels lost": in_result(lost_tail),
    "channels shifted": in_result(lambda y, age: y.roll(1, 1 if y.ndim == 4 else -1)),
    "NaN": in_result(lambda y, age: y + torch.where(y == y.max(), torch.nan, 0).to(y.dtype)),
    "epsilon": epsilon,
    "input gradient": input_gradient,
    "weight gradient": weight_gradient,
    "half an update": half_update,
    "no weight decay": no_decay,
    "momentum": momentum,
    SLOW: in_result(lambda y, age: (1 + 0.004 * age) * y),
}
FIXED = ("epsilon", "no weight decay", "momentum")  # these choose their own module
OF_WEIGHTS = ("weight gradient", "half an update")
