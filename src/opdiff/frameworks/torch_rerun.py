"""Keeping what it takes to run a step's forward and backward passes again, should it hold a NaN."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from opdiff.formats.recording import Recording
from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_intercept import KeptCall, undisturbed
from opdiff.frameworks.torch_recorder import weights_of
from opdiff.frameworks.torch_store import Store


class _MicroBatch(NamedTuple):
    call: KeptCall
    generator: Any  # the module that holds its device's random numbers
    random: Any
    gradients: dict[int, Any]  # of its outputs


class KeptStep:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._buffers = [(x, x.clone()) for x in model.buffers()]
        self.batches: list[_MicroBatch] = []

    def around(self, module: Any, args: Any, kwargs: Any, call: Callable[[], Any]) -> Any:
        gradients: dict[int, Any] = {}
        with suppress(TypeError, RuntimeError):  # an argument cannot be copied
            kept = KeptCall.of(module, args, kwargs)
            generator = torch if kept.device == "cpu" else torch.get_device_module(kept.device)
            self.batches.append(_MicroBatch(kept, generator, generator.get_rng_state(), gradients))
        result = call()
        for slot, tensor in enumerate(values.tensors_in(result)):
            if tensor.grad_fn:
                tensor.register_hook(partial(_keep, gradients, slot))
        return result

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """The model is as it was before the step. Afterwards, it is as it is now."""
        gradients = [(x, x.grad) for x in self._model.parameters()]
        with undisturbed(self._model):
            try:
                for buffer, value in self._buffers:
                    buffer.data.copy_(value)
                self._model.zero_grad()
                yield
            finally:
                for weight, gradient in gradients:
                    weight.grad = gradient

    def run(self) -> None:
        for call, generator, random, gradients in self.batches:
            generator.set_rng_state(random)
            outputs = list(values.tensors_in(call.again()))
            # An output that feeds another, as logits feed the loss, has its gradient from that one.
            losses = [slot for slot in gradients if outputs[slot].numel() == 1]
            if slots := losses or list(gradients):
                torch.autograd.backward([outputs[x] for x in slots], [gradients[x] for x in slots])

    def save_start(self, recording: Recording) -> None:
        """The weights and the batches, where other ranks would have to take part in a run."""
        store = Store(recording)
        for name, weight in weights_of(self._model).items():
            recording.add(name, "Variable", {0: store.save(name, 0, weight)})
        for number, batch in enumerate(self.batches):
            name, tensors = f"batch{number}", enumerate(values.tensors_in(batch.call.arguments))
            recording.add(name, "Data", {slot: store.save(name, slot, x) for slot, x in tensors})


def _keep(gradients: dict[int, Any], slot: int, gradient: Any) -> None:
    if gradient is not None:
        gradients[slot] = gradient.detach().clone()
