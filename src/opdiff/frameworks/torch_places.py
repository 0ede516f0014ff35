"""Which module, and which line of the user's code, the running operator belongs to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from opdiff.formats.calls import ROOT
from opdiff.frameworks.torch_gradients import next_node_number
from opdiff.frameworks.torch_values import source_line


class CodePlace(NamedTuple):
    module: str | None
    source: str | None
    is_backward: bool = False


class Places:
    def __init__(self) -> None:
        self._names = WeakIdKeyDictionary()
        self._open: list[str] = []
        self._of_node: dict[int, CodePlace] = {}
        self._roots = 0

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def current(self) -> CodePlace:
        """A backward operator belongs where its forward operator ran."""
        node = torch._C._current_autograd_node()
        if node is not None and not self._open:
            forward = self._of_node.get(node._sequence_nr(), CodePlace(None, None))
            return forward._replace(is_backward=True)
        place = CodePlace(self._open[-1] if self._open else None, source_line())
        self._of_node.setdefault(next_node_number() - 1, place)  # autograd has just made it
        return place

    def _enter(self, module: Any, args: Any) -> None:
        if module not in self._names:
            # The first module to be called is taken for the model. A loss may be another.
            root = type(module).__name__ if self._roots else ROOT
            self._roots += 1
            for name, each in module.named_modules(prefix=root):
                self._names.setdefault(each, name)
        self._open.append(self._names[module])

    def _leave(self, module: Any, args: Any, result: Any) -> None:
        del self._open[-1:]
