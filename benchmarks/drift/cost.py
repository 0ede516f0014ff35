"""What watching costs in a step of SmolLM2-135M, beside msprobe's monitor.

    python -m benchmarks.drift.cost [--tokens N] [--pairs N] [--alone]

The time is the processor's, on one thread. A busy machine changes it by more than watching does,
so plain and watched steps take turns, and each is set beside its neighbour. The first steps are
left out, as a long run pays for their setting up only once.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import opdiff
from opdiff.formats.run_log import TURNS, logs_in

SETTLING = TURNS + 1  # steps, until the log has named all its quantities
ORDERS = ((True, False), (False, True))  # within a pair, so that a trend cancels
MONITOR = {
    "targets": {},
    "format": "csv",
    "ops": ["norm"],
    "all_xy": True,
    **dict.fromkeys((f"{x}_distribution" for x in ("xy", "wg", "mv", "param")), True),
}


def timed(step):
    """User time and system time. The latter is mostly the gradients' page faults."""
    start = os.times()
    step()
    return np.subtract(os.times()[:2], start[:2])


def with_opdiff(model, step, folder, pairs):
    """A step that is left out costs a look-up for each module, and stands for a plain one."""
    turns = [True] * SETTLING + [is_watched for n in range(pairs) for is_watched in ORDERS[n % 2]]
    with opdiff.record(model, folder, statistics=True, steps=np.flatnonzero(turns).tolist()):
        times = np.array([timed(step) for _ in turns])[SETTLING:]
    watched, plain = (times[np.equal(turns[SETTLING:], x)] for x in (True, False))
    print(f"A plain step takes {plain.sum(1).min():.2f} to {plain.sum(1).max():.2f} s.")
    for name, part in (("User time", slice(1)), ("With system time", slice(2))):
        ours, theirs = (x[:, part].sum(1) for x in (watched, plain))
        added = (ours - theirs) / theirs.mean()
        error = 2 * added.std(ddof=1) / pairs**0.5
        print(f"{name}: {added.mean():+.1%} ± {error:.1%} (two standard errors).")
    lines = logs_in(folder)[0].read_bytes().splitlines(keepends=True)[1 + SETTLING :]
    print(f"It writes {max(map(len, lines)) / 1000:.0f} kB a step.", flush=True)
    return plain.sum(1).mean()


def with_msprobe(model, optimiser, step, folder, plain):
    os.environ["MONITOR_OUTPUT_DIR"] = str(out := folder / "msprobe")
    from msprobe.pytorch import TrainerMon

    (config := folder / "monitor.json").write_text(json.dumps(MONITOR))
    TrainerMon(str(config), params_have_main_grad=False).set_monitor(model, optimiser)
    seconds = [timed(step).sum() for _ in range(3)]
    size = sum(x.stat().st_size for x in out.rglob("*") if x.is_file()) / len(seconds)
    print(f"msprobe: {min(seconds[1:]) / plain - 1:+.0%}, and {size / 1000:.0f} kB a step.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--pairs", type=int, default=30)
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

    with tempfile.TemporaryDirectory() as scratch:
        plain = with_opdiff(model, step, Path(scratch), args.pairs)
        if not args.alone:
            with_msprobe(model, optimiser, step, Path(scratch), plain)


if __name__ == "__main__":
    main()
