"""Many steps and ranks of tiny healthy runs: CPU time, and what is written.

python -m benchmarks.series FOLDER [STEPS [OPERATORS]]
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from opdiff.core.tensor import Tensor
from opdiff.formats.names import dump_name
from opdiff.formats.v2 import write_dump

RANKS = 8


def write_trees(root, steps, operators):
    """The sides differ by rounding, so that no pair is the same bytes."""
    for step, rank in np.ndindex(steps, RANKS):
        values = np.random.default_rng([step, rank]).normal(size=(operators, 64))
        for side, scale in (("actual", 1 + 2e-4), ("reference", 1)):
            folder = root / side / f"20270101000000/{rank}/net/1/{step}"
            folder.mkdir(parents=True)
            for task, row in enumerate((values * scale).astype(np.float16)):
                name = dump_name("Mul", f"op{task}", task, 1_700_000_000_000_000 + task)
                write_dump(folder / name, f"op{task}", [], [Tensor.of(row)])


def main(folder, steps=2000, operators=1):
    root = Path(folder, f"series-{steps}-{operators}")
    if not root.exists():
        write_trees(root, int(steps), int(operators))
    shutil.rmtree(out := root / "out", ignore_errors=True)
    command = [sys.executable, "-m", "opdiff", "compare", "-out", out]
    for label in ("first run", "resumed"):
        before = os.times()
        subprocess.run([*command, "-m", root / "actual", "-g", root / "reference"], check=True)
        user, system = np.subtract(os.times(), before)[2:4]
        sizes = [path.lstat() for path in out.rglob("*")]
        print(
            f"{label}: {user:.1f} s user, {system:.1f} s system;",
            f"{sum(x.st_blocks for x in sizes) * 512 / 1e6:.0f} MB on disk",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
