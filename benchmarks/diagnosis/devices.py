"""Healthy and faulty runs of devices that we did not write.

An operator is sound unless it holds the planted fault or really leaves the range of its
precision. A run whose outputs rounding has spoiled should diverge, so it is counted apart.
"""

import json
from itertools import product

from benchmarks import models
from benchmarks.diagnosis import foreign_runs, scoring
from benchmarks.diagnosis.truth import SPOILED, spelled

SHOWN_CULPRITS = 3


def trials(args, scratch):
    for name, device in product(args.networks or models.MODELS, args.devices):
        reference = foreign_runs.captured(name) / "reference"
        numbers = range(args.device_seed, args.device_seed + args.device_faults)
        faulty = (foreign_runs.faulty(name, device, n) for n in numbers)
        for folder in (foreign_runs.healthy(name, device), *faulty):
            facts = json.loads((folder / "truth.json").read_text())
            answers = scoring.answers(folder / "dump", reference, model=models.model_path(name))[1]
            yield {"network": name, "device": device} | facts | answers


def _blamed(r, way):
    return [spelled(op) for op in r[way]["culprits"]]


def _sound_blamed(r, way):
    unsound = [*r["overflows"], *([r["fault"]["op"]] if r["fault"] else [])]
    return set(_blamed(r, way)) - set(map(spelled, unsound))


def _agrees(r, way):
    return r[way]["verdict"] == "agree"


def _describe(r, way):
    answer = r[way]
    pairs = zip(answer["culprits"], answer["causes"], strict=True)
    culprits = [f"{op} ({cause})" for op, cause in pairs]
    if not culprits:
        return answer["verdict"]
    counts = f"{len(culprits)} blamed, {len(_sound_blamed(r, way))} of them sound"
    return f"{answer['verdict']}; {counts}: {', '.join(culprits[:SHOWN_CULPRITS])}"


def _list_runs(records):
    scoring.titles("Run", "Fault", "Output error", "Real overflows", *scoring.WAYS.values())
    for r in records:
        fault, overflows = r["fault"], r["overflows"]
        scoring.line(
            f"{r['network']}, {r['device']}",
            "{strength:.0%} {kind} at {op}".format(**fault) if fault else "",
            f"{r['output_error']:.2%}",
            f"{len(overflows)}, from {overflows[0]}" if overflows else "",
            *(_describe(r, way) for way in scoring.WAYS),
        )


def report(records):
    _list_runs(records)
    healthy = [r for r in records if not r["fault"]]
    spoiled = [r for r in healthy if r["output_error"] > SPOILED]
    usable = [r for r in healthy if r["output_error"] <= SPOILED]
    overflowing = [r for r in healthy if r["overflows"]]
    faulty = [r for r in records if r["fault"]]

    def found(r, way):
        return spelled(r["fault"]["op"]) in _blamed(r, way)

    def overflow_named(r, way):
        return set(map(spelled, r["overflows"])) & set(_blamed(r, way))

    row = scoring.row
    scoring.heading()
    row("No fault, good outputs: a sound operator blamed", usable, _sound_blamed)
    row("The same with no overflow: agrees", [r for r in usable if not r["overflows"]], _agrees)
    row("No fault, a real overflow: it is named", overflowing, overflow_named)
    row(f"No fault, outputs over {SPOILED:.0%} off: said to agree", spoiled, _agrees)
    row("The same: an operator within its range blamed", spoiled, _sound_blamed)
    row("A planted fault is found", faulty, found)
    for device in dict.fromkeys(r["device"] for r in faulty):
        row(f"The same, {device}", [r for r in faulty if r["device"] == device], found)
    row("A sound operator blamed in a faulty run", faulty, _sound_blamed)
    row("A faulty run said to agree", faulty, _agrees)
