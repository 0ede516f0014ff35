"""Dumps of only some operators, as users take them from a large model, on our emulator.

Each selection keeps a random share of the files, or one stretch of them. A faulty run also keeps
its last files, so that the fault can reach something that is compared.
"""

import random
import shutil

from benchmarks.diagnosis import emulated, scoring

_SHARES = (0.04, 0.1, 0.25, 0.5, 0.8)
_LAST = 3  # files: the last operator, and the conversions after it


def trials(args, scratch):
    home, folder, part = (scratch / name for name in ("healthy", "faulty", "part"))
    for labels in emulated.settings(args):
        network, rng = labels["network"], random.Random(f"{args.seed} {labels}")
        emulator = emulated.write_healthy(labels, args.seed, home, args.mode)
        if emulated.trial(network, home, home)[1]["model"]["verdict"] != "agree":
            print(f"Left out, as its precision alone spoils it: {network}, {labels['precision']}")
            continue
        for _ in range(args.selections):
            select(home, part, rng, with_last=rng.random() < 0.5)
            yield labels | {"op": None} | emulated.trial(network, part, home)[1]
        faults, remaining = emulated.draws(emulator, labels, args), args.faults
        while remaining:
            outcome = emulated.plant(emulator, [next(faults)], folder, args.mode)
            if emulated.fault_size(outcome, folder, home) is not None:
                remaining -= 1
                reference = emulated.reference_for(outcome, emulator, folder, home)
                select(folder, part, rng, with_last=True)
                record = emulated.trial(network, part, reference)[1]
                yield labels | outcome.planted[0]._asdict() | record


def select(source, target, rng, with_last):
    files = [path for path in (source / "npu").rglob("*") if path.is_file()]
    mappings = [path for path in files if path.name == "mapping.csv"]
    files = sorted({*files} - {*mappings}, key=lambda path: int(path.name.rpartition(".")[2]))
    count = max(round(rng.choice(_SHARES) * len(files)), 1)
    start = rng.randrange(len(files) - count + 1)
    kept = files[start : start + count] if rng.random() < 0.2 else rng.sample(files, count)
    shutil.rmtree(target, ignore_errors=True)
    (target / "npu").mkdir(parents=True)
    for path in {*kept, *mappings, *(files[-_LAST:] if with_last else ())}:
        (target / "npu" / path.name).hardlink_to(path)


def report(records):
    healthy, faulty = ([r for r in records if bool(r["op"]) is x] for x in (False, True))

    def named(r, way):
        """For each culprit, whether it or the gap before it holds the fault."""
        answer = r[way]
        pairs = zip(answer["culprits"], answer["spans"], strict=True)
        return [r["op"] in (op, *span) for op, span in pairs]

    scoring.heading()
    scoring.row("Healthy: an operator is blamed", healthy, lambda r, w: r[w]["culprits"])
    scoring.row("Healthy: it diverges", healthy, lambda r, w: r[w]["verdict"] == "diverge")
    scoring.row("The fault is in a culprit or its gap", faulty, lambda r, w: any(named(r, w)))
    scoring.row("Another operator is blamed", faulty, lambda r, w: not all(named(r, w)))
    scoring.row("A faulty run said to agree", faulty, lambda r, w: r[w]["verdict"] == "agree")
