"""Asking opdiff about a run, with the model and without it, and tables of the answers."""

import opdiff

WAYS = {"alone": "Dumps alone", "model": "With the model"}


def answers(*paths, model):
    """The result without the model, and both answers as plain data."""
    alone = opdiff.compare(*paths, use_model=False)
    return alone, {"alone": _answer(alone), "model": _answer(opdiff.compare(*paths, model=model))}


def _answer(result):
    first = result.culprits[0] if result.culprits else None
    return {
        "verdict": result.verdict,
        "op": first and first.op,
        "cause": first and first.cause,
        "evidence": first and str(first.evidence),
        "culprits": [each.op for each in result.culprits],
        "spans": [each.span for each in result.culprits],
        "causes": [each.cause for each in result.culprits],
        "clean": result.verdict == "agree" and all(t.status != "diverges" for t in result.tensors),
    }


def share(records, test):
    hits = sum(map(bool, map(test, records)))
    return f"{hits}/{len(records)} ({hits / max(len(records), 1):.1%})"


def line(*cells):
    print(f"| {' | '.join(cells)} |")


def titles(*cells):
    print()
    line(*cells)
    line(*["---"] * len(cells))


def heading(*more):
    titles("", *WAYS.values(), *more)


def row(title, records, test, *more):
    """The share of `records` that pass `test(record, way)`."""
    line(title, *(share(records, lambda r, way=way: test(r, way)) for way in WAYS), *more)
