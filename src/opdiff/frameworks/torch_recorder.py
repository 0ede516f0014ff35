"""Recording each module's inputs, outputs and gradients while the user's own code runs.

This module imports torch, so import it only when recording.
"""

from __future__ import annotations

import hashlib
import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from opdiff.core.dtypes import BY_NAME
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.formats import notes
from opdiff.formats.recording import Entry, Recording, unusable
from opdiff.frameworks.torch_calls import BETWEEN_MODULES, Backward, Call, Gradient, Use, is_copy
from opdiff.frameworks.torch_gradients import Gradients, Tap, next_node_number
from opdiff.frameworks.torch_origins import Origin, Origins, tensors_in

ROOT = "model"


class _Open(NamedTuple):
    """A call that has not returned yet."""

    call: Call
    taps: dict[int, Tap]
    origins: dict[int, Origin]  # of each input, by its identity
    first_node: int
    draws: int


@contextmanager
def watching(model: Any, recording: Recording) -> Iterator[None]:
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise OpdiffError(Message("frameworks.not_a_module", type=type(model)))
    if any(isinstance(module, torch.nn.DataParallel) for module in model.modules()):
        raise OpdiffError(Message("frameworks.data_parallel"))
    recorder = _Recorder(recording)
    with ExitStack() as undo:
        undo.callback(recorder.gradients.close)
        recorder.add_weights(model)
        for name, module in model.named_modules(prefix=ROOT):
            enter = module.register_forward_pre_hook(
                partial(recorder.enter, name), with_kwargs=True
            )
            undo.callback(enter.remove)
            undo.callback(module.register_forward_hook(recorder.leave, always_call=True).remove)
        with recorder.origins:
            yield
    recorder.finish()


