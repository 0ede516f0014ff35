"""Scores opdiff on the bugs of real runtimes. Each is installed once, into the user's cache folder.

python -m benchmarks.runtimes [SECTION...]

A section is a module with the `STATES` of the runs that it takes, `trial(case, scratch)`, which
gives a dict, and `report(records)`.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.runtimes import explaining, fixing, locating
from benchmarks.runtimes.cases import GRAPHS, PRETRAINED, cases
from benchmarks.runtimes.workers import RELEASES

SECTIONS = {"locating": locating, "explaining": explaining, "fix": fixing}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    add("--seed", type=int, default=0)
    add("--runtimes", nargs="+", default=list(RELEASES), choices=RELEASES)
    add("--graphs", nargs="*", type=int, default=range(GRAPHS), help="their numbers, or none")
    add("--pretrained", nargs="*", default=PRETRAINED, choices=PRETRAINED, help="or none")
    add("--only-wrong", action="store_true", help="leave out the other runs")
    add("--list", action="store_true", help="print the truth, and ask opdiff nothing")
    add("--log", type=Path, help="append every trial to this file")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}; choose from {', '.join(SECTIONS)}")
    return args


def _trials(name, chosen, log):
    for case in chosen:
        if case.state not in SECTIONS[name].STATES:
            continue
        known = {k: v for k, v in case._asdict().items() if k not in ("model", "inputs", "why")}
        with tempfile.TemporaryDirectory() as scratch:
            record = known | SECTIONS[name].trial(case, Path(scratch))
        if log:
            with log.open("a") as file:
                print(json.dumps({"section": name} | record), file=file)
        yield record


def main():
    args = arguments()
    chosen = list(cases(args.seed, args.runtimes, args.graphs, args.pretrained))
    print(", ".join(f"{n} {state}" for state, n in Counter(x.state for x in chosen).items()))
    chosen = [case for case in chosen if case.state == "wrong" or not args.only_wrong]
    if args.list:
        for case in chosen:
            print(case.name, case.runtime, case.state, case.error, *case.guilty, repr(case.why))
        return
    for name in args.sections or SECTIONS:
        SECTIONS[name].report(list(_trials(name, chosen, args.log)))


if __name__ == "__main__":
    main()
