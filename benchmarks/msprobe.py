"""opdiff against `msprobe compare`, on statistics that the real msprobe dumped.

python -m benchmarks.msprobe [faults] [speed] [--seeds N...] [--model NAME] [--entries N]
"""

from __future__ import annotations

import argparse
import csv
import json
import random
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import opdiff
from benchmarks import msprobe_dumps as dumps
from benchmarks.msprobe_dumps import FAULTS, MODELS, TEXTS, Job
from benchmarks.timing import MIB, timed
from benchmarks.workloads import SCRATCH
from opdiff.core.calls import parsed_name

ROOT = SCRATCH / "msprobe"
DTYPES = ("bfloat16", "float32")
_NUMBER = re.compile(r"\d+(?=(\.forward|\.backward)?$)")


def index(folder: Path) -> Path:
    return next(folder.glob("step0/*/dump.json"))


def pairs(seed: int, model: str) -> list[tuple[Job, Job]]:
    """Healthy runs at both levels, also against float32; and each fault in a random layer."""
    layers, text, found = random.Random(seed), seed % len(TEXTS), []
    depth = MODELS[model].layers
    for dtype in DTYPES:
        healthy = [
            Job(model, dtype, "L0", text, "healthy"),
            Job(model, dtype, "mix", (text + 1) % len(TEXTS), "healthy"),
        ]
        faulty = [Job(model, dtype, "L0", text, kind, layers.randrange(depth)) for kind in FAULTS]
        found += [(x, x._replace(kind="reference", layer=0)) for x in (*healthy, *faulty)]
        if dtype != "float32":
            found += [(x, x._replace(kind="reference", dtype="float32")) for x in healthy]
    return found


def is_right(job: Job, name: str | None) -> bool:
    """Rolled rows change no statistic of their own module, so the code that reads them counts."""
    module = parsed_name(re.sub(r"\.parameters$", ".forward", name or ""))[0]
    return module == (job.module.rpartition(".")[0] if job.kind == "rows_rolled" else job.module)


def by_opdiff(actual: Path, reference: Path) -> tuple[str, str | None]:
    result = opdiff.compare(actual, reference)
    return result.verdict, result.culprits[0].op if result.culprits else None


def by_msprobe(actual: Path, reference: Path) -> tuple[str, str | None]:
    """Its first row that is marked as an error or a warning."""
    from msprobe.msprobe import main

    out = actual / f"against-{reference.name}"
    if not any(out.glob("*.csv")):
        sys.argv = ["msprobe", *_msprobe_flags(actual, reference), str(out)]
        dumps.forked(main, ROOT / "log")
    with next(out.glob("*.csv")).open(encoding="utf-8-sig") as file:
        flagged = (x for x in csv.DictReader(file) if x["Result"].lower() in ("error", "warning"))
        first = next((row["NPU Name"] for row in flagged), None)
    return "diverge" if first else "agree", first


def _msprobe_flags(actual: Path, reference: Path) -> list[str]:
    return ["compare", "-tp", str(index(actual)), "-gp", str(index(reference)), "-o"]


def score(seeds: list[int], model: str, tools: list[str]) -> None:
    chosen = list(dict.fromkeys(pair for seed in seeds for pair in pairs(seed, model)))
    dumps.make(list(dict.fromkeys(job for pair in chosen for job in pair)), ROOT)
    for tool in tools:
        ask = by_opdiff if tool == "opdiff" else by_msprobe
        counts: dict[tuple[str, str], Counter[str]] = {}
        for job, reference in chosen:
            verdict, first = ask(ROOT / job.name, ROOT / reference.name)
            is_fault = job.kind in FAULTS
            if is_fault and verdict == "diverge":
                verdict = "right module" if is_right(job, first) else "other module"
            group = job.dtype, "faults" if is_fault else "healthy"
            counts.setdefault(group, Counter())[verdict] += 1
            print(f"  {tool} {job.name} against {reference.dtype}: {verdict} {first or ''}")
        for group, count in counts.items():
            print(tool, *group, dict(count))


def repeated(source: Path, folder: Path, entries: int) -> None:
    """A real step, as if it ran again and again with other values, up to `entries` calls."""
    home = index(source).parent
    document, nesting, stacks = (
        json.loads((home / f"{name}.json").read_text()) for name in ("dump", "construct", "stack")
    )
    text, calls = json.dumps(document["data"]), dict[str, Any]()
    parents, lines = {}, {key: [[], frames] for key, (_, frames) in stacks.items()}
    for turn in range(-(-entries // len(document["data"]))):
        name = partial(_renumbered, turn)
        again = json.loads(text, object_hook=partial(_scaled, 1 + turn / 1024))
        calls |= {name(key): call for key, call in list(again.items())[: entries - len(calls)]}
        parents |= {name(key): parent and name(parent) for key, parent in nesting.items()}
        for key, (names, _) in stacks.items():
            lines[key][0] += map(name, names)
    (home := folder / "step0" / "rank0").mkdir(parents=True)
    files = {"dump": document | {"data": calls}, "construct": parents, "stack": lines}
    for stem, content in files.items():
        (home / f"{stem}.json").write_text(json.dumps(content, indent=1))


def _renumbered(turn: int, key: str) -> str:
    step = 1 if key.startswith("Module.") else 10_000
    return _NUMBER.sub(lambda number: str(int(number[0]) + turn * step), key, 1)


def _scaled(factor: float, entry: dict[str, Any]) -> dict[str, Any]:
    if entry.get("Norm"):
        entry |= {key: entry[key] * factor for key in ("Max", "Min", "Mean", "Norm")}
    return entry


def time_tools(entries: int, dtype: str, tools: list[str]) -> None:
    jobs = [Job("smollm2", dtype, "mix", 2, kind) for kind in ("healthy", "reference")]
    dumps.make(jobs, ROOT)
    actual, reference = folders = [ROOT / f"{job.name}-times-{entries}" for job in jobs]
    for job, folder in zip(jobs, folders, strict=True):
        if not folder.exists():
            repeated(ROOT / job.name, folder, entries)
    commands: dict[str, list[Any]] = {
        "opdiff": [
            sys.executable,
            "-m",
            "opdiff",
            "compare",
            "-m",
            actual,
            "-g",
            reference,
            "-out",
        ],
        "msprobe": ["msprobe", *_msprobe_flags(actual, reference)],
    }
    for tool in tools:
        seconds, peak, busy = timed(*commands[tool], "{out}", codes=(0, 2))
        print(
            f"{tool}, {entries:,} entries in {dtype}: {seconds:.1f} s, "
            f"{busy:.1f} s of processor time, {peak / MIB:,.0f} MiB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["faults", "speed"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--tools", nargs="+", default=["opdiff", "msprobe"])
    args = parser.parse_args()
    ROOT.mkdir(parents=True, exist_ok=True)
    if "faults" in args.parts:
        score(args.seeds, args.model, args.tools)
    if "speed" in args.parts:
        time_tools(args.entries, args.dtype, args.tools)


if __name__ == "__main__":
    main()
