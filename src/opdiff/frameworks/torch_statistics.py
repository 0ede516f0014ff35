"""One step's statistics. They are computed on the device, and wait there to be fetched at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from opdiff.core.dtypes import BY_NAME, Array, DType
from opdiff.formats.calls import ROOT
from opdiff.formats.run_log import KINDS, SAMPLED, SAMPLES, LoggedStep, Quantity
from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_outbox import Outbox, Ticket
from opdiff.frameworks.torch_products import ProductCall, own_error
from opdiff.frameworks.torch_weights import plain
from opdiff.metrics.updates import due_update, lost_share, weigh_update

_OF_WEIGHT = 256  # elements that stand for a weight, its update and its state. A copy costs memory
_WHOLE, _GOLDEN = 1 << 24, 10368889  # its multiples spread evenly, in step with no axis
_MEASURABLE: dict[Any, DType] = {
    getattr(torch, name): dtype
    for name, dtype in BY_NAME.items()
    if hasattr(torch, name) and dtype.kind != "complex" and not name.startswith("q")
    if dtype.bits >= (16 if dtype.kind == "float" else 8)
}
_RANK_OF_KIND = {kind: rank for rank, kind in enumerate(KINDS)}
_quantity = lru_cache(maxsize=1 << 16)(Quantity)  # each step has the same thousands


class _GroupSettings(NamedTuple):
    """An optimiser's. A rate may be a tensor, which is changed in place and lies on the device."""

    given: dict[str, Any]
    waiting: dict[str, Ticket]


class _WatchedUpdate(NamedTuple):
    size: int
    after: Ticket
    state: Mapping[str, Ticket]
    group: int
    own: _GroupSettings  # the count of its steps
    stored: DType
    computed: DType


