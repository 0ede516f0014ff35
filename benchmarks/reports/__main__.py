"""Does opdiff name the cause of a faulty kernel?

    python -m benchmarks.reports ROUND [NAME...]

Each case names its report. The faulty kernel is model-written, from that report, and so are the
causes that count as right. `unknown` is neither right nor misleading; any other cause misleads.
"""

import argparse
import tempfile
from collections import Counter
from importlib import import_module
from pathlib import Path

from benchmarks.reports.rebuilding import compared, write

ROUNDS = ("first_round", "second_round", "third_round", "invented")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("round", choices=ROUNDS)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    cases = import_module(f"benchmarks.reports.{args.round}").CASES
    totals = {False: Counter(), True: Counter()}
    for name in args.names or cases:
        with tempfile.TemporaryDirectory() as scratch:
            op = write(cases[name], folder := Path(scratch))
            for with_model, total in totals.items():
                result, twin = (compared(folder / x, with_model) for x in ("faulty", "healthy"))
                first = next(iter(result.culprits), None)
                cause = first and first.cause
                mark = "right" if cause in cases[name].right else "misleads"
                mark = "unknown" if cause == "unknown" else mark if cause else "missed"
                total[mark] += 1
                total["right operator"] += bool(first and first.op == op)
                total["twin agrees"] += twin.verdict == "agree"
                said = first.evidence if first else result.summary
                print(f"{name:40}{'model' if with_model else 'dumps':7}{mark:10}{cause}: {said}")
    for with_model, total in totals.items():
        print("With the model:" if with_model else "Dumps alone:", dict(sorted(total.items())))


if __name__ == "__main__":
    main()
