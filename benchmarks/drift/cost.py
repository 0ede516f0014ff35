"""What watching costs in a step of SmolLM2-135M, beside msprobe's monitor.

    python -m benchmarks.drift.cost [--tokens N] [--steps N] [--alone]

The time is the processor's, on one thread. Plain steps come before and after the watched ones. The
first step of each tool is left out, as a long run pays for it once.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from itertools import pairwise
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

    def timed(count):
        times = [time.process_time(), *(step() or time.process_time() for _ in range(count))]
        return [round(end - start, 2) for start, end in pairwise(times)]

    with tempfile.TemporaryDirectory() as scratch:
        plain = timed(1 + args.steps // 2)[1:]
        with opdiff.record(model, scratch, statistics=True) as ours:
            step(), step()  # the second writes the first one's line, and the header
            size, slower = -bytes_in(ours), timed(args.steps)
            size = (size + bytes_in(ours)) / args.steps
        plain += timed(args.steps // 2)
        print("Seconds, plain and watched:", plain, slower)
        plain, slower = map(statistics.median, (plain, slower))
        print(f"A plain step of {args.tokens} tokens takes {plain:.2f} s.")
        print(f"opdiff: {slower / plain - 1:+.1%}, and {size / 1000:.0f} kB a step.", flush=True)
        if args.alone:
            return

        os.environ["MONITOR_OUTPUT_DIR"] = theirs = f"{scratch}/theirs"
        from msprobe.pytorch import TrainerMon

        (config := Path(scratch, "monitor.json")).write_text(json.dumps(MONITOR))
        TrainerMon(str(config), params_have_main_grad=False).set_monitor(model, optimiser)
        seconds = timed(args.steps)
        size = bytes_in(theirs) / args.steps
        slower = statistics.median(seconds[1:])
        print(f"msprobe: {slower / plain - 1:+.1%}, and {size / 1000:.0f} kB a step.")


if __name__ == "__main__":
    main()
