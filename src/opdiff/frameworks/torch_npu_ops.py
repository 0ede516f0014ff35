"""CPU forms of torch_npu's commonest fused operators.

They follow the operators' public documentation, and none has been tried on a device. Each returns
the operator's first results, and raises NotImplementedError for a use that it does not cover.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_NO_LIMIT = 2**31 - 1
_TOP_LEFT_CAUSAL, _BOTTOM_RIGHT_CAUSAL = 2, 3  # sparse modes; 0 and 1 use the mask as it is


def rms_norm(x: Any, gamma: Any, epsilon: float = 1e-6) -> Any:
    axes = tuple(range(-gamma.ndim, 0))
    return x * torch.rsqrt(x.square().mean(axes, keepdim=True) + epsilon) * gamma


def rotary_mul(x: Any, cos: Any, sin: Any, rotary_mode: str = "half") -> Any:
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin
    if rotary_mode == "interleave":
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin
    raise NotImplementedError


def swiglu(x: Any, dim: int = -1) -> Any:
    gate, value = x.chunk(2, dim)
    return torch.nn.functional.silu(gate) * value


def fusion_attention(
    query: Any,
    key: Any,
    value: Any,
    head_num: int,
    input_layout: str,
    pse: Any = None,
    padding_mask: Any = None,
    atten_mask: Any = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    inner_precise: int = 0,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    *others: Any,
    **more: Any,
) -> Any:
    """A true entry of `atten_mask` hides a key."""
    layout = input_layout.upper()
    is_covered = layout in ("BSH", "SBH", "BSND", "BNSD") and sparse_mode <= _BOTTOM_RIGHT_CAUSAL
    has_band = sparse_mode == 0 and min(pre_tockens, next_tockens) < _NO_LIMIT
    unread = (pse, padding_mask, prefix, actual_seq_qlen, actual_seq_kvlen, *others, *more.values())
    if not is_covered or has_band or keep_prob != 1 or any(x is not None for x in unread):
        raise NotImplementedError
    axes = layout.replace("H", "ND")
    if "H" in layout:
        width = query.shape[-1] // head_num
        query, key = (x.unflatten(-1, (-1, width)) for x in (query, key))
        value = value.unflatten(-1, (key.shape[-2], -1))
    query, key, value = (torch.einsum(f"{axes}->BNSD", x) for x in (query, key, value))
    key, value = (x.repeat_interleave(head_num // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    if atten_mask is not None:
        rows, columns = scores.shape[-2:]
        if sparse_mode >= _TOP_LEFT_CAUSAL:  # the mask that is passed is only a token
            shift = columns - rows if sparse_mode == _BOTTOM_RIGHT_CAUSAL else 0
            atten_mask = torch.ones(rows, columns).triu(shift + 1)
        if atten_mask.bool().all(-1).any():
            raise NotImplementedError  # a query that sees no key has no defined result
        scores = scores.masked_fill(atten_mask.bool(), -torch.inf)
    result = torch.einsum(f"BNSD->{axes}", scores.softmax(-1) @ value)
    return result.flatten(-2) if "H" in layout else result


REFERENCES: dict[str, Callable[..., Any]] = {
    "npu.npu_rms_norm": rms_norm,
    "npu.npu_rotary_mul": rotary_mul,
    "npu.npu_swiglu": swiglu,
    "npu.npu_fusion_attention": fusion_attention,
}
