"""PyTorch's standard layers in NumPy, forward and backward."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.layouts import Shape
from opdiff.core.optypes import Trait, traits
from opdiff.replay.checks import require
from opdiff.replay.functions import gelu, sigmoid

Weights = Mapping[str, Array]  # by role: "weight", "bias", "running_mean", "running_var"
Shapes = Mapping[str, Shape]
INPUT = "input"
_NORM_ROLES = ("weight", "bias", "running_mean", "running_var")


class Layer(Protocol):
    @property
    def type(self) -> str: ...

    @property
    def is_itemwise(self) -> bool:
        """Whether each item of a batch is computed alone."""

    def traits(self, is_backward: bool) -> Trait: ...

    def result_shape(self, x: Shape, weights: Shapes) -> Shape:
        """Raises Declined unless an input and weights of these shapes fit the layer."""

    def forward(self, x: Array, weights: Weights) -> Array: ...

    def backward(self, of: str, gradient: Array, x: Array, weights: Weights) -> Array:
        """The gradient of the INPUT, or of the weight with that role."""


@dataclass(frozen=True)
class Linear:
    is_transposed: bool = False  # as in GPT-2
    is_itemwise = True

    @property
    def type(self) -> str:
        return "Gemm" if self.is_transposed else "Linear"

    def traits(self, is_backward: bool) -> Trait:
        return Trait.MATRIX

    def result_shape(self, x: Shape, weights: Shapes) -> Shape:
        kernel = weights["weight"][:: -1 if self.is_transposed else 1]
        require(len(kernel) == 2 and x[-1:] == kernel[1:])
        require(weights.get("bias", kernel[:1]) == kernel[:1])
        return (*x[:-1], kernel[0])

    def forward(self, x: Array, weights: Weights) -> Array:
        return x @ self._matrix(weights["weight"]).T + weights.get("bias", 0)

    def backward(self, of: str, gradient: Array, x: Array, weights: Weights) -> Array:
        if of == INPUT:
            return gradient @ self._matrix(weights["weight"])
        rows = gradient.reshape(-1, gradient.shape[-1])
        return rows.sum(0) if of == "bias" else self._matrix(rows.T @ x.reshape(len(rows), -1))

    def _matrix(self, weight: Array) -> Array:
        return weight.T if self.is_transposed else weight


@dataclass(frozen=True)
class Embedding:
    padding: int | None = None
    type, is_itemwise = "Embedding", True

    def traits(self, is_backward: bool) -> Trait:
        return Trait.SUMS if is_backward else Trait.PICKS

    def result_shape(self, x: Shape, weights: Shapes) -> Shape:
        require(len(weights["weight"]) == 2)
        return (*x, weights["weight"][1])

    def forward(self, x: Array, weights: Weights) -> Array:
        return weights["weight"][_rows(x, weights["weight"])]

    def backward(self, of: str, gradient: Array, x: Array, weights: Weights) -> Array:
        require(of == "weight")
        total, counts = np.zeros(weights[of].shape, gradient.dtype), x != self.padding
        np.add.at(total, _rows(x[counts], total), gradient[counts])
        return total


@dataclass(frozen=True)
class Window:
    """Where a convolution or a pooling reads, along the axes after the first two."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def result_shape(self, extents: Shape) -> Shape:
        axes = zip(extents, self.size, self.stride, self.padding, self.dilation, strict=True)
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)

    def covering(self, extents: Shape) -> Shape:
        """As `result_shape`, but raises Declined unless the window fits such an input."""
        require(len(extents) == len(self.size) and min(self.result_shape(extents)) > 0)
        return self.result_shape(extents)

    def padded(self, x: Array, value: float = 0) -> Array:
        return np.pad(x, [(0, 0), (0, 0), *((p, p) for p in self.padding)], constant_values=value)

    def unpadded(self, x: Array) -> Array:
        edges = zip(self.padding, x.shape[2:], strict=True)
        return x[(slice(None),) * 2 + tuple(slice(p, n - p) for p, n in edges)]

    def taps(self, extents: Shape) -> Iterator[tuple[Any, Any]]:
        """Each place in the window, and what it reads of the padded input."""
        counts = self.result_shape(extents)
        for place in itertools.product(*map(range, self.size)):
            axes = zip(place, counts, self.stride, self.dilation, strict=True)
            yield (
                (..., *place),
                (..., *(slice(i * d, i * d + n * s - s + 1, s) for i, n, s, d in axes)),
            )


