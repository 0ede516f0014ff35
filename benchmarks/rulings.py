"""Saves every ruling on a fixed set of runs, and lists those that a change to the judge alters.

    python -m benchmarks.rulings before.json [field emulated partial devices pytorch]
    python -m benchmarks.rulings after.json --against before.json

The runs are written once, and kept. The exit code is 1 if a ruling differs.
"""

import argparse
import importlib
import json
import random
import shutil
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import opdiff
from benchmarks import models
from benchmarks.diagnosis import foreign_runs, partial
from benchmarks.diagnosis.runtimes import RUNTIMES
from benchmarks.workloads import kept
from opdiff.core.dtypes import BY_NAME
from opdiff.emulation import demo_network
from opdiff.emulation.emulator import Emulator

SHARED = Path(__file__).resolve().parents[2] / "shared"
FAULTS = 40  # for each precision and mode of dump
SETTINGS = list(product(("float16", "bfloat16"), ("all", "output")))


def both_ways(name, actual, reference, graph, model):
    yield f"{name}, alone", opdiff.compare(actual, reference, graph, jobs=1, use_model=False)
    yield f"{name}, model", opdiff.compare(actual, reference, graph, jobs=1, model=model)


@kept
def field_case(folder, name, side):
    sys.path.append(str(SHARED / "cases" / "field"))
    importlib.import_module(name).build(folder / "run", side == "faulty")


def field():
    names = {x.stem for x in (SHARED / "cases" / "field").glob("*.py")} - {"harness", "run"}
    for name, side in product(sorted(names), ("faulty", "healthy")):
        run = field_case(name, side) / "run"
        files = (run / x for x in ("npu", "ref", "graph.json", "model.onnx"))
        yield from both_ways(f"{name} {side}", *files)


@kept
def demo_runs(folder, precision, mode):
    feeds = {demo_network.INPUT: demo_network.picture()}
    emulator = Emulator(demo_network.network(), feeds, BY_NAME[precision])
    emulator.write_run(folder / "healthy", mode=mode)
    for seed in range(FAULTS):
        fault = emulator.draw(seed)
        run = folder / f"{seed} {fault.kind} in {fault.op}"
        emulator.write_run(run, [fault], mode=mode)
    for run in sorted(folder.iterdir()):
        partial.select(run, run / "part", random.Random(run.name), with_last=True)


def emulated(dumps="npu"):
    for setting in SETTINGS:
        for run in sorted(demo_runs(*setting).iterdir()):
            files = (run / x for x in (dumps, "reference", "graph.json", "model.onnx"))
            yield from both_ways(" ".join((*setting, run.name)), *files)


def partial_dumps():
    return emulated("part/npu")


def devices():
    for name, device in product(("minilm", "resnet50"), RUNTIMES):
        reference = foreign_runs.captured(name) / "reference"
        faulty = (foreign_runs.faulty(name, device, number) for number in range(2))
        for run in (foreign_runs.healthy(name, device), *faulty):
            yield from both_ways(run.name, run / "dump", reference, None, models.model_path(name))


@kept
def accelerator(folder, name):
    shutil.unpack_archive(SHARED / "data" / "accelerator" / f"{name}.tar.xz", folder)


def pytorch():
    from benchmarks.pytorch_zoo import compared

    for archive in sorted((SHARED / "data" / "accelerator").iterdir()):
        name = archive.name.partition(".")[0]
        folder = accelerator(name) / name
        for run, fault in json.loads((folder / "truth.json").read_text())["faults"].items():
            for way, result, _ in compared(folder, run, fault) if (folder / run).is_dir() else ():
                yield f"{name} {run}, {way}", result


SECTIONS = {
    "field": field,
    "emulated": emulated,
    "partial": partial_dumps,
    "devices": devices,
    "pytorch": pytorch,
}


def rulings(result):
    return {
        "verdict": result.verdict,
        "culprits": [f"{x.op}: {x.cause}" for x in result.culprits],
        "excused": [f"{x.op}: {x.cause}" for x in result.excused],
        "operators": {x.name: f"{x.state} {x.check} {x.basis}" for x in result.ops},
        "tensors": {x.name: x.status for x in result.tensors},
    }


def changes(before, after):
    for key, old in before.items():
        if isinstance(old, dict):
            moves = Counter((was, after[key].get(name)) for name, was in old.items())
            yield from (f"{n} {key}: {a} -> {b}" for (a, b), n in moves.items() if a != b)
        elif old != after[key]:
            yield f"{key}: {old} -> {after[key]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--against", type=Path, help="a file that was saved before")
    args = parser.parse_args()
    sys.dont_write_bytecode = True
    found = {
        f"{section}: {name}": rulings(result)
        for section in args.sections or SECTIONS
        for name, result in SECTIONS[section]()
    }
    args.file.write_text(json.dumps(found))
    earlier = json.loads(args.against.read_text()) if args.against else {}
    changed = [name for name in found if earlier.get(name, found[name]) != found[name]]
    for name in changed:
        print(name, *changes(earlier[name], found[name]), sep="\n    ")
    operators = sum(len(each["operators"]) for each in found.values())
    print(f"{len(found)} comparisons of {operators} operators. {len(changed)} changed.")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
