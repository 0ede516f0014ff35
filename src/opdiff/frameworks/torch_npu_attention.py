"""CPU forms of torch_npu's fused attention: for training, its gradients, and for inference.

Each raises NotImplementedError for a use that it does not cover. The arguments' names are
torch_npu's, as they can be given by keyword.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from opdiff.core import thresholds

_NO_LIMIT = 2**31 - 1
# Sparse modes. From the third on, the mask that is passed is only a token.
_MASK_AND_BAND, _MASK, _TOP_LEFT_CAUSAL, _BOTTOM_RIGHT_CAUSAL, _BAND = range(5)
_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "NBSD", "TND", "NTD")
# They do not change the first results, where there is no dropout.
_IDLE = (
    *("antiquant_mode", "key_antiquant_mode", "value_antiquant_mode", "inner_precise", "sync"),
    *("block_size", "num_key_value_heads", "gen_mask_parallel", "seed", "offset", "numels"),
    *("softmax_in", "softmax_layout", "softmax_max", "softmax_sum"),
    *("attention_out", "softmax_lse", "workspace"),
)
_Place = tuple[slice, slice, slice]  # of one sequence, in the axes B, N and S


class _Masking(NamedTuple):
    mask: Any  # a true entry hides a key
    mode: int
    before: int  # how many keys a query sees, on each side of its own place
    after: int

    def hidden(self, batch: slice, rows: int, columns: int) -> Any:
        if self.mask is None:
            return torch.tensor(False)
        _require(self.mode <= _BAND)
        is_from_end = self.mode >= _BOTTOM_RIGHT_CAUSAL
        ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows) * is_from_end
        outside = (ahead < -self.before) | (ahead > self.after)
        if self.mode > _MASK:
            return outside if self.mode == _BAND else ahead > 0
        mask = self.mask.bool()[..., :rows, :columns]
        mask = mask[:, None] if mask.ndim == 3 else mask
        mask = mask[batch] if mask.ndim == 4 and len(mask) > 1 else mask
        # The band only lets the device skip blocks, so the mask must hide what lies outside it.
        _require(self.mode == _MASK or not (outside & ~mask).any())
        return mask


class _FusedAttention(NamedTuple):
    """Tensors have the axes B, N, S and D, and each head of the query has its own keys."""

    query: Any
    key: Any
    value: Any
    scale: float
    masking: _Masking
    sequences: list[tuple[_Place, _Place]]  # of the queries, and of their keys

    def scores(self) -> Iterator[tuple[_Place, _Place, Any]]:
        for rows, columns in self.sequences:
            scores = self.query[rows] @ self.key[columns].mT * self.scale
            hidden = self.masking.hidden(rows[0], *scores.shape[-2:])
            _require(not hidden.all(-1).any())  # a query that sees no key has no defined result
            yield rows, columns, scores.masked_fill(hidden, -torch.inf)

    def results(self) -> tuple[Any, Any]:
        """The weighted values, and the logarithm of each softmax's sum."""
        shape = self.query.shape[:-1]
        result, sums = (self.query.new_zeros(*shape, n) for n in (self.value.shape[-1], 1))
        for rows, columns, scores in self.scores():
            result[rows] = scores.softmax(-1) @ self.value[columns]
            sums[rows] = scores.logsumexp(-1, keepdim=True)
        return result, sums

    def gradients(self, received: Any, result: Any) -> list[Any]:
        """Of query, key and value. Autograd does not work inside an operator."""
        query, key, value = map(torch.zeros_like, self[:3])
        for rows, columns, scores in self.scores():
            weights, mean = scores.softmax(-1), (received[rows] * result[rows]).sum(-1, True)
            of_scores = weights * (received[rows] @ self.value[columns].mT - mean) * self.scale
            query[rows] = of_scores @ self.key[columns]
            key[columns] = of_scores.mT @ self.query[rows]
            value[columns] = weights.mT @ received[rows]
        return [query, key, value]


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
    softmax_layout: str = "",
    *others: Any,
    **more: Any,
) -> Any:
    _require(keep_prob == 1 and _are_unused(pse, padding_mask, prefix, *others, **more))
    heads = _split(query, key, value, head_num, input_layout)
    sequences = _sequences(heads, input_layout, actual_seq_qlen, actual_seq_kvlen)
    masking = _Masking(atten_mask, sparse_mode, pre_tockens, next_tockens)
    return _laid_out(_attention(heads, scale, masking, sequences).results()[0], input_layout)


def fusion_attention_grad(
    query: Any,
    key: Any,
    value: Any,
    dy: Any,
    head_num: int,
    input_layout: str,
    *,
    atten_mask: Any = None,
    attention_in: Any = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    sparse_mode: int = 0,
    **more: Any,
) -> Any:
    """The softmax is computed anew, so a fault in the statistics that were saved shows here."""
    _require(keep_prob == 1 and _are_unused(**more))
    heads = _split(query, key, value, head_num, input_layout)
    sequences = _sequences(heads, input_layout, actual_seq_qlen, actual_seq_kvlen)
    masking = _Masking(atten_mask, sparse_mode, pre_tockens, next_tockens)
    attention = _attention(heads, scale_value, masking, sequences)
    saved = result = attention.results()[0]
    if attention_in is not None:
        saved = _as_heads(attention_in, input_layout, head_num)
        # Ring attention gives a part of the keys, with the result of them all.
        _require((saved - result).norm() <= thresholds.GROSS * result.norm())
    of_query, *shared = attention.gradients(_as_heads(dy, input_layout, head_num), saved)
    summed = (x.unflatten(1, (heads[1].shape[1], -1)).sum(2) for x in shared)
    return [_laid_out(x, input_layout) for x in (of_query, *summed)]


