"""Ten healthy pairs of runs of 300 steps, and each kind of fault in both networks.

    python -m benchmarks.drift [--seed N] [--keep FOLDER]

With --keep, runs that the folder already holds are only compared again.
"""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import opdiff
from benchmarks.drift.faults import FAULTS, SLOW, Clock
from benchmarks.drift.training import STEPS, Job, train

JOBS = [
    *(Job("transformer", "Trainer", x) for x in ("bfloat16", "float32")),
    *(Job("transformer", "plain", x) for x in ("bfloat16", "float16", "float32")),
    *(Job("cnn", "Trainer", x) for x in ("bfloat16", "float32")),
    *(Job("cnn", "plain", x) for x in ("bfloat16", "float16", "float32")),
]
NEAR = 5  # steps


def plant(kind, chance, model, optimiser):
    start, names = (
        chance.randrange(10, STEPS - 50),
        {x: n for n, x in model.named_modules(prefix="model")},
    )
    layers = [x for x in names if isinstance(x, nn.Linear | nn.Conv2d)][1:]
    module = FAULTS[kind](model, optimiser, chance.choice(layers), Clock(model, start))
    return start, names[module]


def trained(folder, job, seed, is_device, planter=None):
    if not (truth := folder / "truth.json").exists():
        truth.write_text(json.dumps(train(job, seed, folder, is_device, planter)))
    return json.loads(truth.read_text())


def module_of(name):
    return name.removesuffix(".weight").removesuffix(".bias")


def score(root, seed):
    healthy, placed, slow = [], [], []
    for number, job in enumerate(JOBS):
        folder, own = root / f"{seed}-{number}", 100 * seed + number
        trained(folder / "reference", job, own, False)
        kinds = [x for n, x in enumerate(FAULTS) if (n + seed + number) % 5 == 0]
        for kind in ("healthy", *kinds):
            planter = (
                partial(plant, kind, random.Random(f"{own}{kind}")) if kind in FAULTS else None
            )
            truth = trained(folder / kind, job, own, True, planter)
            series = opdiff.compare_series(folder / kind, folder / "reference", folder / "out")
            found = [series.first.step, module_of(series.first.op)] if series.first else None
            if truth is None:
                healthy.append(series.verdict)
            elif kind == SLOW:
                slow.append(bool(found) and found[1] == truth[1])
            else:
                placed.append(
                    bool(found) and found[1] == truth[1] and abs(found[0] - truth[0]) <= NEAR
                )
            print(
                "|", " | ".join(map(str, (" ".join(job), kind, truth, series.verdict, found))), "|"
            )
    print(f"\nHealthy pairs: {', '.join(f'{healthy.count(x)} {x}' for x in sorted(set(healthy)))}.")
    print(f"Sudden faults within {NEAR} steps and in their module: {sum(placed)} of {len(placed)}.")
    print(f"Slow faults in their module: {sum(slow)} of {len(slow)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Run | Fault | Planted | Verdict | Found |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        score(args.keep or Path(scratch), args.seed)
    print(f"Processor time: {time.process_time():.0f} s.")


if __name__ == "__main__":
    main()
