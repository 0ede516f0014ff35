"""Which recorded tensors each PyTorch tensor was computed from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from opdiff.core.graph import Port
from opdiff.frameworks.torch_values import tensors_in, version

# These are no-ops in one run and copies in another. Seeing through them keeps two runs alike.
_COPIES = frozenset(
    {"to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone"}
    | {"cpu", "cuda", "npu"}
)
_DRAWS = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal"}
    | {"bernoulli", "multinomial", "uniform", "poisson", "gumbel_softmax"}
)


class Origin(NamedTuple):
    sources: tuple[Port, ...] = ()
    is_copy: bool = False  # of its one source, perhaps in another dtype or on another device


class OriginWatcher(TorchFunctionMode):  # type: ignore[misc]
    """Follows tensors through the functions that run between modules, and changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary()
        self.draws = 0  # calls of random functions so far

    def of(self, tensor: Any) -> Origin:
        if found := self._origins.get(tensor):
            return found
        local = getattr(tensor, "_local_tensor", None)  # a DTensor is made where no mode sees it
        return Origin() if local is None else self.of(local)

    def mark(self, tensor: Any, port: Port) -> None:
        self._origins[tensor] = Origin((port,), is_copy=True)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        operands = list(tensors_in((args, kwargs)))
        versions = {id(tensor): version(tensor) for tensor in operands}
        result = function(*args, **kwargs)
        self.draws += _is_random(name, kwargs)
        derived = self._joined(operands)
        for tensor in tensors_in(args[0] if name == "__setitem__" else result):
            before = versions.get(id(tensor))
            if name in _COPIES and operands:
                self._origins[tensor] = self.of(operands[0])
            elif before is None or before != version(tensor):
                self._origins[tensor] = derived
                if id(tensor) in versions and tensor._base is not None:  # written through a view
                    self._origins[tensor._base] = self._joined([tensor._base, tensor])
        return result

    def _joined(self, operands: list[Any]) -> Origin:
        sources = (port for operand in operands for port in self.of(operand).sources)
        return Origin(tuple(dict.fromkeys(sources)))


def _is_random(name: str, kwargs: Mapping[str, Any]) -> bool:
    if name.rstrip("_") in _DRAWS:
        return True
    rate = kwargs.get("p", 0.5) if "dropout" in name else kwargs.get("dropout_p")
    return bool(rate and kwargs.get("training", True))
