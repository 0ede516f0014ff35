"""What watching costs in a step of SmolLM2-135M, beside msprobe's monitor.

    python -m benchmarks.drift.cost [--tokens N] [--pairs N] [--alone]

The time is the processor's, on one thread. A busy machine changes it by more than watching does,
so plain and watched steps take turns, and each is set beside its neighbour. A run's first step is
left out, as a long run pays for it once.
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
from opdiff.formats.run_log import logs_in

MONITOR = {
    "targets": {},
    "format": "csv",
    "ops": ["norm"],
    "all_xy": True,
    **dict.fromkeys((f"{x}_distribution" for x in ("xy", "wg", "mv", "param")), True),
}


def timed(step):
    start = time.process_time()
    step()
    return time.process_time() - start


def with_opdiff(model, step, folder, pairs):
    """Unwatched steps of the same block would pay for a part of it, so each pair has its own."""
    plain, watched = [], []
    for number in range(pairs):
        if number % 2:
            plain.append(timed(step))
        with opdiff.record(model, folder / str(number), statistics=True):
            step()
            watched.append(timed(step))
        if not number % 2:
            plain.append(timed(step))
    shares = [ours / theirs - 1 for ours, theirs in zip(watched, plain, strict=True)]
    error = 2 * statistics.stdev(shares) / pairs**0.5
    size = len(logs_in(folder / "0")[0].read_bytes().splitlines()[-1])
    print(f"A plain step takes {min(plain):.2f} to {max(plain):.2f} s.")
    print(f"opdiff: {statistics.mean(shares):+.1%} ± {error:.1%} (two standard errors).")
    print(f"The fastest steps differ by {min(watched) / min(plain) - 1:+.1%}.")
    print(f"It writes {size / 1000:.0f} kB a step.", flush=True)
    return statistics.median(plain)


def with_msprobe(model, optimiser, step, folder, plain):
    os.environ["MONITOR_OUTPUT_DIR"] = str(out := folder / "msprobe")
    from msprobe.pytorch import TrainerMon

    (config := folder / "monitor.json").write_text(json.dumps(MONITOR))
    TrainerMon(str(config), params_have_main_grad=False).set_monitor(model, optimiser)
    seconds = [timed(step) for _ in range(3)]
    size = sum(x.stat().st_size for x in out.rglob("*") if x.is_file()) / len(seconds)
    print(f"msprobe: {min(seconds[1:]) / plain - 1:+.0%}, and {size / 1000:.0f} kB a step.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--pairs", type=int, default=24)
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

    step()
    with tempfile.TemporaryDirectory() as scratch:
        plain = with_opdiff(model, step, Path(scratch), args.pairs)
        if not args.alone:
            with_msprobe(model, optimiser, step, Path(scratch), plain)


if __name__ == "__main__":
    main()
