"""The optimiser's state before a recorded step, and starting a model from it again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opdiff.core.calls import unwrapped
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.formats import calls
from opdiff.formats.recording import Recording
from opdiff.formats.setup import OptimiserState
from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_recorder import weights_of
from opdiff.frameworks.torch_store import Store
from opdiff.frameworks.torch_weights import plain


@contextmanager
def saving_state(model: Any, recording: Recording) -> Iterator[OptimiserState]:
    store, saved = Store(recording), dict[str, Any]()

    def save(optimiser: Any, *_: object) -> None:
        with values.unwatched():
            names = {id(x): name for name, x in weights_of(model).items() if name not in saved}
            for weight in (x for group in optimiser.param_groups for x in group["params"]):
                if name := names.get(id(weight)):
                    state = optimiser.state.get(weight, {})
                    saved[name] = plain(state) | {
                        key: store.save(f"{name}.{key}", 0, x)
                        for key, x in state.items()
                        if isinstance(x, torch.Tensor) and x.ndim
                    }

    with register_optimizer_step_pre_hook(save):
        yield saved


def load_weights(model: Any, device: Run) -> None:
    recorded = {unwrapped(x.name): x.outputs.get(0) for x in device.ops if x.type == "Variable"}
    for name, weight in weights_of(model).items():
        found = recorded.get(unwrapped(name))
        if not (isinstance(found, Tensor) and found.shape == weight.shape):
            raise OpdiffError(Message("training.other_model", path=device.path, name=name))
        weight.data.copy_(values.like(found.read(), weight))


def resuming(step: Callable[[Any], object], device: Run, state: OptimiserState) -> Any:
    """`step`, in which each optimiser first takes the device's state and learning rate."""
    ops = device.graph.ops if device.graph else {}
    rates = {unwrapped(x.name): x.attrs.get("lr") for x in ops.values() if x.type == calls.UPDATE}

    def resumed(model: Any) -> object:
        waiting = {id(x): unwrapped(name) for name, x in weights_of(model).items()}

        def load(optimiser: Any, *_: object) -> None:
            for group in optimiser.param_groups:
                for weight in (x for x in group["params"] if id(x) in waiting):
                    name = waiting.pop(id(weight))
                    if (rate := rates.get(calls.update_name(name, 0))) is not None:
                        group["lr"] = rate
                    with values.unwatched():
                        held = state.get(name, {}).items()
                        optimiser.state[weight] = {key: _loaded(x, weight) for key, x in held}

        with register_optimizer_step_pre_hook(load):
            return step(model)

    return resumed


def _loaded(value: Any, weight: Any) -> Any:
    if isinstance(value, Tensor):
        return values.like(value.read(), weight.new_empty(value.shape))
    return torch.tensor(value) if isinstance(value, float) else value  # as PyTorch counts steps
