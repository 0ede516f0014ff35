"""Does `opdiff run` name the operator that a runtime gets wrong, and no other?"""

import opdiff
from benchmarks.diagnosis import scoring

STATES = ("right", "wrong", "unclear")


def trial(case, scratch):
    try:
        result = opdiff.run(case.model, scratch, inputs=case.inputs, device=case.device)
    except opdiff.OpdiffError as error:
        return {"verdict": "error", "culprits": [], "summary": str(error)}
    culprits = [list(each.originals or [each.op]) for each in result.culprits]
    return {"verdict": result.verdict, "culprits": culprits, "summary": str(result.summary)}


def _is_located(r):
    """The first culprit is guilty, and holds no other node."""
    return r["culprits"] and set(r["culprits"][0]) <= set(r["guilty"])


def _blames_sound(r):
    return any(set(r["guilty"]).isdisjoint(nodes) for nodes in r["culprits"])


def _agrees(r):
    return r["verdict"] == "agree"


COLUMNS = {
    "Wrong: the right operator is named": ("wrong", _is_located),
    "Wrong: a sound one is blamed": ("wrong", _blames_sound),
    "Wrong: agrees": ("wrong", _agrees),
    "Right: has a culprit": ("right", _blames_sound),
    "Right: agrees": ("right", _agrees),
    "Unclear: agrees": ("unclear", _agrees),
}


def _is_miss(r):
    if r["state"] == "wrong":
        return not _is_located(r) or _blames_sound(r)
    return r["state"] == "right" and not _agrees(r)


def report(records):
    for r in filter(_is_miss, records):
        print(
            "{name} on {runtime} is {state} by {error:.1e}, at {guilty}: {verdict}, {culprits}. "
            "{summary}".format(**r)
        )
    scoring.titles("Runtime", *COLUMNS)
    for runtime in [*dict.fromkeys(r["runtime"] for r in records), "All"]:
        chosen = [r for r in records if runtime in (r["runtime"], "All")]
        shares = (
            scoring.share([r for r in chosen if r["state"] == state], test)
            for state, test in COLUMNS.values()
        )
        scoring.line(runtime, *shares)
