"""Running the user's step without changing the user's model."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_recorder import weights_of


@contextmanager
def restoring(model: Any) -> Iterator[None]:
    """The step starts with no gradients. Then the model, and any optimiser, are as they were."""
    tables = [(x, dict(x)) for each in model.modules() for x in (each._parameters, each._buffers)]
    weights = [(x, x.detach().clone(), x.grad) for x in weights_of(model).values()]
    modes = [(module, module.training) for module in model.modules()]
    optimisers: dict[Any, Any] = {}

    def keep(optimiser: Any, *_: object) -> None:
        if optimiser not in optimisers:
            with values.unwatched():
                optimisers[optimiser] = copy.deepcopy(optimiser.state_dict())

    for weight, *_ in weights:
        weight.grad = None
    devices = {x.device for x, *_ in weights if x.device.type != "cpu"}
    kind = next((device.type for device in devices), "cpu")
    try:
        with (
            register_optimizer_step_pre_hook(keep),
            torch.random.fork_rng(devices, device_type=kind),
        ):
            yield
    finally:
        for table, content in tables:
            table.update(content)
        for weight, value, gradient in weights:
            weight.data.copy_(value)
            weight.grad = gradient
        for module, is_training in modes:
            module.training = is_training
        for optimiser, state in optimisers.items():
            optimiser.load_state_dict(state)
