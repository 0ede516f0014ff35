"""Following a training loop that is not ours: where its steps begin and end, and what they make."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Protocol

import torch
import torch._dynamo  # so that `intercepted` can tell it to pass over the stand-ins
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opdiff.core.calls import unwrapped
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.messages import Message, sentences
from opdiff.formats.calls import ROOT
from opdiff.formats.run_log import TRAINED, LoggedStep, LogHeader, Quantity
from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_intercept import intercepted
from opdiff.frameworks.torch_outbox import Outbox
from opdiff.frameworks.torch_settings import settings_of
from opdiff.frameworks.torch_statistics import StepStatistics
from opdiff.frameworks.torch_watcher import CallWatcher
from opdiff.frameworks.torch_weights import plain


class Listener(Protocol):
    def began(self, number: int) -> bool:
        """Whether it has set hooks, so that the call that begins the step must be made anew."""

    def around(self, module: Any, args: Any, kwargs: Any, call: Any) -> Any:
        """Makes an outermost call of the step."""

    def saw_nan(self, number: int) -> None:
        """While the weights are still those from before the step."""

    def ended(self) -> None: ...

    def log(self, header: LogHeader, step: LoggedStep) -> None: ...


class Loop:
    """A step ends with an optimiser's step. The next begins as the model runs with gradients."""

    def __init__(
        self,
        model: Any,
        patterns: Sequence[str],
        steps: Container[int] | None,
        first: int,
        listener: Listener,
    ) -> None:
        self._model, self._steps, self._listener = model, steps, listener
        self._names = {id(x): unwrapped(name) for name, x in model.named_modules(prefix=ROOT)}
        self._chosen = _chosen(set(self._names.values()), patterns)
        self.number = first - 1
        self._header: LogHeader | None = None
        self._statistics: StepStatistics | None = None  # these two only in a watched step
        self._watcher: CallWatcher | None = None
        self._unlogged: list[StepStatistics] = []
        self._depth = 0
        self._is_open = self._is_over = self._is_fetched = self._is_training = False
        self._is_paused = False
        self._undo = ExitStack()
        self._parents: set[str] = set()
        self._products: dict[Quantity, float] = {}  # all so far, so that the log's order settles

    @contextmanager
    def followed(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(intercepted(torch.nn.Module, "__call__", self._around_call))
            undo.enter_context(intercepted(torch.autograd, "backward", self._around_backward))
            for kind in (torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()):
                for name, around in (
                    ("scale", self._around_scale),
                    ("update", self._around_rescale),
                ):
                    if name in vars(kind):
                        undo.enter_context(intercepted(kind, name, around))
            undo.enter_context(register_optimizer_step_pre_hook(self._before_update))
            undo.enter_context(register_optimizer_step_post_hook(self._after_update))
            undo.callback(self._finish)
            yield

    def _around_call(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = self._names.get(id(module))
        # A tensor that vmap or the like has wrapped cannot be kept until the step ends.
        if name is None or self._is_paused or torch._C._are_functorch_transforms_active():
            return original(module, *args, **kwargs)
        call = partial(original, module, *args, **kwargs)
        is_repeat = values.is_in_backward()  # as by activation checkpointing
        if not (self._depth or is_repeat):
            self._is_training = torch.is_grad_enabled()
            if self._turn(self._is_training):
                return module(*args, **kwargs)
            if self._is_training:
                if self._watcher:
                    self._watcher.add("input", name, values.in_order(args, kwargs))
                call = partial(self._listener.around, module, args, kwargs, call)
        if self._watcher and name in self._chosen and (self._is_training or is_repeat):
            call = partial(self._watcher.around, name, module, args, kwargs, call)
        self._depth += 1
        try:
            return call()
        finally:
            self._depth -= 1

    def _around_backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_paused or values.is_in_backward()):
            self._turn(is_training=True)  # a compiled model's calls are not seen
            for loss in values.tensors_in(tensors):
                if self._statistics and loss.numel() == 1:
                    self._statistics.add_loss(loss)
        return original(tensors, *args, **kwargs)

    def _around_scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        self._turn(is_training=True)
        if self._statistics and scaler.is_enabled():
            self._statistics.add_scale(scaler._scale)
        return result

    def _around_rescale(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_over = True  # even if the scaler skipped the optimiser
        return original(*args, **kwargs)

    def _before_update(self, optimiser: Any, *_: object) -> None:
        if self._statistics and not self._is_paused:
            self._statistics.before_update(optimiser)
            # The listener may set global hooks, which cannot be done from within one.
            self._undo.enter_context(optimiser.register_step_pre_hook(lambda *_: self._fetch()))

    def _after_update(self, optimiser: Any, *_: object) -> None:
        if not self._is_paused:
            self._is_over = True
            if self._statistics:
                self._statistics.after_update(optimiser)

    def _turn(self, is_training: bool) -> bool:
        if self._is_open and self._is_over:
            self._end()
        if self._is_open or not is_training:
            return False
        self.number += 1
        self._is_open, self._is_over, self._is_fetched = True, False, False
        if self._steps is None or self.number in self._steps:
            self._header = self._header or _header(self._model)
            self._statistics = StepStatistics(self.number, self._weights())
            self._watcher = CallWatcher(self._statistics, self._parents)
            self._undo.callback(self._watcher.close)
        return self._listener.began(self.number)

    def _weights(self) -> dict[str, Any]:
        named = ((unwrapped(name), x) for name, x in self._model.named_parameters(ROOT))
        return {
            name: x
            for name, x in named
            if x.requires_grad and name.rpartition(".")[0] in self._chosen
            if not torch.nn.parameter.is_lazy(x)
        }

    def _fetch(self) -> None:
        """Before the update, so that a NaN is seen in time. The update waits for the next step."""
        if self._statistics and not self._is_fetched:
            self._is_fetched = True
            self._flush(self._statistics)
            if self._statistics.has_nan():
                with self._paused():
                    self._listener.saw_nan(self.number)

    def _flush(self, *unfinished: StepStatistics) -> None:
        Outbox.fetch(x.outbox for x in (*self._unlogged, *unfinished))
        while self._header and self._unlogged:
            step = self._unlogged.pop(0)
            # Autocast may be turned on within the model, so only the tensors show it.
            seen = {"tensors": " ".join(sorted(str(x).removeprefix("torch.") for x in step.dtypes))}
            settings = {**self._header.settings, **seen}
            self._listener.log(
                self._header._replace(settings=settings), step.logged(self._products)
            )

    def _end(self) -> None:
        self._fetch()
        self._undo.close()
        self._unlogged += filter(None, [self._statistics])
        self._statistics, self._watcher, self._is_open = None, None, False
        with self._paused():
            self._listener.ended()

    def _finish(self) -> None:
        if self._is_open:
            is_whole = self._is_over
            self._end()
            if not is_whole and self._unlogged and self._unlogged[-1].number == self.number:
                self._unlogged.pop()  # its figures would pass for a fault
        self._flush()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False


def _chosen(names: set[str], patterns: Sequence[str]) -> set[str]:
    """The modules that match, and all within them. A pattern may leave out the root's name."""
    found = set() if patterns else names
    for pattern in patterns:
        forms = [f"{root}{pattern}{rest}" for root in ("", f"{ROOT}.") for rest in ("", ".*")]
        if not (matching := {x for x in names if any(fnmatchcase(x, form) for form in forms)}):
            unknown = Message("drift.no_module", pattern=pattern)
            raise OpdiffError(sentences(unknown, nearest(pattern, names)))
        found |= matching
    return found


def _header(model: Any) -> LogHeader:
    modules = {
        unwrapped(name): _settings_of_module(x) for name, x in model.named_modules(prefix=ROOT)
    }
    return LogHeader(settings_of(model), modules)


def _settings_of_module(module: Any) -> dict[str, Any]:
    found = plain({key: x for key, x in vars(module).items() if not torch.is_tensor(x)})
    is_trained = all(x.requires_grad for x in module.parameters(recurse=False))
    return found | {"type": type(module).__name__, TRAINED: is_trained}
