"""The layers that a module might be. Its class may be anyone's, so the shapes say what to try."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from opdiff.core.layouts import Shape
from opdiff.core.tensor import Tensor
from opdiff.replay.runners.compiled.attributes import is_number
from opdiff.replay.runners.pytorch import layers
from opdiff.replay.runners.pytorch.layers import Layer, Norm, Window

# Where a recording does not state a setting, these are tried.
_EPSILONS = (1e-5, 1e-6, 1e-12, 1e-3)
_GROUPS = (32, 16, 8, 4, 2, 1)


def candidates(
    x: Tensor, y: Tensor, weights: Mapping[str, Tensor], attrs: Mapping[str, Any]
) -> Iterator[Layer]:
    kernel = weights["weight"].shape if "weight" in weights else ()
    if x.dtype.kind != "float":
        if len(kernel) == 2 and y.shape == (*x.shape, kernel[1]):
            padding = attrs.get("padding_idx")
            yield layers.Embedding(padding if isinstance(padding, int) else None)
    elif len(kernel) == 2:
        for is_transposed in (False, True):
            if y.shape[-1:] + x.shape[-1:] == kernel[:: -1 if is_transposed else 1]:
                yield layers.Linear(is_transposed)
    elif len(kernel) > 2:
        yield from map(layers.Convolution, _windows(x.shape, y.shape, [kernel[2:]], attrs))
    elif x.shape == y.shape:
        yield from () if weights else layers.ACTIVATIONS
        yield from _norms(x.shape, weights, attrs)
    elif not weights and x.shape[:2] == y.shape[:2] and len(x.shape) > 2:
        usual = [x.shape[2:], *(_each(size, x.shape) for size in (2, 3))]
        sizes = [_each(attrs["kernel_size"], x.shape)] if "kernel_size" in attrs else usual
        for window in _windows(x.shape, y.shape, sizes, attrs):
            yield from (layers.Pooling(window, is_mean) for is_mean in (False, True))


def _norms(shape: Shape, weights: Mapping[str, Tensor], attrs: Mapping[str, Any]) -> Iterator[Norm]:
    stated = [attrs[k] for k in ("eps", "variance_epsilon", "epsilon") if is_number(attrs.get(k))]
    channels = weights["weight"].shape if "weight" in weights else None
    for epsilon in stated or (_EPSILONS if weights else ()):
        if channels in (None, shape[-1:]):
            yield from (Norm("layer", epsilon), Norm("rms", epsilon), Norm("rms", epsilon, 1, 1))
        if channels in (None, shape[1:2]) and len(shape) > 1:
            yield Norm("batch", epsilon)
            if "running_var" in weights:
                yield Norm("running", epsilon)
                continue
            counts = [attrs["num_groups"]] if "num_groups" in attrs else (*_GROUPS, shape[1])
            for count in counts:
                if type(count) is int and count > 0 and not shape[1] % count:
                    yield Norm("group", epsilon, count)


def _windows(x: Shape, y: Shape, sizes: list[Shape], attrs: Mapping[str, Any]) -> Iterator[Window]:
    for size in (size for size in sizes if len(size) == len(x) - 2):
        usual: dict[str, list[Any]] = {
            "stride": [1, 2, size],
            "padding": [tuple(extent // 2 for extent in size), 0],
            "dilation": [1],
        }
        tried = (
            [attrs[key]] if isinstance(attrs.get(key), int | list) else values
            for key, values in usual.items()
        )
        windows = (Window(size, *(_each(v, x) for v in c)) for c in itertools.product(*tried))
        for each in dict.fromkeys(windows):
            if _is_possible(each) and each.result_shape(x[2:]) == y[2:]:
                yield each


def _is_possible(window: Window) -> bool:
    steps = (window.size, window.stride, window.dilation)
    if {*map(len, steps)} != {len(window.padding)}:
        return False
    return min(map(min, steps)) > 0 and min(window.padding) >= 0


def _each(setting: Any, shape: Shape) -> Shape:
    """One number for each axis after the first two, or none if the setting is not whole numbers."""
    if isinstance(setting, int):
        return (setting,) * (len(shape) - 2)
    is_whole = isinstance(setting, list | tuple) and all(isinstance(x, int) for x in setting)
    return tuple(setting) if is_whole else ()
