"""What record, check and replay cost on one training step of SmolLM2-135M, beside msprobe.

    python -m benchmarks.pytorch [WAY...] [--tokens 128] [--dtype bfloat16]

Each way runs in a process of its own, on one thread, after one step of warming up. The time is the
processor's, user and system. msprobe's ways need mindstudio-probe; L0 dumps modules, as record
does, and L1, its default, dumps functions.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAYS = ("plain", "record", "replay", "check", "msprobe-L0", "msprobe-L1")


def size_of(folder):
    total = 0
    for path in Path(folder).rglob("*"):
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            continue
    return total


def measured(way, options):
    import torch
    from transformers import AutoModelForCausalLM

    import opdiff

    torch.set_num_threads(1)
    dtype = torch.float32 if way == "replay" else getattr(torch, options.dtype)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    seeded = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, options.tokens), generator=seeded)
    folder = Path(options.scratch) / way
    folder.mkdir(0o750)
    tempfile.tempdir = str(folder)

    def step(model):
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    def record():
        with opdiff.record(model, folder):
            step(model)

    def replay():
        return opdiff.compare(folder.with_name("record"), model=model, step=step, jobs=1).verdict

    def check():
        with opdiff.check() as run:
            step(model)
        return run.result.verdict

    def dump():
        debugger.start(model=model)
        step(model)
        debugger.stop()
        debugger.step()

    if way.startswith("msprobe"):
        from msprobe.pytorch import PrecisionDebugger

        debugger = PrecisionDebugger(task="tensor", dump_path=str(folder), level=way[-2:])
    step(model)
    model.zero_grad()
    ways = {"plain": lambda: step(model), "record": record, "replay": replay, "check": check}
    sizes, done = [0], threading.Event()

    def watch():  # replay removes its files before it returns
        while way == "replay" and not done.wait(5):
            sizes.append(size_of(folder))

    threading.Thread(target=watch).start()
    start = time.process_time()
    try:
        verdict = ways.get(way, dump)()
    finally:
        done.set()
    seconds = time.process_time() - start
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return [seconds, memory, max(*sizes, size_of(folder)), verdict or ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=WAYS)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--scratch", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scratch:
        figures = measured(options.ways[0], options)
        Path(options.scratch, "figures.json").write_text(json.dumps(figures))
        return
    print("| Way | Seconds | Peak memory, MiB | Disk, MiB | Verdict |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for way in options.ways:
            flags = [
                f"--tokens={options.tokens}",
                f"--dtype={options.dtype}",
                f"--scratch={scratch}",
            ]
            command = [sys.executable, "-m", "benchmarks.pytorch", way, *flags]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds, memory, disk, verdict = json.loads(Path(scratch, "figures.json").read_text())
            print(
                f"| {way} | {seconds:.1f} | {memory >> 20} | {disk >> 20} | {verdict} |", flush=True
            )
            if way != "record":  # replay reads that one
                shutil.rmtree(os.path.join(scratch, way))


if __name__ == "__main__":
    main()
