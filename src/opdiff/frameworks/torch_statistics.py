"""One step's statistics. They are computed on the device, and wait there to be fetched at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from opdiff.core.dtypes import Array, DType
from opdiff.formats.calls import ROOT
from opdiff.formats.run_log import KINDS, SAMPLED, SAMPLES, LoggedStep, Quantity
from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_products import ProductCall
from opdiff.frameworks.torch_weights import plain
from opdiff.metrics.updates import due_update, lost_share, weigh_update

_OF_WEIGHT = 256  # elements that stand for a weight, its update and its state. A copy costs memory
_WHOLE, _GOLDEN = 1 << 24, 10368889  # its multiples spread evenly, in step with no axis
_LEAST_SQUARED = 2.0**-63  # float32 loses the square of a smaller value
_NO_BIAS = np.zeros(1)


class _Pending:
    """A few numbers on the device, and later on the host."""

    __slots__ = ("array", "tensor")
    array: Array

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class _Measured(NamedTuple):
    norm: _Pending
    size: int
    sample: _Pending | None  # of its first call


class _WatchedUpdate(NamedTuple):
    name: str
    size: int
    gradient: _Pending
    after: _Pending
    state: Mapping[str, _Pending]
    settings: Mapping[str, Any]
    stored: DType
    computed: DType


class StepStatistics:
    def __init__(self, number: int, weights: Mapping[str, Any]) -> None:
        self.number, self._weights = number, weights
        self.dtypes: set[Any] = set()
        self._waiting: list[_Pending] = []
        self._measured: dict[Quantity, list[_Measured]] = {}
        self._products: dict[Quantity, tuple[Any, list[_Pending]]] = {}  # each with its dtype
        self._losses: list[_Pending] = []
        self._scale: _Pending | None = None
        self._unscaling: _Pending | None = None
        self._gradients: dict[str, _Pending] = {}
        self._updates: dict[str, _WatchedUpdate] = {}
        self._groups: list[Mapping[str, Any]] = []
        with values.unwatched():
            self._before = {k: self._sample(x, _OF_WEIGHT) for k, x in weights.items() if _fits(x)}

    def add(self, quantity: Quantity, tensor: Any) -> None:
        with values.unwatched():
            if not _fits(tensor) or not (tensor.is_floating_point() or quantity.kind == "input"):
                return
            tensor = values.local(tensor).detach()
            tensor = tensor if tensor.is_floating_point() else tensor.float()
            self.dtypes.add(tensor.dtype)
            norm = self._wait(_norm(tensor).view(1))
            calls = self._measured.setdefault(quantity, [])
            is_sampled = quantity.kind in SAMPLED and not calls
            sample = self._sample(tensor, SAMPLES) if is_sampled else None
            calls.append(_Measured(norm, tensor.numel(), sample))

    def add_product(self, name: str, call: ProductCall, kind: str, tensor: Any) -> None:
        with values.unwatched():
            if found := call.check(kind, tensor):
                parts = [self._wait(x) for x in found if x is not None]
                self._products[Quantity("product", name, kind)] = call.dtype, parts

    def add_loss(self, loss: Any) -> None:
        with values.unwatched():
            self._losses.append(self._sample(loss, 1))

    def add_scale(self, scale: Any) -> None:
        with values.unwatched():
            self._scale = self._sample(scale, 1)

    def before_update(self, optimiser: Any) -> None:
        with values.unwatched():
            if (scale := getattr(optimiser, "grad_scale", None)) is not None:
                self._unscaling = self._sample(scale, 1)  # a fused optimiser divides by it itself
            for name, weight, _ in self._stepped(optimiser):
                self.add(Quantity("gradient", name), weight.grad)
                self._gradients[name] = self._sample(weight.grad, _OF_WEIGHT)

    def after_update(self, optimiser: Any) -> None:
        kind = {"optimizer": type(optimiser).__name__}
        self._groups += [group | kind for group in optimiser.param_groups]
        with values.unwatched():
            for name, weight, group in self._stepped(optimiser):
                held = optimiser.state.get(weight, {})
                state = {k: x for k, x in held.items() if _fits(x) and x.shape == weight.shape}
                dtypes = [
                    *filter(
                        None, (values.dtype_of(values.local(x)) for x in (weight, *state.values()))
                    )
                ]
                if name in self._gradients and name not in self._updates:
                    self._updates[name] = _WatchedUpdate(
                        name,
                        weight.numel(),
                        self._gradients[name],
                        self._sample(weight, _OF_WEIGHT),
                        {key: self._sample(x, _OF_WEIGHT) for key, x in state.items()},
                        self._later(group | kind | {"step": held.get("step", group.get("step"))}),
                        dtypes[0],
                        max(dtypes, key=lambda dtype: dtype.roundoff),
                    )
            self._groups = [self._later(group) for group in self._groups]

    def has_nan(self) -> bool:
        """Of what was fetched. A loss scaler expects its gradients to overflow now and then."""
        kinds = ("input", "forward") if self._scale else KINDS
        norms = (x.norm for key, each in self._measured.items() if key.kind in kinds for x in each)
        return any(math.isnan(x.array[0]) for x in (*norms, *self._losses))

    def logged(self) -> LoggedStep:
        """Once all of it was fetched."""
        scale, unscaling = (float(x.array[0]) if x else 1.0 for x in (self._scale, self._unscaling))
        found: dict[Quantity, tuple[float, Array | None]] = {
            Quantity("weight", name): (_rms(x.array), x.array[:SAMPLES])
            for name, x in self._before.items()
        }
        for quantity, calls in self._measured.items():
            unit = {"backward": scale, "gradient": unscaling}.get(quantity.kind, 1.0)
            norm = math.hypot(*(x.norm.array[0] for x in calls)) / unit
            sample = calls[0].sample.array / unit if calls[0].sample else None
            found[quantity] = norm / math.sqrt(sum(x.size for x in calls)), sample
        if self._losses:
            found[Quantity("loss", ROOT)] = sum(x.array[0] for x in self._losses) / scale, None
        is_finite = all(math.isfinite(x) for key, (x, _) in found.items() if key.kind == "gradient")
        is_skipped = bool(self._scale) and not (self._groups and is_finite)
        with np.errstate(all="ignore"):
            found |= {key: (x, None) for key, x in self._of_updates(unscaling)}
            for quantity, (dtype, parts) in self._products.items():
                found[quantity] = _product_error(dtype, *(x.array for x in parts)), None
        order = sorted(found, key=lambda quantity: KINDS.index(quantity.kind))
        samples = [x for key in order if (x := found[key][1]) is not None]
        figures, groups = [found[key][0] for key in order], [*map(_fetched, self._groups)]
        return LoggedStep(
            self.number, order, np.array(figures), np.array(samples), groups, is_skipped
        )

    def _of_updates(self, unscaling: float) -> Iterable[tuple[Quantity, float]]:
        weighed = []
        for each in self._updates.values():
            before, after = self._before[each.name].array, each.after.array
            state, settings = {k: x.array for k, x in each.state.items()}, _fetched(each.settings)
            yield from ((Quantity("state", each.name, str(k)), _rms(x)) for k, x in state.items())
            yield Quantity("update", each.name), _rms(after - before)
            is_known = "exp_avg_sq" in state or "SGD" in settings["optimizer"]
            gradient = each.gradient.array / unscaling
            if is_known and (due := due_update(settings, before, gradient, state)) is not None:
                found = weigh_update(before, after, due, each.stored, each.computed)
                weighed.append((found, each.size))
                yield Quantity("floors", each.name), found.floors
        if weighed:
            yield Quantity("lost", ROOT), lost_share(weighed)

    def _stepped(self, optimiser: Any) -> Iterable[tuple[str, Any, Any]]:
        groups = {id(x): group for group in optimiser.param_groups for x in group["params"]}
        for name, weight in self._weights.items():
            if id(weight) in groups and name in self._before and _fits(weight.grad):
                yield name, weight, groups[id(weight)]

    def _later(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A rate or a count may be a tensor, which is changed in place and lies on the device."""
        return {
            key: self._sample(x, 1) if isinstance(x, torch.Tensor) else x
            for key, x in settings.items()
            if key != "params"
        }

    def _sample(self, tensor: Any, count: int) -> _Pending:
        tensor = values.local(tensor).detach()
        return self._wait(tensor.take(_places(tensor.numel(), count, tensor.device)))

    def _wait(self, tensor: Any) -> _Pending:
        self._waiting.append(_Pending(tensor))
        return self._waiting[-1]


