"""Recording each module's inputs, outputs and gradients while the user's own code runs.

This module imports torch, so import it only when recording.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opdiff.core.calls import BETWEEN_CALLS
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.formats import notes
from opdiff.formats.calls import DRAWS, KEYWORDS, ROOT
from opdiff.formats.recording import Recording
from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_calls import Backward, Gradient, ModuleCall, Use, is_copy
from opdiff.frameworks.torch_gradients import Gradients, Tap, next_node_number
from opdiff.frameworks.torch_intercept import eagerly, with_compiler
from opdiff.frameworks.torch_origins import Origin, OriginWatcher
from opdiff.frameworks.torch_store import Store
from opdiff.frameworks.torch_weights import Weights, plain


class _Open(NamedTuple):
    """A call that has not returned yet."""

    call: ModuleCall
    taps: dict[int, Tap]
    origins: dict[int, Origin]  # of each input, by its identity
    first_node: int
    draws: int
    is_repeat: bool  # activation checkpointing is computing it again


def check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise OpdiffError(Message("frameworks.not_a_module", type=type(model)))
    if any(isinstance(module, torch.nn.DataParallel) for module in model.modules()):
        raise OpdiffError(Message("frameworks.data_parallel"))


def weights_of(model: Any) -> dict[str, Any]:
    named = (*model.named_parameters(ROOT), *model.named_buffers(ROOT))
    return {name: x for name, x in named if not torch.nn.parameter.is_lazy(x)}


@contextmanager
def hooked(
    model: Any,
    around_calls: tuple[Callable[..., Any], Callable[..., Any]],
    around_steps: tuple[Callable[..., Any], Callable[..., Any]],
) -> Iterator[None]:
    """Hooks before and after each module call, and each step of any optimiser."""
    enter, leave = around_calls
    with ExitStack() as undo:
        undo.enter_context(with_compiler(eagerly))  # it would trace the hooks
        for name, module in model.named_modules(prefix=ROOT):
            before = module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            undo.callback(before.remove)
            undo.callback(module.register_forward_hook(leave, always_call=True).remove)
        undo.callback(register_optimizer_step_pre_hook(around_steps[0]).remove)
        undo.callback(register_optimizer_step_post_hook(around_steps[1]).remove)
        yield


@contextmanager
def watching(model: Any, recording: Recording) -> Iterator[None]:
    recorder = _Recorder(recording)
    weights = recorder.weights
    with ExitStack() as undo:
        undo.callback(recorder.gradients.close)
        for name, weight in weights_of(model).items():
            weights.add(name, weight)
        around_steps = weights.before_step, weights.after_step
        with hooked(model, (recorder.enter, recorder.leave), around_steps), recorder.origins:
            yield
    recorder.finish()


class _Recorder:
    def __init__(self, recording: Recording) -> None:
        self.origins, self.gradients = OriginWatcher(), Gradients()
        self._recording, self._ticks = recording, itertools.count()
        self._store = Store(recording)
        self._save = self._store.save
        self.weights = Weights(recording, self._save, self._ticks, self.origins, self.gradients)
        self._entries = self.weights.entries
        self._uses: dict[Port, list[Use]] = {}
        self._open: list[_Open | None] = []
        self._outermost: list[ModuleCall] = []
        self._results: list[Port] = []
        self._numbers: Counter[str] = Counter()
        self._without_graph: dict[str, list[ModuleCall]] = {}  # by module
        self._random: list[str] = []

    def enter(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        tensors = list(values.tensors_in(values.in_order(args, kwargs)))
        is_repeat = values.is_in_backward()
        with values.unwatched():
            call = self._repeated(name, tensors) if is_repeat else self._new(name, module, tensors)
        if call and kwargs:
            call.keywords = values.keywords_of(args, kwargs)
        with torch._C.DisableTorchFunction():
            taps = {slot: tap for slot, tensor in enumerate(tensors) if (tap := Tap.of(tensor))}
        origins = {id(tensor): self.origins.of(tensor) for tensor in tensors}
        first_node, draws = next_node_number(), self.origins.draws
        self._open.append(
            _Open(call, taps, origins, first_node, draws, is_repeat) if call else None
        )

    def leave(self, module: Any, args: Any, result: Any) -> None:
        if not (opened := self._open.pop()):
            return
        call, tensors, taps = opened.call, list(values.tensors_in(result)), []
        with torch._C.DisableTorchFunction():
            made = self._made(opened, tensors)
            if not opened.is_repeat:
                self._add_call(call, module, tensors, made)
            for slot in made:
                if tap := Tap.of(tensors[slot]):
                    taps.append(tap)
                    name = f"{call.backward}.input{slot}"
                    report = partial(self._arrive, call.received, name, slot)
                    self.gradients.watch_total(tap, report)
        report = partial(self._arrive, call.sent, call.backward)
        self.gradients.watch_shares(opened.taps, taps, opened.first_node, report)
        if not opened.is_repeat and (self.origins.draws > opened.draws or _drops_within(module)):
            self._random.append(call.module)
            self._recording.ops[call.forward]["attrs"][DRAWS] = True
            self.origins.draws = opened.draws  # so that the modules around it are not named too

    def finish(self) -> None:
        if not self._outermost:
            raise OpdiffError(Message("frameworks.did_not_run"))
        self.weights.finish()
        backward = Backward(self._uses)
        ops = list(backward.of_calls(self._outermost))
        of_weights = sorted(self.weights.operators(backward), key=lambda op: op.tick)
        self._results += [Port(op.name, 0) for op in of_weights]
        self._results += [
            Port(c.backward, k) for c in self._outermost if c.received for k in c.sent
        ]
        for op in sorted([*ops, *of_weights], key=lambda op: op.tick):
            self._recording.add(*op[1:])
        self._recording.add_results(self._results)
        self._recording.notes += notes.about_random(list(dict.fromkeys(self._random)))

    def _new(self, name: str, module: Any, tensors: list[Any]) -> ModuleCall:
        parent = self._open[-1].call if self._open and self._open[-1] else None
        lines = values.source_line(), values.definition_line(type(module).forward)
        call = ModuleCall(name, type(module).__name__, self._numbers[name], parent, *lines)
        self._numbers[name] += 1
        self.weights.add_gathered(name, module)
        for slot, tensor in enumerate(tensors):
            call.inputs[slot] = self._save(f"{call.forward}.input{slot}", 0, tensor)
            call.producers.append(self._producer(call, slot, tensor))
        if not torch.is_grad_enabled():
            self._without_graph.setdefault(name, []).append(call)
        return call

    def _repeated(self, name: str, tensors: list[Any]) -> ModuleCall | None:
        """Reentrant checkpointing builds a call's graph only now. The other kind has one."""
        if not (waiting := self._without_graph.get(name)):
            return None
        entries = [self._store.find(tensor) for tensor in tensors[:1]]
        same = (call for call in reversed(waiting) if [*call.inputs.values()][:1] == entries)
        if call := next(same, None):
            waiting.remove(call)
        return call

    def _made(self, opened: _Open, tensors: list[Any]) -> list[int]:
        """The outputs that are not an input handed back untouched, as by Identity."""
        if opened.is_repeat:
            return [x for x in range(len(tensors)) if x not in opened.call.handed_back]
        given, of = opened.origins, self.origins.of
        return [slot for slot, x in enumerate(tensors) if given.get(id(x)) is not of(x)]

    def _add_call(self, call: ModuleCall, module: Any, tensors: list[Any], made: list[int]) -> None:
        outputs, producers = {}, dict.fromkeys(call.producers)
        origins = [self.origins.of(tensor) for tensor in tensors]
        for slot, (tensor, origin) in enumerate(zip(tensors, origins, strict=True)):
            port = Port(call.forward, slot)
            outputs[slot] = self._entries[port] = self._save(*port, tensor)
            producers |= dict.fromkeys(origin.sources)
            if slot in made:
                self._use(origin, Use(call, False, slot, origin.is_copy))
                self.origins.mark(tensor, port)
            else:
                call.handed_back.add(slot)
        call.producers += list(producers)[len(set(call.producers)) :]
        named = {KEYWORDS: call.keywords} if call.keywords else {}
        facts = call.facts(is_own=True) | {"attrs": plain(vars(module)) | named}
        self._recording.add(call.forward, call.type, outputs, call.producers, call.inputs, facts)
        (call.parent.children if call.parent else self._outermost).append(call)
        if call.parent is None:
            self._results += [Port(call.forward, slot) for slot in outputs]

    def _producer(self, call: ModuleCall, slot: int, tensor: Any) -> Port:
        """An input that no module returned gets an operator for the code that computed it."""
        origin, entry = self.origins.of(tensor), call.inputs[slot]
        copied = origin.is_copy and is_copy(self._entries[origin.sources[0]], entry)
        self._use(origin, Use(call, True, slot, copied))
        if copied:
            return origin.sources[0]
        kind = BETWEEN_CALLS if origin.sources or call.parent else "Data"
        port = Port(f"{call.forward}.input{slot}", 0)
        self._entries[port] = entry
        self._recording.add(port.op, kind, {0: entry}, origin.sources, facts=call.facts())
        if not origin.sources:
            self.origins.mark(tensor, port)
        return port

    def _use(self, origin: Origin, use: Use) -> None:
        for source in origin.sources:
            self._uses.setdefault(source, []).append(use)

    def _arrive(self, gradients: dict[int, Gradient], name: str, slot: int, tensor: Any) -> None:
        gradients[slot] = Gradient(next(self._ticks), self._save(name, slot, tensor))


def _drops_within(module: Any) -> bool:
    """Attention and recurrent layers drop values inside a single function."""
    rate = getattr(module, "dropout", 0)
    built_in = isinstance(module, torch.nn.MultiheadAttention | torch.nn.RNNBase)
    return built_in and module.training and rate > 0