def infer_attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    atten_mask: Any = None,
    actual_seq_lengths: Any = None,
    actual_seq_lengths_kv: Any = None,
    block_table: Any = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    softmax_lse_flag: bool = False,
    **more: Any,
) -> Any:
    _require(_are_unused(**more))
    layout, _, result_layout = input_layout.upper().partition("_")
    query = _as_heads(query, layout, num_heads)
    is_packed, (batch, _, rows, width) = "T" in layout, query.shape
    lengths = _listed(actual_seq_lengths_kv)
    if not is_packed:
        _require(rows == 1 or set(_listed(actual_seq_lengths)) <= {rows})  # the rest is padding
        lengths = (lengths * batch)[:batch]
        if rows == 1:  # a decoding step has no sparse mode, and its mask may lack that axis
            _require(atten_mask is None or sparse_mode <= _MASK)
            sparse_mode = _MASK
            if atten_mask is not None:
                atten_mask = atten_mask.reshape(len(atten_mask), -1, 1, atten_mask.shape[-1])
    if block_table is None:
        key, value = _keys_and_values(key, value, layout, width)
    else:
        key, value = _paged(key, value, block_table, width)
        if is_packed:
            key, value = (_packed(x, lengths) for x in (key, value))
            lengths = list(accumulate(lengths))
    heads = query, key, value
    sequences = _sequences(heads, layout, actual_seq_lengths if is_packed else None, lengths)
    masking = _Masking(atten_mask, sparse_mode, pre_tokens, next_tokens)
    result, sums = _attention(heads, scale, masking, sequences).results()
    sums = _laid_out(sums, "TND") if is_packed else sums
    return [_laid_out(result, result_layout or layout), sums if softmax_lse_flag else None]


def _attention(
    heads: tuple[Any, ...], scale: float, masking: _Masking, sequences: list[tuple[_Place, _Place]]
) -> _FusedAttention:
    query, *shared = heads
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in shared)
    return _FusedAttention(query, key, value, scale, masking, sequences)


def _sequences(
    heads: tuple[Any, ...], layout: str, of_queries: Any, of_keys: Any
) -> list[tuple[_Place, _Place]]:
    """Packed sequences are given by their ends, and padded ones by their keys' lengths."""
    queries, keys, whole = _listed(of_queries), _listed(of_keys), slice(None)
    if "T" in layout.upper():
        _require(len(queries) == len(keys) > 0 and queries[-1] == heads[0].shape[2])
        spans = zip(pairwise([0, *queries]), pairwise([0, *keys]), strict=True)
        return [
            ((whole, whole, slice(*rows)), (whole, whole, slice(*columns)))
            for rows, columns in spans
            if rows[1] > rows[0]
        ]
    _require(not queries)
    return [
        ((slice(k, k + 1), whole, whole), (slice(k, k + 1), whole, slice(length)))
        for k, length in enumerate(keys or [heads[1].shape[2]] * len(heads[0]))
    ]


def _split(query: Any, key: Any, value: Any, heads: int, layout: str) -> tuple[Any, ...]:
    query = _as_heads(query, layout, heads)
    return query, *_keys_and_values(key, value, layout, query.shape[-1])


def _keys_and_values(key: Any, value: Any, layout: str, width: int) -> tuple[Any, Any]:
    heads = key.shape[-1] // width
    return _as_heads(key, layout, heads), _as_heads(value, layout, heads)


def _paged(key: Any, value: Any, table: Any, width: int) -> list[Any]:
    """Each sequence's blocks of the cache, joined. Entries that are not in use can be negative."""
    _require(key.ndim in (3, 4))
    blocks = _keys_and_values(key, value, "BSH" if key.ndim == 3 else "BNSD", width)
    return [x[table.long().clamp(0, len(x) - 1)].transpose(1, 2).flatten(2, 3) for x in blocks]


def _packed(padded: Any, lengths: list[int]) -> Any:
    return torch.cat([padded[k, None, :, :length] for k, length in enumerate(lengths)], 2)


def _axes(layout: str) -> str:
    _require(layout.upper() in _LAYOUTS)
    axes = layout.upper().replace("H", "ND")
    return "B" + axes.replace("T", "S") if "T" in axes else axes


def _as_heads(tensor: Any, layout: str, heads: int) -> Any:
    """With the axes B, N, S and D. `heads` is needed only where the layout joins N and D."""
    tensor = tensor.unflatten(-1, (heads, -1)) if "H" in layout.upper() else tensor
    return torch.einsum(f"{_axes(layout)}->BNSD", tensor[None] if tensor.ndim == 3 else tensor)


def _laid_out(heads: Any, layout: str) -> Any:
    tensor, layout = torch.einsum(f"BNSD->{_axes(layout)}", heads), layout.upper()
    return tensor.flatten(-2) if "H" in layout else tensor[0] if "T" in layout else tensor


def _listed(lengths: Any) -> list[int]:
    return [] if lengths is None else [int(x) for x in lengths]


def _are_unused(*given: Any, **named: Any) -> bool:
    """Whether none of these further arguments is a tensor or a list that changes the result."""
    others = (*given, *(x for name, x in named.items() if name not in _IDLE))
    return not any(x.numel() if isinstance(x, torch.Tensor) else x for x in others)


def _require(is_covered: Any) -> None:
    if not is_covered:
        raise NotImplementedError