def fetch(steps: Sequence[StepStatistics]) -> None:
    """The one wait for the device."""
    by_device: dict[Any, list[_Pending]] = {}
    for step in steps:
        for each in step._waiting:
            by_device.setdefault(each.tensor.device, []).append(each)
        step._waiting = []
    with values.unwatched():
        for waiting in by_device.values():
            tensors = [each.tensor for each in waiting]
            whole = values.as_array(torch.cat([x.float() for x in tensors])).astype(np.float64)
            start = 0
            for each, tensor in zip(waiting, tensors, strict=True):
                each.array = whole[start : (start := start + tensor.shape[0])]
                each.tensor = None


@lru_cache(maxsize=4096)
def _places(size: int, count: int, device: Any) -> Any:
    """Made on the device, as a copy to it would wait for it."""
    with torch.inference_mode(False):
        return torch.arange(1, count + 1, device=device) * _GOLDEN % _WHOLE * size // _WHOLE


def _norm(tensor: Any) -> Any:
    if tensor.is_cpu and tensor.itemsize >= 4 and tensor.is_contiguous():
        return tensor.view(-1).dot(tensor.view(-1)).sqrt()  # a CPU's norm is slower and less exact
    return torch.linalg.vector_norm(tensor, dtype=None if tensor.itemsize >= 4 else torch.float32)


def _fits(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or (tensor := values.local(tensor)).is_complex():
        return False
    is_narrow = tensor.is_floating_point() and tensor.itemsize == 1
    is_dense = tensor.layout is torch.strided and not is_narrow
    return bool(is_dense and values.dtype_of(tensor) and tensor.numel())


def _product_error(
    dtype: Any, found: Array, sums: Array, norm: Array, bias: Array = _NO_BIAS
) -> float:
    """Relative to all that was rounded, as the terms may cancel. NaN and inf show elsewhere."""
    least = max(torch.finfo(dtype).tiny, _LEAST_SQUARED)  # a device may flush what is below it
    error = np.maximum(np.abs(found - sums - bias) - least, 0)
    size = norm @ norm + sums @ sums + bias @ bias
    share = math.sqrt(error @ error / max(size, found @ found, least**2))
    return share if math.isfinite(share) else 0.0


def _fetched(settings: Mapping[str, Any]) -> dict[str, Any]:
    return plain(
        {k: float(x.array[0]) if isinstance(x, _Pending) else x for k, x in settings.items()}
    )


def _rms(array: Array) -> float:
    return math.sqrt(array @ array / array.size)