@dataclass(frozen=True)
class Convolution:
    window: Window
    type, is_itemwise = "Convolution", True

    def traits(self, is_backward: bool) -> Trait:
        return Trait.MATRIX

    def result_shape(self, x: Shape, weights: Shapes) -> Shape:
        kernel = weights["weight"]
        require(len(x) == len(kernel) and kernel[2:] == self.window.size and 0 not in kernel)
        require(not x[1] % kernel[1] and not kernel[0] % (x[1] // kernel[1]))
        require(weights.get("bias", kernel[:1]) == kernel[:1])
        return (x[0], kernel[0], *self.window.covering(x[2:]))

    def forward(self, x: Array, weights: Weights) -> Array:
        weight, padded = weights["weight"], self.window.padded(x)
        groups = x.shape[1] // weight.shape[1]
        total = sum(
            _by_group(weight[place][None], groups) @ _by_group(padded[tap], groups)
            for place, tap in self.window.taps(x.shape[2:])
        )
        y = np.reshape(total, (len(x), len(weight), *self.window.result_shape(x.shape[2:])))
        return y + _along_channels(weights.get("bias", 0), y)

    def backward(self, of: str, gradient: Array, x: Array, weights: Weights) -> Array:
        if of == "bias":
            return gradient.sum((0, *range(2, gradient.ndim)))
        weight, padded = weights["weight"], self.window.padded(x)
        groups = x.shape[1] // weight.shape[1]
        grouped, total = (
            _by_group(gradient, groups),
            np.zeros_like(padded if of == INPUT else weight),
        )
        for place, tap in self.window.taps(x.shape[2:]):
            if of == INPUT:
                share = _by_group(weight[place][None], groups).swapaxes(2, 3) @ grouped
                total[tap] += share.reshape(total[tap].shape)
            else:
                share = grouped @ _by_group(padded[tap], groups).swapaxes(2, 3)
                total[place] = share.sum(0).reshape(weight.shape[:2])
        return self.window.unpadded(total) if of == INPUT else total


@dataclass(frozen=True)
class Pooling:
    window: Window
    is_mean: bool
    type, is_itemwise = "Pooling", True

    def traits(self, is_backward: bool) -> Trait:
        return Trait.ROUTES if is_backward and not self.is_mean else Trait.GENTLE

    def result_shape(self, x: Shape, weights: Shapes) -> Shape:
        return (*x[:2], *self.window.covering(x[2:]))

    def forward(self, x: Array, weights: Weights) -> Array:
        return self._windows(x).mean(0) if self.is_mean else self._windows(x).max(0)

    def backward(self, of: str, gradient: Array, x: Array, weights: Weights) -> Array:
        total, count = np.zeros_like(self.window.padded(x)), math.prod(self.window.size)
        winners = None if self.is_mean else self._windows(x).argmax(0)
        for number, (_, tap) in enumerate(self.window.taps(x.shape[2:])):
            total[tap] += gradient / count if self.is_mean else gradient * (winners == number)
        return self.window.unpadded(total)

    def _windows(self, x: Array) -> Array:
        padded = self.window.padded(x, 0 if self.is_mean else -np.inf)
        return np.stack([padded[tap] for _, tap in self.window.taps(x.shape[2:])])


@dataclass(frozen=True)
class Norm:
    kind: str  # "layer", "rms", "group", "batch", or "running" for BatchNorm in inference
    epsilon: float
    groups: int = 1
    offset: float = 0.0  # Gemma's weights are stored less one

    @property
    def type(self) -> str:
        return "BatchNorm" if self.kind == "running" else f"{self.kind.title()}Norm"

    @property
    def is_itemwise(self) -> bool:
        return self.kind != "batch"

    def traits(self, is_backward: bool) -> Trait:
        return Trait.APPROXIMATED

    def result_shape(self, x: Shape, weights: Shapes) -> Shape:
        channels = x[-1:] if self.kind in ("layer", "rms") else x[1:2]
        require(channels and not channels[0] % self.groups)
        require(self.kind != "running" or "running_mean" in weights)
        require(all(weights.get(role, channels) in (channels, (1,), ()) for role in _NORM_ROLES))
        return x

    def forward(self, x: Array, weights: Weights) -> Array:
        normal, _ = self._normalised(x, weights)
        return normal * self._gain(x, weights) + self._spread(weights.get("bias", 0), x)

    def backward(self, of: str, gradient: Array, x: Array, weights: Weights) -> Array:
        normal, scale = self._normalised(x, weights)
        if of != INPUT:
            terms = gradient if of == "bias" else gradient * normal
            channels = x.ndim - 1 if self.kind in ("layer", "rms") else 1
            return terms.sum(tuple(axis for axis in range(x.ndim) if axis != channels))
        passed = gradient * self._gain(x, weights)
        if self.kind == "running":
            return passed * scale
        shift = 0 if self.kind == "rms" else self._mean(passed)
        return (passed - shift - normal * self._mean(passed * normal)) * scale

    def _normalised(self, x: Array, weights: Weights) -> tuple[Array, Array]:
        if self.kind == "running":
            centred = x - _along_channels(weights["running_mean"], x)
            variance = _along_channels(weights["running_var"], x)
        else:
            centred = x if self.kind == "rms" else x - self._mean(x)
            variance = self._mean(centred * centred)
        scale = 1 / np.sqrt(variance + self.epsilon)
        return centred * scale, scale

    def _mean(self, x: Array) -> Array:
        if self.kind == "group":
            means = x.reshape(len(x), self.groups, -1).mean(2).repeat(x.shape[1] // self.groups, 1)
            return means.reshape(means.shape + (1,) * (x.ndim - 2))
        axes = (0, *range(2, x.ndim)) if self.kind == "batch" else -1
        return x.mean(axes, np.float64, keepdims=True).astype(x.dtype)

    def _gain(self, x: Array, weights: Weights) -> Any:
        return self._spread(weights.get("weight", 1), x) + self.offset

    def _spread(self, values: Any, x: Array) -> Any:
        return values if self.kind in ("layer", "rms") else _along_channels(values, x)


@dataclass(frozen=True)
class Activation:
    type: str
    function: Callable[[Array], Array]
    slope: Callable[[Array], Array] | None = None  # by default, measured
    is_itemwise = True

    def traits(self, is_backward: bool) -> Trait:
        if not is_backward:
            return traits(self.type)
        return traits(f"{self.type}Backward") if self.slope else Trait.APPROXIMATED

    def result_shape(self, x: Shape, weights: Shapes) -> Shape:
        return x

    def forward(self, x: Array, weights: Weights) -> Array:
        return self.function(x)

    def backward(self, of: str, gradient: Array, x: Array, weights: Weights) -> Array:
        if self.slope:
            return gradient * self.slope(x)
        wide, step = x.astype(np.float64), 2.0**-12
        slope = (self.function(wide + step) - self.function(wide - step)) / (2 * step)
        return gradient * slope.astype(x.dtype)


ACTIVATIONS = (
    Activation("ReLU", lambda x: np.maximum(x, 0), lambda x: x > 0),
    Activation("ReLU6", lambda x: x.clip(0, 6), lambda x: (x > 0) & (x < 6)),
    Activation("SiLU", lambda x: x * sigmoid(x)),
    *(Activation("GELU", partial(gelu, form=x)) for x in ("none", "tanh", "sigmoid")),
    Activation("Sigmoid", sigmoid),
    Activation("Tanh", np.tanh),
)


def _rows(indices: Array, table: Array) -> Array:
    require(
        indices.dtype.kind in "iu" and np.all((-len(table) <= indices) & (indices < len(table)))
    )
    return indices


def _by_group(values: Array, groups: int) -> Array:
    return values.reshape(len(values), groups, values.shape[1] // groups, -1)


def _along_channels(values: Any, x: Array) -> Any:
    return values.reshape(-1, *[1] * (x.ndim - 2)) if np.ndim(values) else values
