"""Counts what the diagnosis gets right, on runs whose faults are known.

python -m benchmarks.diagnosis [emulated] [pairs] [partial] [devices] [quantised]
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import models
from benchmarks.diagnosis import devices, emulated, pairs, partial, quantised
from benchmarks.diagnosis.runtimes import RUNTIMES
from opdiff.emulation.faults import KINDS

SECTIONS = {
    each.__name__.rpartition(".")[2]: each
    for each in (emulated, pairs, partial, devices, quantised)
}
PRECISIONS = ("float16", "bfloat16")


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    add(
        "--networks",
        nargs="+",
        choices=models.EMULATED,
        help="by default a few emulated, all on devices",
    )
    add("--log", type=Path, help="append every trial to this file, and report on all that it holds")
    add("--report-only", action="store_true", help="run nothing, and report on --log")
    add = parser.add_argument_group("the emulated sections").add_argument
    add("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    add("--faults", type=int, default=35, help="for each network and precision")
    add("--healthy", type=int, default=5, help="for each network and precision; at least 1")
    add("--pairs", type=int, default=10, help="for each network and precision")
    add("--selections", type=int, default=20, help="of each healthy run, for partial")
    add("--kinds", nargs="+", default=list(KINDS), help="plant only these")
    add("--mode", default="all", choices=("all", "output"), help="what the device dumps")
    add("--seed", type=int, default=200)
    add("--no-vendor", dest="vendor", action="store_false")
    add = parser.add_argument_group("devices").add_argument
    add("--devices", nargs="+", default=list(RUNTIMES), choices=RUNTIMES)
    add("--device-faults", type=int, default=2, help="for each network and device")
    add("--device-seed", type=int, default=0, help="the number of the first fault")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}; choose from {', '.join(SECTIONS)}")
    foreign = set(args.networks or ()) - set(models.MODELS)
    if foreign and "devices" in (args.sections or SECTIONS):
        parser.error(f"the section devices needs ONNX models, and {foreign.pop()} is not one")
    if (
        args.healthy < 1
        or min(args.faults, args.pairs, args.selections) < 0
        or min(args.device_faults, args.device_seed) < 0
    ):
        parser.error("--healthy must be at least 1, and other counts at least 0")
    if args.report_only and not (args.log and args.log.is_file()):
        parser.error("--report-only needs the --log of an earlier run")
    return args


def main():
    args = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        log = args.log or Path(scratch, "log")
        log.touch()
        for name in args.sections or SECTIONS:
            for record in () if args.report_only else SECTIONS[name].trials(args, Path(scratch)):
                with log.open("a") as file:
                    print(json.dumps({"section": name} | record), file=file)
            records = map(json.loads, log.read_text().splitlines())
            SECTIONS[name].report([r for r in records if r["section"] == name])


if __name__ == "__main__":
    main()
