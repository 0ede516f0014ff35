"""Plants random faults in emulated real models, and counts what the diagnosis gets right.

    python -m benchmarks.diagnosis

A draw counts as a fault if its RMS error is at least 4 units of roundoff, or one element is off
by 32; other draws are drawn again. Sizes are measured here, with NumPy, against a healthy run.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import opdiff
from benchmarks import models
from benchmarks.timing import VENDOR
from opdiff.core.dtypes import BY_NAME
from opdiff.emulation.faults import KINDS
from opdiff.formats.runs import read_run

PRECISIONS = ("float16", "bfloat16")
# These are not a change to one healthy tensor, and are always faults.
UNMEASURED = ("overflow", "hidden_overflow", "underflow", "overwritten", "nan")
RIGHT_CAUSE = {"noise": "unknown"}  # nothing undoes noise


def sizes(actual, expected):
    """The RMS error and the worst element's, both relative."""
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    rms, error = np.sqrt(np.mean(expected**2)), np.abs(actual - expected)
    return np.sqrt(np.mean(error**2)) / rms, np.max(error / (np.abs(expected) + rms))


def output(folder, op):
    return read_run(folder).find(op).outputs[0].read()


def answer(folder, home, **options):
    result = opdiff.compare(folder / "npu", home / "reference", home / "graph.json", **options)
    first = result.culprits[0] if result.culprits else None
    clean = result.verdict == "agree" and all(t.status != "diverges" for t in result.tensors)
    return result, {
        "op": first and first.op,
        "cause": first and first.cause,
        "evidence": first and first.evidence,
        "culprits": [each.op for each in result.culprits],
        "clean": clean,
    }


def advisor(folder, home, result):
    """The operators of the group that the vendor's advisor names."""
    out = folder / "vendor"
    paths = ["-m", result.actual, "-g", home / "reference", "-f", home / "graph.json", "-out", out]
    subprocess.run([VENDOR, "compare", *paths, "-advisor", "-alg", "0"], capture_output=True)
    summary = (out / "advisor_summary.txt").read_text().splitlines()
    index = summary[1].partition(":")[2].strip()
    return [op.name for op in result.ops if str(op.group) == index]


def trial(folder, home, vendor):
    result, alone = answer(folder, home)
    record = {"alone": alone, "model": answer(folder, home, model=home / "model.onnx")[1]}
    return result, record | ({"advisor": advisor(folder, home, result)} if vendor else {})


def inherited_error(healthy, op):
    """The error that a healthy run has at the operator's inputs or its output."""
    producers = next(each.producers for each in healthy.ops if each.name == op)
    rows = [
        t for t in healthy.tensors if t.op == op or (t.op in producers and t.direction == "output")
    ]
    measured = [t.stats.unmasked or t.stats for t in rows if t.stats]
    return max(stats.relative_error or 0 for stats in measured) if measured else 0


def trials(name, precision, args, scratch):
    dtype, home, folder = BY_NAME[precision], scratch / "healthy", scratch / "faulty"
    vendor = args.vendor and precision == "float16"  # as installed, it cannot read bfloat16
    labels = {"network": name, "precision": precision}
    for seed in range(args.seed, args.seed + args.healthy):
        shutil.rmtree(home, ignore_errors=True)
        emulator = models.emulator(name, seed=seed, precision=dtype)
        emulator.write_run(home, mode=args.mode)
        healthy, record = trial(home, home, vendor)
        worst = max(tensor.error or 0 for tensor in healthy.tensors)
        yield labels | {"kind": None, "seed": seed, "error": worst} | record
    # Only a consumer's dumped input can show that memory was overwritten.
    kinds = [x for x in args.kinds if args.mode == "all" or x != "overwritten"]
    seed, planted_so_far = 1000 * args.seed + 7919 * len(name + precision), 0
    while planted_so_far < args.faults:
        shutil.rmtree(folder, ignore_errors=True)
        fault = emulator.draw(seed := seed + 1, kinds)
        outcome = emulator.write_dumps(folder / "npu", [fault], args.mode)
        planted, truth = outcome.planted[0], home
        error, is_small = planted.error, False
        if planted.kind not in UNMEASURED:
            error, peak = sizes(output(folder, planted.op), output(home / "npu", planted.op))
            is_small = error < inherited_error(healthy, planted.op)
            if error < 4 * dtype.roundoff and peak < 32 * dtype.roundoff:
                yield labels | {"kind": "redrawn"}
                continue
        elif not planted.is_beyond_rounding:
            yield labels | {"kind": "redrawn"}
            continue
        if outcome.emulator is not emulator:  # the fault needed a rescaled model
            truth = folder
            outcome.emulator.write_reference(truth / "reference")
            outcome.emulator.write_graph(truth / "graph.json")
            (truth / "model.onnx").write_bytes(outcome.emulator.model.proto.SerializeToString())
        planted_so_far += 1
        facts = {"seed": seed, "error": float(error), "small": bool(is_small)}
        yield labels | planted._asdict() | facts | trial(folder, truth, vendor)[1]


