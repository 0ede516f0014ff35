"""Two random faults to a run, at different operators, on our emulator.

Each is beyond rounding when planted alone, and still changes its operator's result beside the
other. A fault has no effect where the other has left only NaN or zeros, so such pairs are drawn
again.
"""

import math

from benchmarks.diagnosis import emulated, scoring


def trials(args, scratch):
    home, folder = scratch / "healthy", scratch / "faulty"
    for labels in emulated.settings(args):
        emulator = emulated.write_healthy(labels, args.seed, home, args.mode)
        faults = _beyond_rounding(emulator, labels, args, folder, home)
        remaining = args.pairs
        while remaining:
            first, second = next(faults), next(faults)
            if first.op == second.op:
                continue
            outcome = emulated.plant(emulator, [first, second], folder, args.mode)
            if len({each.op for each in outcome.planted if _shows(each)}) < 2:
                yield labels | {"faults": []}
                continue
            remaining -= 1
            facts = {
                "faults": [each._asdict() for each in outcome.planted],
                "seeds": [first.seed, second.seed],
            }
            reference = emulated.reference_for(outcome, emulator, folder, home)
            yield labels | facts | emulated.trial(labels["network"], folder, reference)[1]


def _beyond_rounding(emulator, labels, args, folder, home):
    for fault in emulated.draws(emulator, labels, args):
        outcome = emulated.plant(emulator, [fault], folder, args.mode)
        if emulated.fault_size(outcome, folder, home) is not None:
            yield fault


def _shows(planted):
    return planted.is_beyond_rounding and math.isfinite(planted.rounding)


def report(records):
    pairs = [r for r in records if r["faults"]]
    redrawn = len(records) - len(pairs)
    print(f"\n{len(pairs)} pairs. In {redrawn} more, one fault hid the other's effect.")

    def planted(r):
        return {fault["op"] for fault in r["faults"]}

    def both(r, way):
        return planted(r) <= set(r[way]["culprits"])

    scoring.heading()
    scoring.row("Both are found", pairs, both)
    for name in dict.fromkeys(r["network"] for r in pairs):
        scoring.row(f"The same, {name}", [r for r in pairs if r["network"] == name], both)
    scoring.row("At least one is found", pairs, lambda r, w: planted(r) & set(r[w]["culprits"]))
    scoring.row(
        "A sound operator also blamed", pairs, lambda r, w: set(r[w]["culprits"]) - planted(r)
    )
    scoring.row("Said to agree", pairs, lambda r, w: r[w]["verdict"] == "agree")