class StepStatistics:
    def __init__(self, number: int, weights: Mapping[str, Any]) -> None:
        self.number, self._weights = number, weights
        self.dtypes: set[Any] = set()
        self.outbox = Outbox()
        self._norms: dict[Quantity, tuple[Ticket, ...]] = {}  # one for each call
        self._sizes: dict[Quantity, int] = {}  # of all its calls
        self._samples: dict[Quantity, Ticket] = {}  # of its first call
        self._products: dict[Quantity, tuple[Any, tuple[Ticket, ...]]] = {}  # each with its dtype
        self._losses: list[Ticket] = []
        self._scale: Ticket | None = None
        self._unscaling: Ticket | None = None
        self._gradients: dict[str, Ticket] = {}
        self._updates: dict[str, _WatchedUpdate] = {}
        self._groups: list[_GroupSettings] = []
        with values.unwatched():
            parts = ((name, _measurable(x)) for name, x in weights.items())
            self._before = {name: self._sample(x, _OF_WEIGHT) for name, x in parts if x is not None}

    def add(self, kind: str, name: str, slot: int, tensor: Any) -> None:
        quantity = _quantity(kind, name, str(slot))
        with values.unwatched():
            if (tensor := _measurable(tensor)) is None:
                return
            if tensor.is_floating_point():
                self._measure(quantity, tensor)
            elif kind == "input":
                self._measure(quantity, tensor.float())

    def add_product(self, name: str, call: ProductCall, kind: str, tensor: Any) -> None:
        with values.unwatched():
            if found := call.check(kind, tensor):
                parts = tuple(self.outbox.put(x) for x in found if x is not None)
                self._products[_quantity("product", name, kind)] = call.dtype, parts

    def add_loss(self, loss: Any) -> None:
        with values.unwatched():
            self._losses.append(self._number(loss))

    def add_scale(self, scale: Any) -> None:
        with values.unwatched():
            self._scale = self._number(scale)

    def before_update(self, optimiser: Any) -> None:
        with values.unwatched():
            if (scale := getattr(optimiser, "grad_scale", None)) is not None:
                self._unscaling = self._number(scale)  # a fused optimiser divides by it itself
            for name, weight, _ in self._stepped(optimiser):
                if (gradient := _measurable(weight.grad)) is not None:
                    self._measure(_quantity("gradient", name), gradient)
                    self._gradients[name] = self._sample(gradient, _OF_WEIGHT)

    def after_update(self, optimiser: Any) -> None:
        kind, first = {"optimizer": type(optimiser).__name__}, len(self._groups)
        with values.unwatched():
            self._groups += [self._later(group | kind) for group in optimiser.param_groups]
            for name, weight, group in self._stepped(optimiser):
                if name in self._gradients and name not in self._updates:
                    held = optimiser.state.get(weight, {})
                    self._updates[name] = self._update_of(weight, held, first + group)

    def has_nan(self) -> bool:
        """Of what was fetched. A loss scaler expects its gradients to overflow now and then."""
        kinds = KINDS if self._scale is None else ("input", "forward")
        norms = (x for key, each in self._norms.items() if key.kind in kinds for x in each)
        return any(math.isnan(self.outbox[x][0]) for x in (*norms, *self._losses))

    def logged(self, products: dict[Quantity, float]) -> LoggedStep:
        """Once all of it was fetched. `products` gains any that the steps before did not check."""
        box = self.outbox
        scale, unscaling = (1.0 if x is None else box[x][0] for x in (self._scale, self._unscaling))
        units = {"backward": scale, "gradient": unscaling}
        found = {_quantity("weight", name): _rms(box[x]) for name, x in self._before.items()}
        samples = {key: box[self._before[key.name]][:SAMPLES] for key in found}
        with np.errstate(all="ignore"):
            for key, norms in self._norms.items():
                norm = math.hypot(*(box[x][0] for x in norms)) / units.get(key.kind, 1.0)
                found[key] = norm / math.sqrt(self._sizes[key])
            samples |= {key: box[x] / units.get(key.kind, 1.0) for key, x in self._samples.items()}
            if self._losses:
                found[_quantity("loss", ROOT)] = sum(box[x][0] for x in self._losses) / scale
            found.update(self._of_updates(unscaling))
            products |= dict.fromkeys(self._products, 0.0)
            found |= products
            for key, (dtype, parts) in self._products.items():
                found[key] = own_error(dtype, *(box[x] for x in parts))
        is_finite = all(math.isfinite(x) for key, x in found.items() if key.kind == "gradient")
        is_skipped = self._scale is not None and not (self._groups and is_finite)
        order = sorted(found, key=lambda quantity: _RANK_OF_KIND[quantity.kind])
        figures = np.array([found[key] for key in order])
        rows = np.array([samples[key] for key in order if key in samples])
        groups = [plain(self._fetched(group)) for group in self._groups]
        return LoggedStep(self.number, order, figures, rows, groups, is_skipped)

    def _measure(self, quantity: Quantity, tensor: Any) -> None:
        self.dtypes.add(tensor.dtype)
        self._norms[quantity] = *self._norms.get(quantity, ()), self.outbox.put(_norm(tensor))
        self._sizes[quantity] = self._sizes.get(quantity, 0) + tensor.numel()
        if quantity.kind in SAMPLED and quantity not in self._samples:
            self._samples[quantity] = self._sample(tensor, SAMPLES)

    def _update_of(self, weight: Any, held: Mapping[str, Any], group: int) -> _WatchedUpdate:
        alike = {k: x for k, x in held.items() if getattr(x, "shape", None) == weight.shape}
        state = {k: part for k, x in alike.items() if (part := _measurable(x)) is not None}
        after = _measurable(weight)
        dtypes = [_MEASURABLE[x.dtype] for x in (after, *state.values())]
        return _WatchedUpdate(
            weight.numel(),
            self._sample(after, _OF_WEIGHT),
            {key: self._sample(x, _OF_WEIGHT) for key, x in state.items()},
            group,
            self._later({"step": held["step"]} if "step" in held else {}),
            dtypes[0],
            max(dtypes, key=lambda dtype: dtype.roundoff),
        )

    def _of_updates(self, unscaling: float) -> Iterator[tuple[Quantity, float]]:
        box, weighed = self.outbox, []
        groups = [plain(self._fetched(group)) for group in self._groups]
        for name, each in self._updates.items():
            before, after = box[self._before[name]], box[each.after]
            state = {key: box[x] for key, x in each.state.items()}
            yield from ((_quantity("state", name, str(key)), _rms(x)) for key, x in state.items())
            yield _quantity("update", name), _rms(after - before)
            settings = groups[each.group] | self._fetched(each.own)
            is_known = "exp_avg_sq" in state or "SGD" in settings["optimizer"]
            gradient = box[self._gradients[name]] / unscaling
            if is_known and (due := due_update(settings, before, gradient, state)) is not None:
                found = weigh_update(before, after, due, each.stored, each.computed)
                weighed.append((found, each.size))
                yield _quantity("floors", name), found.floors
        if weighed:
            yield _quantity("lost", ROOT), lost_share(weighed)

    def _stepped(self, optimiser: Any) -> Iterable[tuple[str, Any, int]]:
        """The watched weights that it holds, each with the number of its group."""
        groups = {id(x): n for n, each in enumerate(optimiser.param_groups) for x in each["params"]}
        weights = ((name, self._weights[name]) for name in self._before)
        return ((name, x, groups[id(x)]) for name, x in weights if id(x) in groups)

    def _later(self, settings: Mapping[str, Any]) -> _GroupSettings:
        waiting = {k: self._number(x) for k, x in settings.items() if isinstance(x, torch.Tensor)}
        given = {k: x for k, x in settings.items() if k != "params" and k not in waiting}
        return _GroupSettings(given, waiting)

    def _fetched(self, settings: _GroupSettings) -> dict[str, Any]:
        return settings.given | {k: float(self.outbox[x][0]) for k, x in settings.waiting.items()}

    def _number(self, tensor: Any) -> Ticket:
        return self._sample(values.local(tensor).detach(), 1)

    def _sample(self, tensor: Any, count: int) -> Ticket:
        return self.outbox.put(tensor.take(_places(tensor.numel(), count, tensor.device)))


@lru_cache(maxsize=4096)
def _places(size: int, count: int, device: Any) -> Any:
    """Made on the device, as a copy to it would wait for it."""
    with torch.inference_mode(False):
        return torch.arange(1, count + 1, device=device) * _GOLDEN % _WHOLE * size // _WHOLE


def _norm(tensor: Any) -> Any:
    if tensor.is_cpu and tensor.itemsize >= 4 and tensor.is_contiguous():
        flat = tensor.view(-1)
        return flat.dot(flat).sqrt_()  # a CPU's norm is slower and less exact
    return torch.linalg.vector_norm(tensor, dtype=None if tensor.itemsize >= 4 else torch.float32)


def _measurable(tensor: Any) -> Any:
    """This rank's part, with no history. None unless it holds plain numbers."""
    if not isinstance(tensor, torch.Tensor):
        return None
    tensor = values.local(tensor).detach()
    is_dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    is_plain = type(tensor) is torch.Tensor and is_dense and tensor.dtype in _MEASURABLE
    return tensor if is_plain and tensor.numel() else None


def _rms(array: Array) -> float:
    return math.sqrt(array @ array / array.size)
