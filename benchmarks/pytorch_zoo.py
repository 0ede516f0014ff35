"""How often each way is right on the networks of ../shared/tools/zoo.py.

    python -m benchmarks.pytorch_zoo recorded [NETWORK...]     # the recordings from an H200
    python -m benchmarks.pytorch_zoo fresh [NETWORK...] [--device cuda] [--seed 2]

A faulty run is right only if every culprit lies in the faulty module. zoo.py plants its faults in
Python code, which `check` cannot see by design, so `check` gets the same faults in a kernel.
"""

import argparse
import copy
import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opdiff

SHARED = Path(__file__).resolve().parents[2] / "shared"
PRODUCTS = ("aten.mm", "aten.addmm", "aten.convolution")
sys.dont_write_bytecode = True
sys.path.append(str(SHARED / "tools"))
import zoo  # noqa: E402


class FaultyProducts(TorchDispatchMode):
    def __init__(self, kind):
        super().__init__()
        self.kernel = SimpleNamespace(forward=lambda result: result)
        if kind:
            zoo.plant(self.kernel, "scale" if kind == "gradient" else kind)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return self.kernel.forward(result) if str(function.overloadpacket) in PRODUCTS else result


def compared(folder, run, fault):
    model, batch = zoo.load(folder)
    trains, reference = run.startswith("train"), folder / f"{run[:5]}-cpu"
    if not reference.exists():
        zoo.record(model, batch, reference, "cpu", "fp32", trains)
    replayed = {"model": model, "step": lambda model: zoo.step(model, batch, trains)}
    for way, given in (("two recordings", {}), ("with the model", replayed)):
        result = opdiff.compare(folder / run, reference, jobs=1, **given)
        yield way, result, all(x.op.startswith(f"model.{fault}.") for x in result.culprits)


def checked(folder, run, device):
    (model, batch), (work, mode, *kind) = zoo.load(folder), run.split("-")
    model = copy.deepcopy(model).to(device, zoo.DTYPES.get(mode, torch.float32))
    autocast = torch.autocast(device, zoo.AUTOCASTS.get(mode), enabled=mode in zoo.AUTOCASTS)
    with (
        FaultyProducts(kind and kind[0]),
        opdiff.check(folder / "check", calls=1) as found,
        autocast,
    ):
        zoo.step(model, batch, work == "train")
    return "check", found.result, all(x.op_type in PRODUCTS for x in found.result.culprits)


def judged(name, options):
    folder = Path(options.keep) / name
    if options.source == "recorded":
        shutil.unpack_archive(SHARED / "data" / "accelerator" / f"{name}.tar.xz", options.keep)
    else:
        zoo.study(name, options, zoo.networks)
    for run, fault in json.loads((folder / "truth.json").read_text())["faults"].items():
        if any((folder / run).glob("*")):  # a device may lack a dtype for some layer
            ways = [*compared(folder, run, fault)]
            ways += [checked(folder, run, options.device)] if options.source == "fresh" else []
            for way, result, is_in_place in ways:
                is_right = result.verdict == ("diverge" if fault else "agree") and is_in_place
                if not is_right:
                    print(name, run, fault, way, result.summary, flush=True)
                yield way, "faulty" if fault else "healthy", is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=("recorded", "fresh"))
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    for flag, default in {"steps": 400, "width": 256, "depth": 12, "batch": 4, "seed": 2}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options, counts = parser.parse_args(), Counter()
    names = [x for x in zoo.networks(8, 1) if x != "unet" or options.source == "fresh"]
    with tempfile.TemporaryDirectory() as options.keep:
        for name in options.names or names:
            counts.update(judged(name, options))
    for way, kind in sorted({key[:2] for key in counts}):
        right, wrong = counts[way, kind, True], counts[way, kind, False]
        print(f"{way}, {kind}: {right} of {right + wrong}")


if __name__ == "__main__":
    main()
