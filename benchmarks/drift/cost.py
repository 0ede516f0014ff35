"""What watching costs in a step of SmolLM2-135M, beside msprobe's monitor.

    python -m benchmarks.drift.cost [--tokens N] [--steps N] [--alone]

The time is the processor's, on one thread. Watched and plain steps take turns, on one model.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import opdiff

MONITOR = {
    "targets": {},
    "format": "csv",
    "ops": ["norm"],
    "all_xy": True,
    **dict.fromkeys((f"{x}_distribution" for x in ("xy", "wg", "mv", "param")), True),
}


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--alone", action="store_true", help="leave msprobe out")
    args = parser.parse_args()
    torch.set_num_threads(1)
    name = "HuggingFaceTB/SmolLM2-135M"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    tokens = torch.randint(model.config.vocab_size, (1, args.tokens))

    def step():
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    def watched(folder):
        with opdiff.record(model, folder, statistics=True):
            step()

    def timed(work, *given):
        start = time.process_time()
        work(*given)
        return time.process_time() - start

    with tempfile.TemporaryDirectory() as scratch:
        with opdiff.record(model, ours := f"{scratch}/ours", statistics=True):  # and warm up
            step(), step()
        turns = [(timed(step), timed(watched, f"{scratch}/{n}")) for n in range(args.steps)]
        plain, slower = map(statistics.median, zip(*turns, strict=True))
        print("Seconds, plain and watched:", [(round(x, 2), round(y, 2)) for x, y in turns])
        size = bytes_in(ours) - bytes_in(f"{scratch}/0")
        print(f"A plain step of {args.tokens} tokens takes {plain:.2f} s.")
        print(f"opdiff: {slower / plain - 1:+.1%}, and {size / 1000:.0f} kB a step.", flush=True)
        if args.alone:
            return

        os.environ["MONITOR_OUTPUT_DIR"] = theirs = f"{scratch}/theirs"
        from msprobe.pytorch import TrainerMon

        (config := Path(scratch, "monitor.json")).write_text(json.dumps(MONITOR))
        TrainerMon(str(config), params_have_main_grad=False).set_monitor(model, optimiser)
        seconds = [timed(step) for _ in range(args.steps)]
        size = bytes_in(theirs) / args.steps
        slower = statistics.median(seconds[1:])
        print(f"msprobe: {slower / plain - 1:+.1%}, and {size / 1000:.0f} kB a step.")


if __name__ == "__main__":
    main()
