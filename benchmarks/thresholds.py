"""Double and halve each constant that decides a verdict, and show that a test then fails.

    python -m benchmarks.thresholds [CONSTANT...] [--tests FILE...]

All of them take long, so name those that you changed.
Each change is made in the memory of one process, so no file is edited. The exit code is 1 if the
tests pass in spite of a change.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from opdiff.core import thresholds

ROOT = Path(__file__).resolve().parents[1]
TESTS = sorted(map(str, ROOT.glob("tests/**/test_thresholds*.py")))
# The change comes before any other import, which might compute something from the constant.
CHILD = """
import sys
from opdiff.core import thresholds
vars(thresholds).update({changes!r})
import pytest
sys.exit(pytest.main(["-qx", "--tb=no", "-rf", "-p", "no:cacheprovider", *{tests!r}]))
"""


def first_failure(changes: dict[str, float], tests: list[str]) -> str | None:
    done = subprocess.run(
        [sys.executable, "-c", CHILD.format(changes=changes, tests=tests)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode == 0:
        return None
    if not (failed := re.search(r"^FAILED \S+\[(\S+)\]", done.stdout, re.MULTILINE)):
        sys.exit(f"The tests could not run.\n{done.stdout}{done.stderr}")
    return failed[1]


def main() -> int:
    known = {name: value for name, value in vars(thresholds).items() if name.isupper()}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="CONSTANT", help="by default, all")
    parser.add_argument("--tests", nargs="+", default=TESTS, help="by default, test_thresholds*.py")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"core/thresholds.py has no {', '.join(unknown)}")
    if failure := first_failure({}, args.tests):
        sys.exit(f"{failure} fails with no change. Run pytest {' '.join(args.tests)}")
    constants = {name: known[name] for name in args.names or known}
    survivors = 0
    print("| Constant | Value | Doubled, this fails | Halved, this fails |\n|---|---|---|---|")
    for name, value in constants.items():
        changed = (type(value)(value * factor) for factor in (2, 0.5))
        failures = [first_failure({name: each}, args.tests) for each in changed]
        survivors += failures.count(None)
        cells = " | ".join(failure or "NOTHING" for failure in failures)
        print(f"| {name} | {value:g} | {cells} |", flush=True)
    print(f"\n{survivors} of {2 * len(constants)} changes fail no test.")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
