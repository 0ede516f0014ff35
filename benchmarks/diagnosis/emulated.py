"""One random fault to a run, in real models on our emulator.

A draw counts as a fault if its RMS error is at least 4 units of roundoff, or one element is off
by 32; other draws are drawn again. Sizes are measured here, with NumPy, against a healthy run.
"""

import shutil
import subprocess
from collections import Counter
from itertools import count, product

from benchmarks import models
from benchmarks.diagnosis import scoring, truth
from benchmarks.diagnosis.scoring import share
from benchmarks.timing import VENDOR
from opdiff.core.dtypes import BY_NAME
from opdiff.formats.runs import read_run

NETWORKS = ("resnet50", "minilm", "gpt2", "resnet50_tf", "resnet50_caffe")
# These are not a change to one healthy tensor, and are always faults.
UNMEASURED = ("overflow", "hidden_overflow", "underflow", "overwritten", "nan")
RIGHT_CAUSE = {"noise": "unknown"}  # nothing undoes noise


def output(folder, op):
    return read_run(folder).find(op).outputs[0].read()


def advisor(folder, home, result):
    """The operators of the group that the vendor's advisor names."""
    out = folder / "vendor"
    paths = ["-m", result.actual, "-g", home / "reference", "-f", home / "graph.json", "-out", out]
    subprocess.run([VENDOR, "compare", *paths, "-advisor", "-alg", "0"], capture_output=True)
    summary = (out / "advisor_summary.txt").read_text().splitlines()
    index = summary[1].partition(":")[2].strip()
    return [op.name for op in result.ops if str(op.group) == index]


def trial(network, folder, home, vendor=False):
    paths = folder / "npu", home / "reference", home / "graph.json"
    copy = home / "model.onnx"  # only an ONNX model is copied, as it may be rescaled
    model = copy if copy.exists() else models.model_path(network)
    result, record = scoring.answers(*paths, model=model)
    return result, record | ({"advisor": advisor(folder, home, result)} if vendor else {})


def inherited_error(healthy, op):
    """The error that a healthy run has at the operator's inputs or its output."""
    producers = next(each.producers for each in healthy.ops if each.name == op)
    rows = [
        t for t in healthy.tensors if t.op == op or (t.op in producers and t.direction == "output")
    ]
    measured = [t.stats.unmasked or t.stats for t in rows if t.stats]
    return max(stats.relative_error or 0 for stats in measured) if measured else 0


def draws(emulator, labels, args):
    """Endless random faults."""
    # Only a consumer's dumped input can show that memory was overwritten.
    kinds = [x for x in args.kinds if args.mode == "all" or x != "overwritten"]
    first = 1000 * args.seed + 7919 * len(labels["network"] + labels["precision"]) + 1
    return (emulator.draw(seed, kinds) for seed in count(first))


def plant(emulator, faults, folder, mode):
    shutil.rmtree(folder, ignore_errors=True)
    return emulator.write_dumps(folder / "npu", faults, mode)


def fault_size(outcome, folder, home):
    """The error of the run's one fault, or None if that is within rounding."""
    planted = outcome.planted[0]
    if planted.kind in UNMEASURED:
        return planted.error if planted.is_beyond_rounding else None
    error, peak = truth.sizes(output(folder, planted.op), output(home / "npu", planted.op))
    is_fault = truth.is_beyond_rounding(error, peak, outcome.emulator.precision)
    return float(error) if is_fault else None


def reference_for(outcome, emulator, folder, home):
    """The folder of the reference, graph and model. Some faults need a rescaled model."""
    if outcome.emulator is emulator:
        return home
    outcome.emulator.write_reference(folder / "reference")
    outcome.emulator.write_graph(folder / "graph.json")
    (folder / "model.onnx").write_bytes(outcome.emulator.model.proto.SerializeToString())
    return folder


def write_healthy(labels, seed, home, mode):
    shutil.rmtree(home, ignore_errors=True)
    precision = BY_NAME[labels["precision"]]
    emulator = models.emulator(labels["network"], seed=seed, precision=precision)
    emulator.write_run(home, mode=mode)
    return emulator


def settings(args):
    for name, precision in product(args.networks or NETWORKS, args.precisions):
        yield {"network": name, "precision": precision}


def trials(args, scratch):
    home, folder = scratch / "healthy", scratch / "faulty"
    for labels in settings(args):
        # As installed, the vendor's tool cannot read bfloat16.
        vendor = args.vendor and labels["precision"] == "float16"
        for seed in range(args.seed, args.seed + args.healthy):
            emulator = write_healthy(labels, seed, home, args.mode)
            healthy, record = trial(labels["network"], home, home, vendor)
            worst = max(tensor.error or 0 for tensor in healthy.tensors)
            yield labels | {"kind": None, "seed": seed, "error": worst} | record
        faults, remaining = draws(emulator, labels, args), args.faults
        while remaining:
            outcome = plant(emulator, [fault := next(faults)], folder, args.mode)
            if (error := fault_size(outcome, folder, home)) is None:
                yield labels | {"kind": "redrawn"}
                continue
            planted, remaining = outcome.planted[0], remaining - 1
            small = planted.kind not in UNMEASURED and error < inherited_error(healthy, planted.op)
            facts = {"seed": fault.seed, "error": error, "small": bool(small)}
            reference = reference_for(outcome, emulator, folder, home)
            record = trial(labels["network"], folder, reference, vendor)[1]
            yield labels | planted._asdict() | facts | record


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

    def right_cause(r, way):
        return r[way]["op"] == r["op"] and r[way]["cause"] == RIGHT_CAUSE.get(r["kind"], r["kind"])

    def row(title, population, test, theirs=None):
        advised = [r for r in population if "advisor" in r]
        scoring.row(title, population, test, share(advised, theirs) if theirs else "")

    def located(r, way):
        return r[way]["op"] == r["op"]

    def advised(r):
        return r["op"] in r["advisor"]

    scoring.heading("Vendor's advisor (float16)")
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
