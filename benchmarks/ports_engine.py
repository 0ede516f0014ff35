"""A Llama as a serving engine writes it: packed tokens, fused projections, several ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional


class Projection(nn.Module):
    def __init__(self, *parts: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.cat(parts).detach())

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


class AddNorm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(norm.weight.detach().clone()), norm.variance_epsilon

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        total = x.float() if residual is None else x.float() + residual.float()
        normed = functional.rms_norm(total, self.weight.shape, eps=self.eps)
        return normed.to(x.dtype) * self.weight, total.to(x.dtype)


class Rotary(nn.Module):
    def __init__(self, size: int, base: float) -> None:
        super().__init__()
        self.size, self.base, self.decode_offset = size, base, 0

    def forward(self, positions: Tensor, *sides: Tensor) -> list[Tensor]:
        positions = positions + self.decode_offset * bool(positions.min())
        angles = positions[:, None, None] / self.base ** (torch.arange(0, self.size, 2) / self.size)
        cos, sin = angles.cos(), angles.sin()
        halves = (x.unflatten(1, (-1, self.size)).chunk(2, -1) for x in sides)
        turned = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)
        return [x.flatten(1).to(sides[0].dtype) for x in turned]


class CachedAttention(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.scale, self.prompts_mix, self.forgets = size, size**-0.5, False, False
        self.cache: list[Tensor] = []

    def forward(self, q: Tensor, *new: Tensor) -> Tensor:
        (positions, owners), kept = new[2:], [] if self.forgets else self.cache
        self.cache = k, v, at, of = [torch.cat(x) for x in zip(kept, new, strict=False)] or [*new]
        mask = (at <= positions[:, None]) & ((of == owners[:, None]) | self.prompts_mix)
        q, k, v = (x.unflatten(1, (-1, self.size)).transpose(0, 1) for x in (q, k, v))
        mixed = functional.scaled_dot_product_attention(
            q, k, v, mask, scale=self.scale, enable_gqa=True
        )
        return mixed.transpose(0, 1).flatten(1)


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.function: Callable[[Tensor], Tensor] = functional.silu

    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return self.function(gate) * up


def summed(x: Tensor) -> Tensor:
    if distributed.is_initialized():
        distributed.all_reduce(x := x.clone())
    return x


class Layer(nn.Module):
    def __init__(self, original: Any, config: Any, rank: int, ranks: int) -> None:
        """The groups of heads are shared out as evenly as they can be."""
        super().__init__()
        attention, mlp, groups = original.self_attn, original.mlp, config.num_key_value_heads

        def heads(weight: Tensor) -> Tensor:
            return weight.unflatten(0, (groups, -1)).tensor_split(ranks)[rank].flatten(0, 1)

        parts = [heads(getattr(attention, f"{x}_proj").weight) for x in "qkv"]
        self.widths, self.reduce_attention = [len(x) for x in parts], summed
        self.input_norm = AddNorm(original.input_layernorm)
        self.qkv, self.out = Projection(*parts), Projection(heads(attention.o_proj.weight.T).T)
        self.rotary = Rotary(attention.head_dim, config.rope_parameters["rope_theta"])
        self.attention, self.act = CachedAttention(attention.head_dim), Gated()
        self.post_norm = AddNorm(original.post_attention_layernorm)
        self.gate_up = Projection(
            *(x.weight.chunk(ranks)[rank] for x in (mlp.gate_proj, mlp.up_proj))
        )
        self.down = Projection(mlp.down_proj.weight.chunk(ranks, 1)[rank])

    def forward(self, x: Tensor, residual: Tensor | None, *places: Tensor) -> tuple[Tensor, Any]:
        x, residual = self.input_norm(x, residual)
        q, k, v = self.qkv(x).split(self.widths, -1)
        x = self.out(self.attention(*self.rotary(places[0], q, k), v, *places))
        x, residual = self.post_norm(self.reduce_attention(x), residual)
        return summed(self.down(self.act(self.gate_up(x)))), residual


class Engine(nn.Module):
    def __init__(self, original: Any, rank: int, ranks: int) -> None:
        """Each rank gives its own part of the logits."""
        super().__init__()
        inner, config = original.model, original.config
        self.embed = nn.Embedding.from_pretrained(inner.embed_tokens.weight)
        self.layers = nn.ModuleList(Layer(x, config, rank, ranks) for x in inner.layers)
        self.norm = AddNorm(inner.norm)
        self.head = Projection(original.lm_head.weight.chunk(ranks)[rank])

    def forward(self, ids: Tensor, positions: Tensor, owners: Tensor) -> Tensor:
        x, residual = self.embed(ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, positions, owners)
        return self.head(self.norm(x, residual)[0])