def share(records, test):
    hits = sum(map(bool, map(test, records)))
    return f"{hits}/{len(records)} ({hits / max(len(records), 1):.1%})"


def report(records):
    healthy = [r for r in records if r["kind"] is None]
    faults = [r for r in records if r["kind"] not in (None, "redrawn")]
    large = [r for r in faults if not r["small"]]
    kinds = Counter(r["kind"] for r in faults)
    print(f"\n{len(faults)} faults of {len(kinds)} kinds: {dict(kinds)}")
    print(f"{len(records) - len(faults) - len(healthy)} draws within rounding were drawn again.")
    for precision in dict.fromkeys(r["precision"] for r in healthy):
        worst = max(r["error"] for r in healthy if r["precision"] == precision)
        print(f"The worst tensor of a healthy {precision} run is {worst:.1%} off.")
    print()

    def right_cause(r, way):
        return r[way]["op"] == r["op"] and r[way]["cause"] == RIGHT_CAUSE.get(r["kind"], r["kind"])

    def row(title, population, test, theirs=None):
        cells = [share(population, lambda r, w=way: test(r, w)) for way in ("alone", "model")]
        advised = [r for r in population if "advisor" in r]
        print(f"| {title} | {' | '.join(cells)} | {share(advised, theirs) if theirs else ''} |")

    def located(r, way):
        return r[way]["op"] == r["op"]

    def advised(r):
        return r["op"] in r["advisor"]

    print("| | Dumps alone | With `--model` | Vendor's advisor (float16) |\n|---|---|---|---|")
    row("First culprit right, fault at least the inherited error", large, located, advised)
    row("First culprit right, all faults", faults, located, advised)
    for name in dict.fromkeys(r["network"] for r in faults):
        row(f"The same, {name}", [r for r in faults if r["network"] == name], located, advised)
    row("Cause right, all faults", faults, right_cause)
    undecided = (None, "unknown", "input")
    row(
        "Cause wrong", faults, lambda r, w: r[w]["cause"] not in undecided and not right_cause(r, w)
    )
    row("A sound operator also blamed", faults, lambda r, w: set(r[w]["culprits"]) - {r["op"]})
    row(
        "A faulty run said to agree", faults, lambda r, w: r[w]["clean"], lambda r: not r["advisor"]
    )
    row(
        "Healthy runs with a culprit or a divergence",
        healthy,
        lambda r, w: not r[w]["clean"],
        lambda r: r["advisor"],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--networks", nargs="+", default=["resnet50", "minilm", "gpt2"], choices=models.MODELS)
    add("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    add("--faults", type=int, default=35, help="for each network and precision")
    add("--healthy", type=int, default=5, help="for each network and precision; at least 1")
    add("--kinds", nargs="+", default=list(KINDS), help="plant only these")
    add("--mode", default="all", choices=("all", "output"), help="what the device dumps")
    add("--seed", type=int, default=200)
    add("--no-vendor", dest="vendor", action="store_false")
    add("--log", type=Path, help="append every trial to this file, and report on all that it holds")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        log = args.log or Path(scratch, "log")
        for name in args.networks if args.faults else ():
            for precision in args.precisions:
                for record in trials(name, precision, args, Path(scratch)):
                    with log.open("a") as file:
                        print(json.dumps(record), file=file)
        report([json.loads(line) for line in log.read_text().splitlines()])


if __name__ == "__main__":
    main()
