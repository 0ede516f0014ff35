"""The functions that `core/npu_conventions.py` names.

A CPU form returns the operator's first results, and raises NotImplementedError for a use that it
does not cover. A translation is given the device's results, and then the operator's arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opdiff.core.npu_conventions import NPU_CONVENTIONS
from opdiff.frameworks.torch_npu_attention import (  # noqa: F401
    fusion_attention,
    fusion_attention_grad,
    infer_attention,
)
from opdiff.frameworks.torch_values import widened

aten = torch.ops.aten


def rms_norm(x: Any, gamma: Any, epsilon: float = 1e-6) -> Any:
    axes = tuple(range(-gamma.ndim, 0))
    return x * torch.rsqrt(x.square().mean(axes, keepdim=True) + epsilon) * gamma


def rotary_mul(x: Any, cos: Any, sin: Any, rotary_mode: str = "half", rotate: Any = None) -> Any:
    if rotate is not None:
        raise NotImplementedError
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin
    if rotary_mode == "interleave":
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin
    raise NotImplementedError


def swiglu(x: Any, dim: int = -1) -> Any:
    gate, value = x.chunk(2, dim)
    return torch.nn.functional.silu(gate) * value


def batch_norm_results(results: list[Any], x: Any, *others: Any, **out: Any) -> list[Any]:
    *_, is_training, _, epsilon = others
    if not is_training:
        return results
    return [*results[:2], _inverse_deviation(results[2], x, epsilon), *results[3:]]


def batch_norm_backward(*arguments: Any) -> Any:
    gradient, x, *weights, saved, is_training, epsilon, wanted = arguments
    saved = _inverse_deviation(saved, x, epsilon) if is_training else saved
    given = gradient, x, *weights, saved, is_training, epsilon, wanted
    return aten.native_batch_norm_backward(*given)


def _inverse_deviation(saved: Any, x: Any, epsilon: float) -> Any:
    """From `saved`, which holds that or the variance. The values tell which, on any chip."""
    variance = widened(x).transpose(0, 1).flatten(1).var(1, correction=0)
    is_variance = (saved - variance).norm() < (saved - (variance + epsilon).rsqrt()).norm()
    return (widened(saved) + epsilon).rsqrt().to(saved.dtype) if is_variance else saved


def tanh_gelu(x: Any, **ignored: Any) -> Any:
    return aten.gelu(x, approximate="tanh")


def tanh_gelu_backward(gradient: Any, x: Any, **ignored: Any) -> Any:
    return aten.gelu_backward(gradient, x, approximate="tanh")


def matmul_backward(gradient: Any, left: Any, right: Any, wanted: list[bool]) -> Any:
    # A vector on the left is a row, and one on the right is a column.
    columns, gradient = (x[..., None] if right.ndim == 1 else x for x in (right, gradient))
    rows, gradient = (x[..., None, :] if left.ndim == 1 else x for x in (left, gradient))
    of_left = (gradient @ columns.mT).sum_to_size(rows.shape) if wanted[0] else None
    if columns.ndim == 2:  # one product, in place of one for each item of the batch
        rows, gradient = rows.flatten(0, -2), gradient.flatten(0, -2)
    of_right = (rows.mT @ gradient).sum_to_size(columns.shape) if wanted[1] else None
    found = zip((of_left, of_right), (left, right), strict=True)
    return [x.reshape(factor.shape) for x, factor in found if x is not None]


def matmul_gradients(
    results: list[Any], gradient: Any, left: Any, right: Any, wanted: list[bool]
) -> list[Any]:
    factors = [x for x, is_wanted in zip((left, right), wanted, strict=True) if is_wanted]
    return [x.sum_to_size(factor.shape) for x, factor in zip(results, factors, strict=False)]


def max_pool_results(results: list[Any], *arguments: Any, **out: Any) -> list[Any]:
    """A mask is left out. A fault in it shows in the gradient."""
    largest, indices = results
    return [largest] if indices.dtype is torch.int8 else [largest, indices.long()]


def max_pool_backward(gradient: Any, x: Any, *others: Any, **out: Any) -> Any:
    *window, indices = others
    if indices.dtype is torch.int8:
        indices = aten.max_pool2d_with_indices(x, *window)[1]
    return aten.max_pool2d_with_indices_backward(gradient, x, *window, indices.long())


def _named(name: str) -> Callable[..., Any]:
    return globals()[name]


_ROWS = NPU_CONVENTIONS.items()
CPU_FORMS = {kind: _named(row.cpu_form) for kind, row in _ROWS if row.cpu_form}
TRANSLATIONS = {kind: _named(row.translation) for kind, row in _ROWS if row.translation}
DEPARTURES = {kind: (x[0], _named(x[1])) for kind, row in _ROWS if (x := row.departure)}
