"""Ten healthy pairs of runs of 300 steps, and each kind of fault in both networks.

    python -m benchmarks.drift [--seed N] [--keep FOLDER]

With --keep, runs that the folder already holds are only compared again.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import torch
from torch import nn

import opdiff
from benchmarks.drift.faults import FAULTS, FIXED, OF_WEIGHTS, SLOW, Clock
from benchmarks.drift.training import STEPS, Job, train

JOBS = [
    *(Job("transformer", "Trainer", x) for x in ("bfloat16", "float32")),
    *(Job("transformer", "plain", x) for x in ("bfloat16", "float16", "float32")),
    *(Job("cnn", "Trainer", x) for x in ("bfloat16", "float32")),
    *(Job("cnn", "plain", x) for x in ("bfloat16", "float16", "float32")),
]
NEAR = 5  # steps


def plant(kind, is_product, chance, model, optimiser):
    """In a linear layer or a convolution, or else in a norm or an activation."""
    start = chance.randrange(10, STEPS - 50)
    names = {x: name for name, x in model.named_modules(prefix="model")}
    layers = [x for x in names if isinstance(x, nn.Linear | nn.Conv2d)][1:]
    if not is_product:
        words = ("Norm",) if kind in OF_WEIGHTS else ("Norm", "ReLU", "SiLU")
        layers = [x for x in names if any(word in type(x).__name__ for word in words)]
    module = FAULTS[kind](model, optimiser, chance.choice(layers), Clock(model, start))
    return start, names[module]


def trained(folder, job, seed, is_device, planter=None):
    if not (truth := folder / "truth.json").exists():
        truth.write_text(json.dumps(train(job, seed, folder, is_device, planter)))
    return json.loads(truth.read_text())


def module_of(name):
    return name.removesuffix(".weight").removesuffix(".bias")


def judged(folder, name, job, seed, planter=None):
    """What was planted, what was found, and the verdict."""
    truth = trained(folder / name, job, seed, True, planter)
    series = opdiff.compare_series(folder / name, folder / "reference", folder / "out")
    found = [series.first.step, module_of(series.first.op)] if series.first else None
    print("|", " | ".join(map(str, (" ".join(job), name, truth, series.verdict, found))), "|")
    return truth, found, series.verdict


def score(root, seed):
    healthy, placed = Counter(), defaultdict(list)
    for number, job in enumerate(JOBS):
        folder, own = root / f"{seed}-{number}", 100 * seed + number
        trained(folder / "reference", job, own, False)
        healthy[judged(folder, "healthy", job, own)[2]] += 1
        kinds = [x for n, x in enumerate(FAULTS) if (n + seed + number) % 5 == 0]
        cases = [(x, True) for x in kinds] + [(x, False) for x in kinds if x not in FIXED]
        for kind, is_product in cases:
            where = "" if is_product else " in a norm or an activation"
            planter = partial(plant, kind, is_product, random.Random(f"{own}{kind}{where}"))
            (step, module), found, _ = judged(folder, kind + where, job, own, planter)
            is_near = bool(found) and (kind == SLOW or abs(found[0] - step) <= NEAR)
            title = f"{'Slow' if kind == SLOW else 'Sudden'} faults{where}"
            placed[title].append(is_near and found[1] == module)
    print(f"\nHealthy pairs: {', '.join(f'{n} {verdict}' for verdict, n in healthy.items())}.")
    print(f"Put in their module, and within {NEAR} steps if they are sudden:")
    for title, each in sorted(placed.items()):
        print(f"{title}: {sum(each)} of {len(each)}.")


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
