"""A small GPT, and a port of it that shares no name with it.

The port interleaves its fused projection by head, adds the residual inside its norms, packs its
tokens, keeps a cache, and can be split over ranks.
"""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from opdiff import record

WIDTH, HEAD, WORDS = 32, 8, 24


def attend(q, k, v, mask):
    q, k, v = (x.unflatten(-1, (-1, HEAD)).transpose(-2, -3) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(-2, -3).flatten(-2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.ln2, self.act = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.GELU()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x, mask):
        y = self.ln1(x)
        x = x + self.o(attend(self.q(y), self.k(y), self.v(y), mask))
        return x + self.down(self.act(self.up(self.ln2(x))))


class Gpt(nn.Module):
    def __init__(self, layers=3, seed=0, places=64):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(places, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(layers))
        self.ln, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        for weight in self.parameters():
            weight.data += torch.randn_like(weight) * 0.1

    def forward(self, ids, attention_mask=None):
        real = torch.ones_like(ids) if attention_mask is None else attention_mask
        x = self.words(ids) + self.places((real.cumsum(1) - 1).clamp(min=0))
        order = torch.arange(ids.shape[1])
        mask = (order <= order[:, None]) & real.bool()[:, None, None] | (order == order[:, None])
        for block in self.h:
            x = block(x, mask)
        return self.head(self.ln(x))


class Dense(nn.Module):
    def __init__(self, weight, bias=None):
        super().__init__()
        self.weight = nn.Parameter(weight.detach().clone())
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone())

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class AddNorm(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.weight, self.bias, self.eps = copy.deepcopy((norm.weight, norm.bias, norm.eps))

    def forward(self, x, residual):
        total = x + residual
        return F.layer_norm(total, (WIDTH,), self.weight, self.bias, self.eps), total


class Core(nn.Module):
    cache, mixes = (), False

    def forward(self, mixed, positions, owners):
        q, *new = (x.flatten(1) for x in mixed.unflatten(1, (-1, 3, HEAD)).unbind(2))
        new += [positions, owners]
        pairs = zip(self.cache, new, strict=False)
        self.cache = k, v, at, of = [torch.cat(x) for x in pairs] or new
        return attend(q, k, v, (at <= positions[:, None]) & ((of == owners[:, None]) | self.mixes))


class Unit(nn.Module):
    def __init__(self, block, rank, ranks, reduce):
        super().__init__()

        def by_head(*parts):
            heads = torch.stack([x.unflatten(0, (-1, HEAD)) for x in parts], 1)
            return heads.chunk(ranks)[rank].flatten(0, 2)

        def by_columns(layer):
            return Dense(layer.weight.chunk(ranks, 1)[rank], None if rank else layer.bias)

        parts = block.q, block.k, block.v
        self.pre, self.post, self.core = AddNorm(block.ln1), AddNorm(block.ln2), Core()
        self.mix = Dense(by_head(*(x.weight for x in parts)), by_head(*(x.bias for x in parts)))
        self.fc1 = Dense(*(x.chunk(ranks)[rank] for x in (block.up.weight, block.up.bias)))
        self.proj, self.fc2, self.gelu = by_columns(block.o), by_columns(block.down), F.gelu
        self.reduce = self.reduce_attention = reduce

    def forward(self, x, residual, positions, owners):
        x, residual = self.pre(x, residual)
        x = self.reduce_attention(self.proj(self.core(self.mix(x), positions, owners)))
        x, residual = self.post(x, residual)
        return self.reduce(self.fc2(self.gelu(self.fc1(x)))), residual


class Engine(nn.Module):
    def __init__(self, gpt, rank=0, ranks=1, reduce=lambda x: x, layers=slice(None)):
        super().__init__()
        self.units = nn.ModuleList(Unit(x, rank, ranks, reduce) for x in gpt.h[layers])
        self.tokens = self.final = self.chosen = None
        if not layers.start:
            self.tokens, self.offsets = copy.deepcopy((gpt.words, gpt.places))
        if not layers.stop:
            self.final, self.logits = AddNorm(gpt.ln), Dense(gpt.head.weight)

    def forward(self, x, positions, owners):
        x, residual = (self.tokens(x), self.offsets(positions)) if self.tokens else x
        for unit in self.units:
            x, residual = unit(x, residual, positions, owners)
        if not self.final:
            return x, residual
        x = self.final(x, residual)[0]
        return self.logits(x if self.chosen is None else x[self.chosen])


def prompts(lengths=(9, 14, 6), seed=0):
    random = np.random.default_rng(seed)
    return [torch.tensor(random.integers(1, WORDS, n)) for n in lengths]


def padded(model, texts=None, side="right"):
    ids = nn.utils.rnn.pad_sequence(texts or prompts(), True, padding_side=side)
    return model(ids, attention_mask=(ids > 0).long())[ids > 0]


def packed(engine, texts=None, decoded=0, given=None):
    """The last `decoded` tokens of each text go in one at a time."""
    texts, results = texts or prompts(), []
    for unit in engine.units:
        unit.core.cache = ()
    turns = [[range(len(x) - decoded) for x in texts]]
    turns += [[[len(x) - left] for x in texts] for left in range(decoded, 0, -1)]
    for turn in turns:
        rows = [(texts[n][at], at, n) for n, places in enumerate(turn) for at in places]
        ids, positions, owners = torch.tensor(rows).T
        results.append(engine(given or ids, positions, owners))
    return results[-1]


def recorded(model, folder, step, **more):
    with record(model, folder):
        step(model, **more)
    return folder


def on_ranks(gpt, folder, ranks=2, plant=lambda engine, rank: None):
    """Records the engine on tensor-parallel ranks, which are threads."""
    barrier, shares = threading.Barrier(ranks, timeout=60), [None] * ranks

    def run(rank):
        def reduce(x):
            shares[rank] = x.detach()
            barrier.wait()
            total = sum(x if n == rank else shares[n] for n in range(ranks))
            barrier.wait()
            return total

        engine = Engine(gpt, rank, ranks, reduce)
        plant(engine, rank)
        recorded(engine, folder / f"rank{rank}", packed)

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(run, range(ranks)))
    return folder
