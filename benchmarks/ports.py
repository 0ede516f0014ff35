"""Two ports of one model: SmolLM2-135M as an engine on two ranks, and how pairing grows.

python -m benchmarks.ports [faults] [growth] [--seed N] [--layers N] [--only NAME...] [--keep DIR]
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import distributed, multiprocessing
from torch.nn import functional

import opdiff
from benchmarks.ports_engine import Engine
from opdiff.core.options import Options
from opdiff.formats.runs import read_run
from opdiff.pairing.ports.planning import plan_recordings

MODEL = "HuggingFaceTB/SmolLM2-135M"
STORY = (
    "The cat sat on the mat, and the dog slept by the door of the old house. Water boils at 100 "
    "degrees, unless you climb a mountain, where the air is thin. In 1969, two men walked on the "
    "Moon while a third waited above them. To sort a list in Python, call sorted(items) and keep "
    "the result. She asked whether the train to Shanghai had left, but nobody at the station knew."
)
LENGTHS = 15, 9  # of the prompts, which are drawn from the story


def scaled(module: Any, gain: float) -> None:
    module.register_forward_hook(lambda _, args, result: result * gain)


# Each fault's module, and how to plant it in a layer. Only a missing reduction is on both ranks.
FAULTS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "rotary base": ("rotary", lambda x: setattr(x.rotary, "base", 100.0)),
    "prompts mix": ("attention", lambda x: setattr(x.attention, "prompts_mix", True)),
    "cache lost": ("attention", lambda x: setattr(x.attention, "forgets", True)),
    "attention scale": ("attention", lambda x: setattr(x.attention, "scale", 1.0)),
    "gate and up": ("gate_up", lambda x: x.gate_up.weight.copy_(x.gate_up.weight.roll(768, 0))),
    "activation": ("act", lambda x: setattr(x.act, "function", functional.relu)),
    "norm weight": ("post_norm", lambda x: x.post_norm.weight.add_(1)),
    "qkv gain": ("qkv", lambda x: scaled(x.qkv, 1.05)),
    "partial sum gain": ("down", lambda x: scaled(x.down, 1.1)),
    "no reduction": ("out", lambda x: setattr(x, "reduce_attention", lambda y: y)),
    # These are about as large as the error that bfloat16 gathers.
    "default rotary base": ("rotary", lambda x: setattr(x.rotary, "base", 1e4)),
    "decode position": ("rotary", lambda x: setattr(x.rotary, "decode_offset", 1)),
    "slight attention scale": ("attention", lambda x: setattr(x.attention, "scale", 0.13)),
    "gelu": ("act", lambda x: setattr(x.act, "function", functional.gelu)),
}


def loaded(dtype: torch.dtype, layers: int, seed: int) -> tuple[Any, list[torch.Tensor]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation="eager")
    model.model.layers = model.model.layers[:layers]
    story = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(STORY).input_ids)
    starts = random.Random(seed).sample(range(len(story) - max(LENGTHS)), len(LENGTHS))
    return model, [story[at : at + n] for at, n in zip(starts, LENGTHS, strict=True)]


@torch.no_grad()
def record_reference(folder: Path, layers: int, seed: int) -> None:
    """One padded batch, with no cache."""
    model, texts = loaded(torch.float32, layers, seed)
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(rows, True)
        for rows in (texts, list(map(torch.ones_like, texts)))
    )
    with opdiff.record(model, folder):
        model(ids, attention_mask=mask, use_cache=False)


@torch.no_grad()
def on_rank(
    rank: int, root: Path, layers: int, seed: int, runs: list[tuple[str, int, int]]
) -> None:
    """Records a prefill and one decode of each run. Then each rank scores half of them."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", (root / "store").as_uri(), rank=rank, world_size=2)
    model, texts = loaded(torch.bfloat16, layers, seed)
    rows = [(token, at, n) for n, text in enumerate(texts) for at, token in enumerate(text)]
    turns = [[x for x in rows if (x[1] + 1 == len(texts[x[2]])) == last] for last in (False, True)]
    for name, layer, faulty in runs:
        engine = Engine(model, rank, 2)
        if name in FAULTS and (rank == faulty or name == "no reduction"):
            FAULTS[name][1](engine.layers[layer])
        with opdiff.record(engine, root / name / f"rank{rank}"):
            for turn in turns:
                engine(*torch.tensor(turn).T)
    distributed.barrier()
    for name, layer, faulty in runs[rank::2]:
        score(root, name, layer, 0 if name == "no reduction" else faulty)


def score(root: Path, name: str, layer: int, rank: int) -> None:
    """Every culprit must lie in that module, on that rank."""
    began, result = time.process_time(), opdiff.compare(root / name, root / "reference")
    seconds, blamed = time.process_time() - began, [x.op for x in result.culprits]
    place = f"rank{rank}/model.layers.{layer}.{FAULTS[name][0]}." if name in FAULTS else ""
    found = {x.startswith(place) for x in blamed} == {True} if place else result.verdict == "agree"
    print(
        "right" if found else "WRONG", name, place, f"{seconds:.1f} s", result.summary, flush=True
    )


def growth(root: Path) -> None:
    """The processor time of pairing, for the small port of the tests."""
    from tests.pytorch import ports

    for layers, tokens in ((4, 400), (4, 4000), (40, 400)):
        gpt, folder = ports.Gpt(layers, places=tokens), root / f"{layers}-{tokens}"
        texts = ports.prompts([tokens * n // 10 for n in (1, 2, 3, 4)])
        with torch.no_grad():
            ours = ports.recorded(ports.Engine(gpt), folder / "a", ports.packed, texts=texts)
            theirs = ports.recorded(gpt, folder / "g", ports.padded, texts=texts)
        sides, seconds = (read_run(ours), read_run(theirs)), []
        for _ in range(3):
            began = time.process_time()
            plan_recordings(*sides, Options())
            seconds.append(time.process_time() - began)
        print(f"{layers} layers, {tokens:,} tokens: {min(seconds):.3f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["faults", "growth"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--only", nargs="+", default=["healthy", *FAULTS])
    parser.add_argument("--keep", type=Path, help="a new folder, in which the recordings stay")
    args = parser.parse_args()
    draw = random.Random(args.seed).randrange
    runs = [(name, draw(args.layers), draw(2)) for name in ("healthy", *FAULTS)]
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.keep or Path(scratch)).absolute()
        if "faults" in args.parts:
            record_reference(root / "reference", args.layers, args.seed)
            chosen = [run for run in runs if run[0] in args.only]
            multiprocessing.spawn(on_rank, (root, args.layers, args.seed, chosen), 2)
        if "growth" in args.parts:
            growth(root)


if __name__ == "__main__":
    main()