class _Recorder:
    def __init__(self, recording: Recording) -> None:
        self.origins, self.gradients = Origins(), Gradients()
        self._recording = recording
        self._files: dict[bytes, Entry] = {}
        self._entries: dict[Port, Entry] = {}
        self._uses: dict[Port, list[Use]] = {}
        self._open: list[_Open] = []
        self._outermost: list[Call] = []
        self._results: list[Port] = []
        self._numbers: Counter[str] = Counter()
        self._weight_gradients: dict[str, Gradient] = {}
        self._random: list[str] = []
        self._ticks = itertools.count()
        self._saving = threading.Lock()  # autograd has a thread for each device

    def add_weights(self, model: Any) -> None:
        for name, weight in (*model.named_parameters(ROOT), *model.named_buffers(ROOT)):
            if torch.nn.parameter.is_lazy(weight):
                continue
            self.origins.mark(
                weight, self._add_tensor(name, "Variable", self._save(name, 0, weight))
            )
            if weight.requires_grad:
                report = partial(self._arrive, self._weight_gradients, f"{name}.grad", name)
                self.gradients.watch_weight(weight, report)

    def enter(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        parent = self._open[-1].call if self._open else None
        call = Call(name, type(module).__name__, self._numbers[name], parent)
        self._numbers[name] += 1
        tensors = list(tensors_in((args, [kwargs[key] for key in sorted(kwargs)])))
        with _unwatched():
            for slot, tensor in enumerate(tensors):
                call.inputs[slot] = self._save(f"{call.forward}.input{slot}", 0, tensor)
                call.producers.append(self._producer(call, slot, tensor))
            taps = {slot: tap for slot, tensor in enumerate(tensors) if (tap := Tap.of(tensor))}
        origins = {id(tensor): self.origins.of(tensor) for tensor in tensors}
        self._open.append(_Open(call, taps, origins, next_node_number(), self.origins.draws))

    def leave(self, module: Any, args: Any, result: Any) -> None:
        call, input_taps, input_origins, first_node, draws = self._open.pop()
        outputs, taps = {}, []
        producers = dict.fromkeys(call.producers)
        tensors = list(tensors_in(result))
        origins = [self.origins.of(tensor) for tensor in tensors]
        with _unwatched():
            for slot, (tensor, origin) in enumerate(zip(tensors, origins, strict=True)):
                port = Port(call.forward, slot)
                outputs[slot] = self._entries[port] = self._save(*port, tensor)
                producers |= dict.fromkeys(origin.sources)
                if input_origins.get(id(tensor)) is origin:
                    continue  # handed back untouched, as by Identity
                self._use(origin, Use(call, False, slot, origin.is_copy))
                self.origins.mark(tensor, port)
                if tap := Tap.of(tensor):
                    taps.append(tap)
                    name = f"{call.backward}.input{slot}"
                    self.gradients.watch_total(
                        tap, partial(self._arrive, call.received, name, slot)
                    )
        call.producers += list(producers)[len(set(call.producers)) :]
        self._recording.add(call.forward, call.type, outputs, call.producers, call.inputs)
        report = partial(self._arrive, call.sent, call.backward)
        self.gradients.watch_shares(input_taps, taps, first_node, report)
        (call.parent.children if call.parent else self._outermost).append(call)
        if call.parent is None:
            self._results += [Port(call.forward, slot) for slot in outputs]
        if self.origins.draws > draws or _drops_within(module):
            self._random.append(call.module)
            self.origins.draws = draws  # so that the modules around it are not named too

    def finish(self) -> None:
        if not self._outermost:
            raise OpdiffError(Message("frameworks.did_not_run"))
        backward = Backward(self._uses)
        ops = list(backward.of_calls(self._outermost))
        for name, gradient in self._weight_gradients.items():
            ops.append(backward.summed(Port(name, 0), f"{name}.grad", "Gradient", gradient))
            self._results.append(Port(f"{name}.grad", 0))
        self._results += [
            Port(c.backward, k) for c in self._outermost if c.received for k in c.sent
        ]
        for op in sorted(ops, key=lambda op: op.tick):
            self._recording.add(*op[1:])
        self._recording.add_results(self._results)
        self._recording.notes += notes.about_random(list(dict.fromkeys(self._random)))

    def _producer(self, call: Call, slot: int, tensor: Any) -> Port:
        """An input that no module returned gets an operator for the code that computed it."""
        origin, entry = self.origins.of(tensor), call.inputs[slot]
        copied = origin.is_copy and is_copy(self._entries[origin.sources[0]], entry)
        self._use(origin, Use(call, True, slot, copied))
        if copied:
            return origin.sources[0]
        kind = BETWEEN_MODULES if origin.sources or call.parent else "Data"
        port = self._add_tensor(f"{call.forward}.input{slot}", kind, entry, origin.sources)
        if not origin.sources:
            self.origins.mark(tensor, port)
        return port

    def _use(self, origin: Origin, use: Use) -> None:
        for source in origin.sources:
            self._uses.setdefault(source, []).append(use)

    def _add_tensor(self, name: str, kind: str, entry: Entry, after: Sequence[Port] = ()) -> Port:
        self._entries[Port(name, 0)] = entry
        self._recording.add(name, kind, {0: entry}, after)
        return Port(name, 0)

    def _arrive(self, gradients: dict[Any, Gradient], name: str, key: Any, tensor: Any) -> None:
        slot = key if isinstance(key, int) else 0
        gradients[key] = Gradient(next(self._ticks), self._save(name, slot, tensor))

    def _save(self, name: str, slot: int, tensor: Any) -> Entry:
        """Copied at once, before anything changes it in place. Equal tensors share a file."""
        dtype = BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
        plain = type(tensor.detach()) is torch.Tensor and not (tensor.is_meta or tensor.is_nested)
        if dtype is None or not plain or tensor.is_quantized:
            return unusable(Message("frameworks.not_plain_tensor", name=name))
        values = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
        raw = values.reshape(-1).contiguous().clone().view(torch.uint8).numpy()
        digest = hashlib.sha256(f"{dtype} {tuple(values.shape)}".encode())
        digest.update(raw)
        with self._saving:
            if (key := digest.digest()) not in self._files:
                self._files[key] = self._recording.save_bytes(name, slot, dtype, values.shape, raw)
        return self._files[key]


def _unwatched() -> Any:
    return torch._C.DisableTorchFunction()


def _drops_within(module: Any) -> bool:
    """Attention and recurrent layers drop values inside a single function."""
    rate = getattr(module, "dropout", 0)
    built_in = isinstance(module, torch.nn.MultiheadAttention | torch.nn.RNNBase)
    return built_in and module.training and rate > 0
